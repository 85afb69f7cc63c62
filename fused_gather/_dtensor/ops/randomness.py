"""Random ops whose generator torch does not manage: all on the CPU, and a few on GPUs.

Ranks that each drew for their own shard would draw the same numbers, and as many as that shard is
long. So each draws for the whole, as the unsharded op does, and keeps its own part.

A split model's ops come here on GPUs too, since torch's tracker starts with a broadcast over the
world. Its dropout masks are too large for that, so each rank draws those from a seed of its own.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fused_gather._collectives.own_draws import own_mask
from fused_gather._dtensor import model_meshes, specs
from fused_gather._dtensor.ops.call import OpCall

aten = torch.ops.aten
# These read no value of their operand, so nothing need be gathered.
FILLS = {
    *(aten.bernoulli_.float, aten.bernoulli.p, aten.normal_.default, aten.uniform_.default),
    *(aten.exponential_.default, aten.geometric_.default, aten.log_normal_.default),
    *(aten.cauchy_.default, aten.random_.default, aten.random_.to, getattr(aten.random_, "from")),
    *(aten.rand_like.default, aten.randn_like.default, aten.randint_like.default),
    *(aten.randint_like.low_dtype, aten.native_dropout.default),
}


def is_random(op: Any) -> bool:
    return op.namespace == "aten" and torch.Tag.nondeterministic_seeded in op.tags


def is_untracked(call: OpCall) -> bool:
    device = call.inputs[0].device.type
    is_tracked = device != "cpu" and call.op in DTensor._op_dispatcher._random_ops
    if is_tracked and device != "meta" and model_meshes.has(call.mesh):
        return True
    is_apart = any(specs.splits_of(x) or specs.terms_of(x) for x in call.inputs)
    return is_apart and not is_tracked and device != "meta"


def fill(call: OpCall) -> Any:
    tensor = call.args[0]
    if call.op is aten.native_dropout.default:
        return _drop_out(tensor, call.given["p"], call.given["train"])
    if _is_a_large_mask(call):
        drawn: Any = _own_mask(tensor, call.given["p"]).to(tensor.dtype)
    else:
        # In the order of dims that its strides claim, which is the order of the draws.
        like = tensor._local_tensor.new_empty_strided(tensor.shape, tensor.stride())
        drawn = specs.replicated(call.again(self=torch.empty_like(like)), call.mesh)
    if not call.written:
        return specs.place(drawn, specs.without_terms(tensor.placements))
    specs.assign(tensor, drawn)
    return tensor


def _has_own_masks(tensor: DTensor) -> bool:
    is_sharded = bool(specs.splits_of(tensor))
    return is_sharded and tensor.is_cuda and model_meshes.has(tensor.device_mesh)


def _is_a_large_mask(call: OpCall) -> bool:
    is_mask = call.op in (aten.bernoulli_.float, aten.bernoulli.p)
    return is_mask and call.given["generator"] is None and _has_own_masks(call.args[0])


def _own_mask(like: DTensor, p: float) -> DTensor:
    mesh = like.device_mesh
    local = own_mask(like._local_tensor, p, mesh.get_local_rank())
    return specs.wrap(local, mesh, like.placements, like.shape)


def _drop_out(tensor: DTensor, p: float, train: bool | None) -> Any:
    keep = 1.0 if train is False else 1 - p
    is_own = _has_own_masks(tensor)
    mask = _own_mask(tensor, keep) if is_own else aten.bernoulli.p(tensor, keep).bool()
    return tensor * mask * (1 / keep if keep else 0.0), mask


def is_drawn_by_shard(call: OpCall) -> bool:
    """Attention is left to draw for its own heads: the whole may not fit."""
    is_attention = "dropout_p" in call.given
    return call.plan is not None and not is_attention and is_untracked(call)
