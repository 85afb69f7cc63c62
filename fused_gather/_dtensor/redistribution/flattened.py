"""Gathers over several mesh dims at once, which torch makes after `mesh._flatten()`.

Torch then takes the shards for torch.chunk's. They are chunks of chunks: 10 rows on a 2x2 mesh lie
as 3, 2, 3, 2 and not as 3, 3, 3, 1, so stock torch returns padding and loses a row.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from fused_gather._chunk import shard_extent


class MergedShape(list[int]):
    """The logical shape of a merged gather, which also tells what was merged."""

    mesh: DeviceMesh
    # Each gather's mesh dim and logical shape, innermost first.
    steps: list[tuple[int, Sequence[int]]]

    def shard_sizes(self, dim: int) -> list[int]:
        sizes = [self[dim]]
        for mesh_dim, _ in reversed(self.steps):
            n = self.mesh.size(mesh_dim)
            sizes = [shard_extent(size, n, rank)[0] for size in sizes for rank in range(n)]
        return sizes


def tell_what_was_merged(
    original: Callable[..., list[Any]], transform_infos: list[Any], mesh: DeviceMesh, *rest: Any
) -> list[Any]:
    unmerged = iter(transform_infos)
    result = []
    for info in original(transform_infos, mesh, *rest):
        steps = [next(unmerged) for _ in getattr(info, "original_mesh_dims", [None])]
        if len(steps) > 1 and type(info.src_dst_placements[0]) is Shard:
            shape = MergedShape(info.logical_shape)
            shape.mesh, shape.steps = mesh, [(step.mesh_dim, step.logical_shape) for step in steps]
            info = dataclasses.replace(info, logical_shape=shape)
        result.append(info)
    return result
