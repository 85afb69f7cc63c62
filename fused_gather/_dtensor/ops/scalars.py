"""Reading a DTensor's one value. Scripts do that on one rank alone, so it must never wait."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import model_meshes, specs
from fused_gather._dtensor.aliases import gathered_views
from fused_gather._dtensor.ops import fallback
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import names

aten = torch.ops.aten
METHODS = "item", "is_nonzero", "__bool__", "__float__", "__int__", "__index__", "__complex__"
READS = {aten._local_scalar_dense.default, aten.item.default, aten.is_nonzero.default}
TESTS = {aten.any.default, aten.all.default}


def _needs_other_ranks(tensor: DTensor) -> bool:
    is_split = any(max(over) > 1 for over in specs.splits_of(tensor).values())
    is_apart = is_split or bool(specs.terms_of(tensor)) or gathered_views.is_stale(tensor)
    return is_apart and specs.is_ours(tensor) and names.guard_or_false(tensor.numel() == 1)


def read_or_refuse(original: Callable[..., Any], tensor: DTensor) -> Any:
    """All ranks run a graph, and an optimizer's step, so there none can be left waiting."""
    if names.are_we_tracing() or not _needs_other_ranks(tensor):
        return original(tensor)
    if model_meshes.is_in_optimizer_step():
        return original(value_of(tensor))
    why = "is a gathered view of a tensor that has changed, and so " * gathered_views.is_stale(
        tensor
    )
    raise RuntimeError(
        f"item() cannot read {fallback.describe([tensor])}, which {why}needs other ranks' values; "
        "call full_tensor() on all ranks, and read its result on any"
    )


def is_apart(call: OpCall) -> bool:
    """Past those methods, the reader is an op that all ranks run, as one_hot reads a maximum."""
    return _needs_other_ranks(call.args[0])


def leaves_terms(call: OpCall) -> bool:
    """Older versions leave `any()` partial, and torch's own checks of inputs branch on it."""
    return call.plan is not None and bool(specs.terms_of(call.plan.output_spec))


def sum_up_result(call: OpCall) -> Any:
    local = specs.run_on_shards(call.op, call.args, call.kwargs, call.plan)
    return specs.gather(DTensor(local, call.plan.output_spec, requires_grad=False))


def change_a_plain_tensor(call: OpCall) -> bool:
    """As clipping scales a plain gradient by a factor that comes from DTensors."""
    if not specs.is_plain(call.args[0]) or call.written:
        return False
    return all(each.dim() == 0 and specs.is_ours(each) for each in call.inputs)


def value_of(scalar: DTensor) -> torch.Tensor:
    return specs.gather(scalar)._local_tensor


def run_on_values(call: OpCall) -> Any:
    return call.again_on(value_of)
