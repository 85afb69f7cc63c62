"""`exchange_sizes=True`: `DTensor.from_local` learns the global shape instead of guessing it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Shard

from fused_gather._chunk import shard_extent
from fused_gather._ops import ops
from fused_gather._torch import groups, names
from fused_gather._torch.dtensor.placements import handles
from fused_gather._torch.patch import Patch

NAMES = [names.StridedShard]


def _global_shape(local: Tensor, mesh: DeviceMesh, sharded: dict[int, Any]) -> list[int]:
    shape = list(local.shape)
    # Inner mesh dims first: they split what the outer ones left.
    for mesh_dim, placement in reversed(sharded.items()):
        name = groups.name_of_mesh_dim(mesh, mesh_dim)
        like = torch.empty((), dtype=local.dtype, device=local.device).expand(shape)
        lengths = ops._all_gather_lengths.default(like, placement.dim, "sum", name).tolist()
        shape[placement.dim] = size = sum(lengths)
        expected = [shard_extent(size, len(lengths), rank)[0] for rank in range(len(lengths))]
        if type(placement) is Shard and lengths != expected:
            raise ValueError(
                f"the ranks of mesh dim {mesh_dim} hold {lengths} rows along dim {placement.dim}, "
                f"but a DTensor needs torch.chunk's split of {size}, which is {expected}; "
                "for other splits use fused_gather.gather_ragged"
            )
    return shape


def global_strides(local: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Dense, and in the local tensor's order of dims."""
    order = list(range(local.dim()))
    if not local.is_contiguous():
        order = _dims_by_stride(local)
    strides, step = [0] * len(order), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def _dims_by_stride(tensor: Tensor) -> list[int]:
    """As `dim_order()`, which Dynamo cannot trace."""
    order: list[int] = []
    for dim in range(tensor.dim()):
        order.insert(sum([1 for other in order if tensor.stride(other) >= tensor.stride(dim)]), dim)
    return order


def _forward(
    original: Callable[..., Any],
    ctx: Any,
    local: Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    run_check: bool,
    shape: torch.Size | None = None,
    stride: tuple[int, ...] | None = None,
    *rest: Any,
) -> Any:
    sharded = {
        mesh_dim: placement
        for mesh_dim, placement in enumerate(placements)
        if isinstance(placement, Shard | names.StridedShard) and mesh.size(mesh_dim) > 1
    }
    if shape is None and stride is None and sharded and handles(local, mesh):
        if names.are_we_tracing():
            raise RuntimeError(
                f"DTensor.from_local with placements {tuple(placements)} cannot exchange sizes "
                "under torch.compile; call fused_gather.enable(keep_sharded=True) before "
                "parallelize_module, or give from_local the shape and stride"
            )
        shape = torch.Size(_global_shape(local, mesh, sharded))
        stride = global_strides(local, shape)
    return original(ctx, local, mesh, placements, run_check, shape, stride, *rest)


PATCHES = [
    Patch(
        "torch.distributed.tensor._api:_FromTorchTensor",
        "forward",
        "ctx, input, device_mesh, placements, run_check, shape, stride, ...",
        _forward,
    )
]
