"""`exchange_sizes=True`: `DTensor.from_local` learns the global shape instead of guessing it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Shard

from fused_gather._chunk import shard_extent
from fused_gather._dtensor.redistribution.placements import handles
from fused_gather._dtensor.specs import global_strides
from fused_gather._ops import ops
from fused_gather._torch import groups, names

# Whether the option is on.
is_asked_for = False


def global_shape(local: Tensor, mesh: DeviceMesh, sharded: dict[int, Any]) -> list[int]:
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


def learn_shape(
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
        shape = torch.Size(global_shape(local, mesh, sharded))
        stride = global_strides(local, shape)
    return original(ctx, local, mesh, placements, run_check, shape, stride, *rest)
