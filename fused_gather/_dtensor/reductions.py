"""Reductions over a sharded dim whose length is uneven or symbolic, or leaves a rank empty."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from fused_gather._chunk import shape_with, shard_extent
from fused_gather._dtensor import specs
from fused_gather._torch import TORCH_VERSION, names

aten = torch.ops.aten
# These return an index, and torch runs them through handlers of their own.
SEARCHES: dict[Any, Any] = {
    aten.argmax.default: torch.max,
    aten.argmin.default: torch.min,
    aten.max.dim: torch.max,
    aten.min.dim: torch.min,
}


def _reduced_dims(tensor: DTensor, dims: Any) -> list[int]:
    return specs.as_dims(tensor, range(tensor.dim()) if dims in (None, [], ()) else dims)


def average(op: Any, args: Any, kwargs: Any) -> Any:
    """A mean of the shards' means is right only at even lengths."""
    if op not in (aten.mean.default, aten.mean.dim):
        return None
    given = names.bind(op, args, kwargs)
    if not specs.uneven_dims(args[0], dims := _reduced_dims(args[0], given.get("dim"))):
        return None
    return mean(args[0], dims, given.get("keepdim"), given["dtype"])


def average_in_short_shards(op: Any, args: Any, kwargs: Any) -> Any:
    """Newer versions gather a dim that is shorter than the mesh, though the mean is over others.
    A norm would then gather twice for each token that a model generates."""
    if op is not aten.mean.dim or not names.bind(op, args, kwargs)["keepdim"]:
        return None
    tensor, splits = args[0], specs.splits_of(args[0])
    dims = _reduced_dims(tensor, args[1])
    if set(splits) & set(dims) or any(type(p) not in (Shard, Replicate) for p in tensor.placements):
        return None
    if not any(names.guard_or_false(tensor.size(d) < math.prod(n)) for d, n in splits.items()):
        return None
    shape = [1 if dim in dims else size for dim, size in enumerate(tensor.shape)]
    local = op(tensor._local_tensor, *args[1:], **kwargs)
    return specs.wrap(local, tensor.device_mesh, tensor.placements, shape)


def read_extremum(op: Any, args: Any, kwargs: Any) -> Any:
    """`x.max().item()` would give each rank its own, and ops such as one_hot make a shape of it."""
    if op is aten._local_scalar_dense.default and {Partial("max"), Partial("min")} & set(
        args[0].placements
    ):
        return op(specs.gather(args[0]))
    return None


def mean(tensor: DTensor, dims: list[int], keepdim: Any = False, dtype: Any = None) -> Any:
    dtype = dtype or tensor.dtype
    total: Any = tensor.sum(dims, bool(keepdim), dtype=torch.promote_types(dtype, torch.float32))
    return (specs.gather(total, []) / math.prod(tensor.size(dim) for dim in dims)).to(dtype)


def search(original: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
    tensor, given = args[0], names.bind(op, args, kwargs)
    if not (isinstance(tensor, DTensor) and specs.is_ours(tensor)):
        return original(op, args, kwargs)
    dims = _reduced_dims(tensor, given["dim"])
    split = [dim for dim in specs.splits_of(tensor) if dim in dims]
    if empty := [dim for dim in specs.empty_dims(tensor) if dim in dims]:
        tensor = specs.gather(tensor, empty)
    # Torch reads the shard's offset from a tensor, which has no value while tracing.
    elif split and names.are_we_tracing() and given["dim"] is not None:
        return _search_shards(op, specs.gather(tensor, []), dims[0], given["keepdim"])
    # Torch 2.11 would gather scalars, which gloo refuses.
    if names.are_we_tracing() or (given["dim"] is None and TORCH_VERSION < (2, 12)):
        tensor = specs.gather(tensor, dims)
    return original(op, (tensor, *args[1:]), kwargs)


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
