"""Reductions over a sharded dim whose length is uneven or symbolic, or leaves a rank empty."""

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from fused_gather._chunk import shape_with, shard_extent
from fused_gather._dtensor import specs
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import TORCH_VERSION, names

aten = torch.ops.aten
# These return an index, and torch runs them through handlers of their own.
SEARCHES: dict[Any, Any] = {
    aten.argmax.default: torch.max,
    aten.argmin.default: torch.min,
    aten.max.dim: torch.max,
    aten.min.dim: torch.min,
}


def _reduced_dims(call: OpCall) -> list[int]:
    tensor, dims = call.args[0], call.given.get("dim")
    return specs.as_dims(tensor, range(tensor.dim()) if dims in (None, [], ()) else dims)


def is_uneven(call: OpCall) -> bool:
    """A mean of the shards' means is right only at even lengths."""
    return bool(specs.uneven_dims(call.args[0], _reduced_dims(call)))


def average(call: OpCall) -> Any:
    return mean(call.args[0], _reduced_dims(call), call.given.get("keepdim"), call.given["dtype"])


def is_in_short_shards(call: OpCall) -> bool:
    """Newer versions gather a dim that is shorter than the mesh, though the mean is over others.
    A norm would then gather twice for each token that a model generates."""
    tensor, splits = call.args[0], specs.splits_of(call.args[0])
    if not call.given["keepdim"] or set(splits) & set(_reduced_dims(call)):
        return False
    return all(type(p) in (Shard, Replicate) for p in tensor.placements) and any(
        names.guard_or_false(tensor.size(dim) < math.prod(over)) for dim, over in splits.items()
    )


def average_locally(call: OpCall) -> Any:
    tensor, dims = call.args[0], _reduced_dims(call)
    shape = [1 if dim in dims else size for dim, size in enumerate(tensor.shape)]
    return specs.wrap(call.again(self=tensor._local_tensor), call.mesh, tensor.placements, shape)


def is_of_terms(call: OpCall) -> bool:
    """Torch leaves a norm of norms partial, but scripts read the one that clipping returns."""
    return bool(specs.terms_of(call.args[0]))


def sum_up_first(call: OpCall) -> Any:
    return call.again(self=specs.gather(call.args[0], []))


def mean(tensor: DTensor, dims: list[int], keepdim: Any = False, dtype: Any = None) -> Any:
    dtype = dtype or tensor.dtype
    total: Any = tensor.sum(dims, bool(keepdim), dtype=torch.promote_types(dtype, torch.float32))
    return (specs.gather(total, []) / math.prod(tensor.size(dim) for dim in dims)).to(dtype)


def search(call: OpCall) -> Any:
    tensor, given, dims = call.args[0], call.given, _reduced_dims(call)
    if specs.has_pieces(tensor):  # which torch refuses
        tensor = specs.gather(tensor)
    split = [dim for dim in specs.splits_of(tensor) if dim in dims]
    if empty := [dim for dim in specs.empty_dims(tensor) if dim in dims]:
        tensor = specs.gather(tensor, empty)
    # Torch reads the shard's offset from a tensor, which has no value while tracing.
    elif split and names.are_we_tracing() and given["dim"] is not None:
        return _search_shards(call.op, specs.gather(tensor, []), dims[0], given["keepdim"])
    # Torch 2.11 would gather scalars, which gloo refuses.
    if names.are_we_tracing() or (given["dim"] is None and TORCH_VERSION < (2, 12)):
        tensor = specs.gather(tensor, dims)
    return call.by_torchs_handler(tensor, *call.args[1:])


def _search_shards(op: Any, tensor: DTensor, dim: int, keepdim: bool) -> Any:
    """Each rank finds its own best, and all pick among those."""
    mesh, size, first = tensor.device_mesh, tensor.size(dim), 0
    for mesh_dim, placement in enumerate(tensor.placements):
        if placement.is_shard(dim):
            size, start = shard_extent(size, mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim))
            first += start
    values, indices = SEARCHES[op](tensor._local_tensor, dim, True)
    shape = shape_with(tensor.shape, dim, math.prod(specs.splits_of(tensor)[dim]))
    values, indices = (
        specs.gather(specs.wrap(each, mesh, tensor.placements, shape), [dim])._local_tensor
        for each in (values, indices + first)
    )
    values, winner = SEARCHES[op](values, dim, True)
    placements = [Replicate() if p.is_shard(dim) else p for p in tensor.placements]
    results: list[Any] = [
        specs.wrap(each, mesh, placements, shape_with(shape, dim, 1))
        for each in (values, indices.gather(dim, winner))
    ]
    results = results if keepdim else [each.select(dim, 0) for each in results]
    return results[1] if len(op._schema.returns) == 1 else tuple(results)
