"""Calls that some versions of torch plan wrongly, as equal ones that they plan rightly."""

import functools
import itertools
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fused_gather._chunk import has_shard_under
from fused_gather._dtensor import specs
from fused_gather._dtensor.ops import fallback
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import names

aten = torch.ops.aten
_ALL_DIMS_IF_NONE = {"sum", "nansum", "mean", "amax", "amin", "var", "std", "linalg_vector_norm"}
_NORM_BACKWARDS = {"native_layer_norm_backward", "_fused_rms_norm_backward"}
_MASK_DTYPES = torch.bool, torch.uint8
PUTS = aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default
# Torch 2.11 gives a shard a global index in most of these, and reuses a plan for other padding.
MISPLANNED = {*PUTS, aten.index_add.default, aten.index_add_.default, aten.constant_pad_nd.default}


def is_composite(op: Any) -> bool:
    """Autograd decomposes these, but not in inference mode. Torch would then plan some itself,
    `expand_as` wrongly, and none would meet the rules for its parts."""
    keys = names.DispatchKey
    has_kernel = functools.partial(names.has_native_kernel, op.name())
    is_aten = op.namespace == "aten" and names.has_native_op(op.name())
    return is_aten and has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU)


def decompose(call: OpCall) -> Any:
    return call.op.decompose(*call.args, **call.kwargs)


def _masks(call: OpCall) -> list[torch.Tensor]:
    return [x for x in call.given["indices"] if x is not None and x.dtype in _MASK_DTYPES]


def has_wide_mask(call: OpCall) -> bool:
    """Torch takes each index for one dim, also a mask of several."""
    return any(mask.dim() != 1 for mask in _masks(call))


def picks_by_index(op: Any) -> bool:
    name = op.overloadpacket.__name__.rstrip("_")
    return op.namespace == "aten" and name in ("gather", "scatter", "scatter_add", "scatter_reduce")


def has_other_lengths(call: OpCall) -> bool:
    """An index may be shorter than the tensor. Its shards then start at other rows."""
    tensors = call.inputs
    if len({each.dim() for each in tensors}) > 1 or tensors[0].dim() == 0:
        return False
    others = set(range(tensors[0].dim())) - {call.given["dim"] % tensors[0].dim()}
    is_split = any(map(specs.splits_of, tensors))
    return is_split and any(x.size(dim) != tensors[0].size(dim) for x in tensors for dim in others)


def may_count(op: Any) -> bool:
    return op.namespace == "aten" and torch.Tag.dynamic_output_shape in op.tags


def counts(call: OpCall) -> bool:
    """Whether the result's shape depends on values. The planner would give it a second symbol."""
    if "indices" in call.given and isinstance(call.given["indices"], list | tuple):
        return bool(_masks(call))
    return names.are_we_tracing() and call.given.get("output_size") is None


def reduces_all_if_none(op: Any) -> bool:
    return op.overloadpacket.__name__ in _ALL_DIMS_IF_NONE


def has_no_dims(call: OpCall) -> bool:
    """Torch takes a reduction's `[]` for no dims."""
    return call.given.get("dim") == [] and call.args[0].dim() > 0


def spell_out_dims(call: OpCall) -> Any:
    return call.again(dim=list(range(call.args[0].dim())))


def counts_from_end(call: OpCall) -> bool:
    """Torch takes -1 in `select`'s backward for the first dim."""
    return call.given["dim"] < 0


def count_from_start(call: OpCall) -> Any:
    return call.again(dim=call.given["dim"] + len(call.given["input_sizes"]))


def is_squeeze(op: Any) -> bool:
    return op.overloadpacket in (aten.squeeze, aten.squeeze_)


def _squeezed_dims(call: OpCall) -> list[int]:
    tensor = call.args[0]
    return specs.as_dims(tensor, call.args[1] if len(call.args) > 1 else range(tensor.dim()))


def may_squeeze_a_shard(call: OpCall) -> bool:
    """Torch squeezes the local tensor, and with it a shard that happens to have one row."""
    tensor, splits = call.args[0], specs.splits_of(call.args[0])
    asked = [dim for dim in _squeezed_dims(call) if dim in splits]
    return any(has_shard_under(2, tensor.size(dim), splits[dim]) for dim in asked)


def squeeze_by_global_shape(call: OpCall) -> Any:
    tensor = call.args[0]
    ones = sorted((dim for dim in _squeezed_dims(call) if tensor.size(dim) == 1), reverse=True)
    if set(ones) & set(specs.splits_of(tensor)):
        return fallback.run_whole(call) if call.op.is_view else call.proceed()
    result = aten.alias.default(tensor)
    for dim in ones:
        result = result.select(dim, 0)
    if call.op.is_view:
        return result
    tensor._local_tensor.squeeze_(ones)
    tensor._spec = result._spec
    return names.correct_aliasing(call.op, call.args, call.kwargs, tensor)


def is_norm_backward(op: Any) -> bool:
    return op.overloadpacket.__name__ in _NORM_BACKWARDS


def split_weights(call: OpCall) -> dict[str, DTensor]:
    """Torch gathers a sharded weight for the forward pass alone."""
    weights = {name: call.given.get(name) for name in ("weight", "bias")}
    return {name: x for name, x in weights.items() if isinstance(x, DTensor) and specs.splits_of(x)}


def gather_norm_weights(call: OpCall) -> Any:
    return call.again(**{name: specs.gather(x) for name, x in split_weights(call).items()})


def divides_by_terms(call: OpCall) -> bool:
    """Torch can take a division for linear in a divisor that is a partial sum."""
    return isinstance(call.args[1], DTensor) and bool(specs.terms_of(call.args[1]))


def sum_up_divisor(call: OpCall) -> Any:
    return call.again(other=specs.gather(call.args[1], []))


def unlike_terms(call: OpCall) -> set[int]:
    """The operands that meet another kind of partial value, such as a mean's terms a sum's, or that
    are to become one. Torch 2.11 takes the one for the other, and newer versions raise."""
    if call.plan is None or not any(map(specs.terms_of, call.inputs)):
        return set()
    pairs = [*call.moves, *itertools.product(call.inputs, call.written)]
    return {
        id(x)
        for x, other in pairs
        for p, q in zip(getattr(x, "placements", ()), other.placements, strict=False)
        if p.is_partial() and q.is_partial() and p != q
    } - set(map(id, call.written))


def sum_up_unlike_terms(call: OpCall) -> Any:
    unlike = unlike_terms(call)
    return call.again_on(lambda x: specs.gather(x, []) if id(x) in unlike else x)


def keeps_dims(call: OpCall) -> bool:
    """Torch numbers the shards of `logsumexp` as if the reduced dims were gone."""
    return call.given["keepdim"]


def keep_dims_afterwards(call: OpCall) -> Any:
    tensor, result = call.args[0], call.again(keepdim=False)
    for dim in sorted(specs.as_dims(tensor, call.given["dim"])) if tensor.dim() else ():
        result = result.unsqueeze(dim)
    return result
