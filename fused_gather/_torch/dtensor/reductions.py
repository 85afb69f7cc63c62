"""Reductions over a sharded dim whose length is symbolic, or leaves a rank empty."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fused_gather._chunk import shard_extent
from fused_gather._torch import names
from fused_gather._torch.patch import Patch

aten = torch.ops.aten
Original = Callable[..., Any]
# These have no value for no elements. Each with the index of its `dim`, or one past its arguments.
_EXTREMA = {aten.amax.default: 1, aten.amin.default: 1, aten.max.default: 1, aten.min.default: 1}


def _extent(size: int, dim: int, mesh: Any, placements: Any, place: Any) -> tuple[int, int]:
    """The length and the first row along `dim` of the shard at this place in the mesh."""
    first = 0
    for mesh_dim, placement in enumerate(placements):
        if type(placement) is Shard and placement.dim == dim:
            size, start = shard_extent(size, mesh.size(mesh_dim), place[mesh_dim])
            first += start
    return size, first


def _without_empty_shards(spec: Any, dims: Any) -> tuple[Placement, ...]:
    """Its placements, with those of `dims` replicated along which any rank may have no rows."""
    shape, mesh, placements = spec.shape, spec.device_mesh, spec.placements
    dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
    last = [size - 1 for size in mesh.shape]

    def must_gather(dim: int) -> bool:
        is_reduced = dim in dims or dim - len(shape) in dims
        rows = is_reduced and _extent(shape[dim], dim, mesh, placements, last)[0]
        return is_reduced and not names.guard_or_false(rows > 0)

    return tuple(Replicate() if type(p) is Shard and must_gather(p.dim) else p for p in placements)


def _propagate(original: Original, propagator: Any, op_schema: Any) -> Any:
    args = op_schema.args_schema
    position = _EXTREMA.get(op_schema.op)
    if op_schema.op is aten.linalg_vector_norm.default and len(args) > 1:
        position = 2 if args[1] < 0 or args[1] == math.inf else None
    if position is None:
        return original(propagator, op_schema)
    placements = _without_empty_shards(args[0], args[position] if len(args) > position else None)
    if placements == args[0].placements:
        return original(propagator, op_schema)
    spec = type(args[0])(args[0].mesh, placements, args[0].tensor_meta)
    gathered = dataclasses.replace(op_schema, args_schema=(spec, *args[1:]))
    sharding = original(propagator, gathered)
    if not sharding.needs_redistribute:
        sharding.needs_redistribute, sharding.redistribute_schema = True, gathered
    return sharding


def _find_extremum(original: Original, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """For the ops that return an index too, which torch runs through handlers of their own."""
    tensor, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim")
    if isinstance(tensor, DTensor):
        placements = _without_empty_shards(tensor, dim)
        if dim is None and names.are_we_tracing():  # torch's flat index cannot be traced
            placements = (Replicate(),) * len(placements)
        if placements != tensor.placements:
            tensor = tensor.redistribute(placements=placements)
    return original(op, (tensor, *args[1:]), kwargs)


def _global_indices(
    original: Original,
    local_idx: Tensor,
    global_shape: Sequence[int],
    device_mesh: DeviceMesh,
    placements: Sequence[Placement],
    dim: int | None,
) -> tuple[int, Tensor]:
    """Torch reads the shard's offset from a tensor, which has no value while tracing."""
    if dim is None or not names.are_we_tracing():
        return original(local_idx, global_shape, device_mesh, placements, dim)
    dim %= len(global_shape)
    _, first = _extent(
        global_shape[dim], dim, device_mesh, placements, device_mesh.get_coordinate()
    )
    return dim, local_idx + first


def is_known_even(original: Original, shape: Sequence[int], spec: Any, dim: int) -> bool:
    """A mean of the shards' means is right only at even lengths. Gathering is right at all."""
    size = shape[dim]
    if names.has_static_value(size):
        return original(shape, spec, dim)
    over = [i for i, p in enumerate(spec.placements) if getattr(p, "dim", None) == dim % len(shape)]
    is_even = names.statically_known_true(size % math.prod(map(spec.mesh.size, over)) == 0)
    return is_even and original(shape, spec, dim)


def forget_plans() -> None:
    """Torch caches each op's plan, in Python and in C++."""
    names.clear_plan_cache()
    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()


_TENSOR = "torch.distributed.tensor"
_REDUX = f"{_TENSOR}._nonlinear_redux"
NAMES = [names.clear_plan_cache]


PATCHES = [
    Patch(_REDUX, "argminmax_handler", "op_call, args, kwargs", _find_extremum, in_place=True),
    Patch(_REDUX, "minmax_dim_handler", "op_call, args, kwargs", _find_extremum, in_place=True),
    Patch(
        _REDUX,
        "_convert_to_global_idxs",
        "local_idx, global_shape, device_mesh, placements, dim",
        _global_indices,
    ),
    Patch(
        f"{_TENSOR}._sharding_prop:ShardingPropagator",
        "propagate_op_sharding_non_cached",
        "self, op_schema",
        _propagate,
        in_place=True,
    ),
    Patch(
        f"{_TENSOR}._ops._math_ops",
        "is_tensor_evenly_shardable_on_dim",
        "shape, spec, dim",
        is_known_even,
    ),
]
