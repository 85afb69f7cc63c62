"""The ranks over which one model is split."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from fused_gather import _groups
from fused_gather._chunk import shard_extent
from fused_gather._torch import names

# For each axis of the grid, the dim of a tensor that it splits, or None.
Dims = tuple[Any, ...]
# From this length on, a mask is described, and embeddings and odd heads stay split. Each saves
# memory for more calls, which a shorter sequence would wait for.
_SHORTEST_LONG = 4096


class Grid:
    """It has one axis for each call. `context_parallel`'s comes first, so where both split the
    same dim, `tensor_parallel`'s splits that one's pieces again."""

    def __init__(self, sequence: DeviceMesh | None, weights: DeviceMesh | None) -> None:
        self.sequence, self.weights = sequence, weights
        self.meshes = tuple(each for each in (sequence, weights) if each is not None)
        self.groups = tuple(map(_groups.name_of, self.meshes))
        self.sizes = tuple(each.size() for each in self.meshes)
        self._places = tuple(map(_groups.place_in, self.groups))
        self.mesh = self.meshes[0] if len(self.meshes) == 1 else _joined(*self.meshes)
        self.unsplit: Dims = (None,) * len(self.meshes)
        # What a trace should expect of the model: see rules/rows.py. It joins, cuts and reshapes
        # sequences or images; it flattens one for its experts; its only axis cuts a layer's heads.
        self.joins_rows = self.flattens_rows = self.cuts_heads = False
        # Compiled code has taken one of its tensors, and can take only an ordinary DTensor.
        self.meets_compiled_code = False
        # The user has been told that much of its arithmetic stays whole.
        self.is_reported = False
        self.scope: Any = None

    @property
    def axes(self) -> tuple[int, ...]:
        """Literals, for the reason that `fixed` gives."""
        return (0,) if self.sequence is None or self.weights is None else (0, 1)

    def uses_dtensor(self) -> bool:
        return torch.compiler.is_compiling() or self.meets_compiled_code

    def owns(self, tensor: Any) -> bool:
        """A DTensor of another mesh, such as FSDP2's, may be among ranks with different inputs."""
        mesh = tensor.device_mesh
        return mesh == self.mesh or mesh == self.weights or mesh == self.sequence

    def size(self, axis: int) -> int:
        return self.meshes[axis].size() if torch.compiler.is_compiling() else self.sizes[axis]

    def extent(self, axis: int, length: int) -> tuple[int, int]:
        """The length and the first row of this rank's piece."""
        is_traced = torch.compiler.is_compiling()
        rank, num_ranks = _groups.place_in(self.groups[axis]) if is_traced else self._places[axis]
        return shard_extent(length, num_ranks, rank)

    def lengths(self, axis: int, length: int) -> list[int]:
        """Of each rank's piece."""
        num_ranks = self.size(axis)
        return [shard_extent(length, num_ranks, rank)[0] for rank in range(num_ranks)]

    def rank(self, axes: Sequence[int]) -> int:
        """Among the ranks that differ along these axes."""
        total = 0
        for axis in axes:
            rank, num_ranks = _groups.place_in(self.groups[axis])
            total = total * num_ranks + rank
        return total


def replaced(dims: Dims, axis: int, dim: Any) -> Dims:
    return (*dims[:axis], dim, *dims[axis + 1 :])


def fixed(dim: int) -> int:
    """Under `dynamic=True` Dynamo takes any integer that it reads from an object for a symbol."""
    return names.guard_scalar(dim) if torch.compiler.is_compiling() else dim


def from_start(dim: int, ndim: int) -> int:
    """For a dim that the model names. Dynamo 2.11 never finds a number in a list of symbols."""
    return fixed(dim) % max(ndim, 1)


def placements_of(dims: Dims) -> list[Placement]:
    return [Replicate() if dim is None else Shard(fixed(dim)) for dim in dims]


def are_two_dims(one: DeviceMesh, other: DeviceMesh) -> bool:
    shared = set(one.mesh.tolist()) & set(other.mesh.tolist())
    return one != other and one._get_root_mesh() == other._get_root_mesh() and len(shared) == 1


def _joined(outer: DeviceMesh, inner: DeviceMesh) -> DeviceMesh:
    """From the groups that exist, since making one would involve the whole world."""
    ranks = [each.mesh.tolist() for each in (outer, inner)]
    every = outer._get_root_mesh().mesh.flatten().tolist()
    own = every.index(outer.get_rank())
    grid = [[every[every.index(x) + every.index(y) - own] for y in ranks[1]] for x in ranks[0]]
    groups, names = [outer.get_group(), inner.get_group()], ("sequence", "weights")
    return DeviceMesh.from_group(groups, outer.device_type, grid, mesh_dim_names=names)


def is_long(length: int) -> bool:
    return bool(length >= _SHORTEST_LONG)
