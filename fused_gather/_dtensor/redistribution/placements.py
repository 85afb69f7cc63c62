"""Shard's redistributions, with exact sizes and no branch on `size % num_ranks`.

Whether a call is ours or torch's must never depend on the rank, or on whether it is being
traced: peers that chose differently would send different bytes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from fused_gather._chunk import shard_extent
from fused_gather._compiler.safety import passes
from fused_gather._dtensor.redistribution.flattened import MergedShape
from fused_gather._dtensor.tracing import guards, shims
from fused_gather._native import native
from fused_gather._ops import deferred, ops
from fused_gather._torch import groups, names

Original = Callable[..., Any]

# Other subclasses, such as float8 weights, implement torch's collectives and not ours.
_PLAIN_TYPES = (
    Tensor,
    torch.nn.Parameter,
    names.FakeTensor,
    names.FunctionalTensor,
    names.AsyncCollectiveTensor,
)
_REDUCIBLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def handles(tensor: Tensor, mesh: DeviceMesh) -> bool:
    return (
        type(tensor) in _PLAIN_TYPES
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout == torch.strided
        and mesh.get_coordinate() is not None
        and names.local_tensor_mode() is None
        and not shims.compiles_on_one_rank()
    )


def _run(op: Any, mesh: DeviceMesh, mesh_dim: int, tensor: Tensor, *arguments: Any) -> Tensor:
    """Defers where it can: DTensor itself waits, unless the user passed `async_op`."""
    name = groups.name_of_mesh_dim(mesh, mesh_dim)
    if names.are_we_tracing():
        with passes.merging_by_storage():
            return op(tensor, *arguments, False, name)
    if native.defers(name, tensor.device) and deferred.is_possible(tensor):
        return deferred.wrap(op(tensor, *arguments, True, name))
    return op(tensor, *arguments, False, name)


def to_replicate_tensor(
    original: Original,
    self: Shard,
    local_tensor: Tensor,
    mesh: DeviceMesh,
    mesh_dim: int,
    current_logical_shape: Sequence[int],
) -> Tensor:
    shape = current_logical_shape
    if handles(local_tensor, mesh):
        sizes = shape.shard_sizes(self.dim) if isinstance(shape, MergedShape) else []
        arguments = self.dim, shape[self.dim], sizes, "sum"
        return _run(ops._all_gather.default, mesh, mesh_dim, local_tensor, *arguments)
    if not isinstance(shape, MergedShape):
        return original(self, local_tensor, mesh, mesh_dim, shape)
    for step in shape.steps:
        local_tensor = original(self, local_tensor, shape.mesh, *step)
    return local_tensor


def reduce_shard_tensor(
    original: Original, self: Shard, tensor: Tensor, mesh: DeviceMesh, reduce_op: str, mesh_dim: int
) -> Tensor:
    if not (
        handles(tensor, mesh)
        and tensor.dtype in _REDUCIBLE_DTYPES
        and reduce_op in ("sum", "avg", "product", "min", "max")
    ):
        return original(self, tensor, mesh, reduce_op, mesh_dim)
    rows = _rows_here(tensor.size(self.dim), mesh, mesh_dim)
    return _run(ops._reduce_scatter.default, mesh, mesh_dim, tensor, self.dim, rows, [], reduce_op)


def to_new_shard_dim(
    original: Original,
    self: Shard,
    local_tensor: Tensor,
    mesh: DeviceMesh,
    mesh_dim: int,
    current_logical_shape: Sequence[int],
    new_shard_dim: int,
) -> Tensor:
    if not handles(local_tensor, mesh):
        return original(self, local_tensor, mesh, mesh_dim, current_logical_shape, new_shard_dim)
    rows = _rows_here(local_tensor.size(new_shard_dim), mesh, mesh_dim)
    arguments: Any = self.dim, current_logical_shape[self.dim], new_shard_dim, rows, [], []
    return _run(ops._all_to_all.default, mesh, mesh_dim, local_tensor, *arguments)


def replicate_to_shard(
    original: Original,
    self: Shard,
    local_tensor: Tensor,
    mesh: DeviceMesh,
    mesh_dim: int,
    shard_index: int,
) -> Tensor:
    size = local_tensor.size(self.dim)
    guards.note_length(size, [mesh.size(mesh_dim)])
    if not _is_symbolic_split(size, shard_index):
        return original(self, local_tensor, mesh, mesh_dim, shard_index)
    rows, start = shard_extent(size, mesh.size(mesh_dim), shard_index)
    return local_tensor.narrow(self.dim, start, rows).clone()


def local_shard_size_and_offset(
    original: Original, curr_local_size: int, num_chunks: int, rank: int
) -> tuple[int, int]:
    if not _is_symbolic_split(curr_local_size, rank):
        return original(curr_local_size, num_chunks, rank)
    return shard_extent(curr_local_size, num_chunks, rank)


def _is_symbolic_split(size: int, rank: int) -> bool:
    # LocalTensor mode has a SymInt for the rank too.
    return isinstance(size, torch.SymInt) and type(rank) is int


def _rows_here(size: int, mesh: DeviceMesh, mesh_dim: int) -> int:
    coordinate = mesh.get_coordinate()
    assert coordinate is not None
    guards.note_length(size, [mesh.size(mesh_dim)])
    return shard_extent(size, mesh.size(mesh_dim), coordinate[mesh_dim])[0]
