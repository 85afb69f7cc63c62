"""Calls that some versions of torch plan wrongly, as equal ones that they plan rightly."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fused_gather._chunk import has_shard_under
from fused_gather._dtensor import fallback, specs
from fused_gather._torch import TORCH_VERSION, names

aten = torch.ops.aten
_ALL_DIMS_IF_NONE = {"sum", "nansum", "mean", "amax", "amin", "var", "std", "linalg_vector_norm"}
_NORM_BACKWARDS = {"native_layer_norm_backward", "_fused_rms_norm_backward"}
# Torch 2.11 gives two of these a global index into a shard, and reuses a plan for other padding.
_MISPLANNED = {aten.index_put.default, aten.index_add.default, aten.constant_pad_nd.default}


def spell_out_dims(op: Any, args: Any, kwargs: Any) -> Any:
    """Torch takes a reduction's `[]` for no dims, and -1 in `select`'s backward for the first."""
    given = dict(zip(names.argument_names(op), args, strict=False))
    if op.overloadpacket.__name__ in _ALL_DIMS_IF_NONE and given.get("dim") == [] and args[0].dim():
        given["dim"] = list(range(args[0].dim()))
    elif op is aten.select_backward.default and given["dim"] < 0:
        given["dim"] += len(given["input_sizes"])
    else:
        return None
    return op(*given.values(), **kwargs)


def squeeze_by_global_shape(op: Any, args: Any, kwargs: Any) -> Any:
    """Torch squeezes the local tensor, and with it a shard that happens to have one row."""
    if op.overloadpacket not in (aten.squeeze, aten.squeeze_):
        return None
    tensor, splits = args[0], specs.splits_of(args[0])
    asked = specs.as_dims(tensor, args[1]) if len(args) > 1 else range(tensor.dim())
    if not any(has_shard_under(2, tensor.size(d), splits[d]) for d in asked if d in splits):
        return None
    ones = sorted((dim for dim in asked if tensor.size(dim) == 1), reverse=True)
    if set(ones) & set(splits):
        return fallback.run_whole(op, args, kwargs) if op.is_view else None
    result = aten.alias.default(tensor)
    for dim in ones:
        result = result.select(dim, 0)
    if op.overloadpacket is aten.squeeze:
        return result
    tensor._local_tensor.squeeze_(ones)
    tensor._spec = result._spec
    return names.correct_aliasing(op, args, kwargs, tensor)


def gather_norm_weights(op: Any, args: Any, kwargs: Any) -> Any:
    """Torch gathers a sharded weight for the forward pass alone."""
    if op.overloadpacket.__name__ not in _NORM_BACKWARDS:
        return None
    given = names.bind(op, args, kwargs)
    split = {
        name: specs.gather(weight)
        for name in ("weight", "bias")
        for weight in specs.dtensors_in(given.get(name))
        if specs.splits_of(weight)
    }
    return op(*(given | split).values()) if split else None


def sum_up_divisor(op: Any, args: Any, kwargs: Any) -> Any:
    """Torch can take a division for linear in a divisor that is a partial sum."""
    if op is not aten.div.Tensor or not isinstance(divisor := args[1], DTensor):
        return None
    summed = specs.gather(divisor, [])
    return None if summed is divisor else op(args[0], summed)


def keep_dims_afterwards(op: Any, args: Any, kwargs: Any) -> Any:
    """Torch numbers the shards of `logsumexp` as if the reduced dims were gone."""
    if op is not aten.logsumexp.default or not (given := names.bind(op, args, kwargs))["keepdim"]:
        return None
    result = op(args[0], given["dim"])
    for dim in sorted(specs.as_dims(args[0], given["dim"])) if args[0].dim() else ():
        result = result.unsqueeze(dim)
    return result


def gather_for_torch_2_11(op: Any, args: Any, kwargs: Any) -> Any:
    if TORCH_VERSION < (2, 12) and op in _MISPLANNED:
        return fallback.run_whole(op, args, kwargs)
    return None
