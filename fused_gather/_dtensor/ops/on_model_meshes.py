"""A split model's activations that are ordinary DTensors, as in a graph and after one."""

from typing import Any

import torch
from torch import nn

from fused_gather._dtensor import model_meshes, specs
from fused_gather._dtensor.aliases import gathered_views
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import names

aten = torch.ops.aten
EXTREMES = {getattr(aten, x).default for x in ("amax", "amin", "max", "min")}
REDUCTIONS = aten.sum.default, aten.mean.default


def writes_to_an_activation(call: OpCall) -> bool:
    is_activation = any(not isinstance(each, nn.Parameter) for each in call.written)
    return torch.is_grad_enabled() and is_activation and model_meshes.has(call.mesh)


def count_on_shards(call: OpCall) -> Any:
    """Autograd counts a write only on the DTensor, and a split model's rules save its shard."""
    shards = [each._local_tensor for each in call.written if not gathered_views.is_copy(each)]
    torch.autograd.graph.increment_version([x for x in shards if not x.is_inference()])
    return call.proceed()


def is_part_of_a_loss(call: OpCall) -> bool:
    """All ranks compute such a term, and any may then read it."""
    tensor = call.args[0]
    is_learned = tensor.requires_grad and not isinstance(tensor, nn.Parameter)
    return is_learned and torch.is_grad_enabled() and model_meshes.has(call.mesh)


def sum_up_result(call: OpCall) -> Any:
    return specs.gather(call.again(self=call.args[0].detach()), [])


def would_drop_nan(call: OpCall) -> bool:
    """gloo does, from a maximum over the ranks."""
    spec = call.plan.output_spec if call.plan is not None else None
    terms = specs.terms_of(spec) if isinstance(spec, names.DTensorSpec) else []
    is_extreme = any(getattr(each, "reduce_op", "") in ("max", "min") for each in terms)
    return is_extreme and call.args[0].is_floating_point() and model_meshes.has(call.mesh)
