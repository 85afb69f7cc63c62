"""Shard's redistributions, with exact sizes and no branch on `size % num_ranks`.

Whether a call is ours or torch's must never depend on the rank, or on whether it is being
traced: peers that chose differently would send different bytes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed._functional_collectives as funcol
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed import _local_tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from fused_gather._chunk import chunk_rows, shape_with, shard_extent, slot_numel
from fused_gather._dtensor import shims
from fused_gather._library import native
from fused_gather._ops import ops
from fused_gather._patch import Patch

Original = Callable[..., Any]

# Other subclasses, such as float8 weights, implement torch's collectives and not ours.
_PLAIN_TYPES = (
    Tensor,
    torch.nn.Parameter,
    FakeTensor,
    FunctionalTensor,
    funcol.AsyncCollectiveTensor,
)
_REDUCIBLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def handles(tensor: Tensor, mesh: DeviceMesh) -> bool:
    return (
        type(tensor) in _PLAIN_TYPES
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout == torch.strided
        and mesh.get_coordinate() is not None
        and _local_tensor.local_tensor_mode() is None
        and not shims.compiles_on_one_rank()
    )


def _is_worth_deferring(tensor: Tensor, group_name: str) -> bool:
    """DTensor waits for the result itself unless the user passed `async_op`."""
    if funcol._are_we_tracing():
        return False
    return not (tensor.is_cpu and native.is_direct(group_name))


def _to_replicate_tensor(
    original: Original,
    self: Shard,
    local_tensor: Tensor,
    mesh: DeviceMesh,
    mesh_dim: int,
    current_logical_shape: Sequence[int],
) -> Tensor:
    if not handles(local_tensor, mesh):
        return original(self, local_tensor, mesh, mesh_dim, current_logical_shape)
    name = mesh._dim_group_names[mesh_dim]
    size = current_logical_shape[self.dim]
    if _is_worth_deferring(local_tensor, name):
        pending = ops._all_gather.default(local_tensor, self.dim, size, [], "sum", True, name)
        return funcol._maybe_wrap_tensor(pending)
    return ops.gather_unpad.default(local_tensor, self.dim, size, name)


def _reduce_shard_tensor(
    original: Original, self: Shard, tensor: Tensor, mesh: DeviceMesh, reduce_op: str, mesh_dim: int
) -> Tensor:
    if not (
        handles(tensor, mesh)
        and tensor.dtype in _REDUCIBLE_DTYPES
        and reduce_op in ("sum", "avg", "product", "min", "max")
    ):
        return original(self, tensor, mesh, reduce_op, mesh_dim)
    name = mesh._dim_group_names[mesh_dim]
    rows, _ = shard_extent(tensor.size(self.dim), mesh.size(mesh_dim), _rank(mesh, mesh_dim))
    defer = _is_worth_deferring(tensor, name)
    result = ops._reduce_scatter.default(tensor, self.dim, rows, [], reduce_op, defer, name)
    return funcol._maybe_wrap_tensor(result) if defer else result


def _to_new_shard_dim(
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
    n, rank = mesh.size(mesh_dim), _rank(mesh, mesh_dim)
    old_size, new_size = current_logical_shape[self.dim], local_tensor.size(new_shard_dim)
    rows, expected = local_tensor.size(self.dim), shard_extent(old_size, n, rank)[0]
    torch._check_value(
        rows == expected,
        lambda: (
            f"rank {rank} of {n} holds {rows} rows along dim {self.dim}, but torch.chunk of "
            f"{old_size} gives it {expected}; for other splits use gather_ragged"
        ),
    )
    # Slot r goes to rank r and holds our rows of its new shard; then it holds that rank's rows
    # of ours. So the way in is a pack along the new dim, the way out an unpack along the old.
    full_shape = shape_with(local_tensor.shape, self.dim, old_size)
    block = shape_with(full_shape, self.dim, chunk_rows(old_size, n))
    numel = slot_numel(
        shape_with(block, new_shard_dim, chunk_rows(new_size, n)), local_tensor.dtype
    )
    sent = ops._pack(local_tensor, new_shard_dim, n, numel)
    splits = [numel * local_tensor.dtype.itemsize] * n
    received = funcol.wait_tensor(
        torch.ops._c10d_functional.all_to_all_single(
            sent.view(torch.uint8), splits, splits, mesh._dim_group_names[mesh_dim]
        )
    )
    shape = shape_with(full_shape, new_shard_dim, shard_extent(new_size, n, rank)[0])
    return ops._unpack(received.view(local_tensor.dtype), shape, self.dim, n)


def _replicate_to_shard(
    original: Original,
    self: Shard,
    local_tensor: Tensor,
    mesh: DeviceMesh,
    mesh_dim: int,
    shard_index: int,
) -> Tensor:
    size = local_tensor.size(self.dim)
    if not _is_symbolic_split(size, shard_index):
        return original(self, local_tensor, mesh, mesh_dim, shard_index)
    rows, start = shard_extent(size, mesh.size(mesh_dim), shard_index)
    return local_tensor.narrow(self.dim, start, rows).clone()


def _local_shard_size_and_offset(
    original: Original, curr_local_size: int, num_chunks: int, rank: int
) -> tuple[int, int]:
    if not _is_symbolic_split(curr_local_size, rank):
        return original(curr_local_size, num_chunks, rank)
    return shard_extent(curr_local_size, num_chunks, rank)


def _is_symbolic_split(size: int, rank: int) -> bool:
    # LocalTensor mode has a SymInt for the rank too.
    return isinstance(size, torch.SymInt) and type(rank) is int


def _rank(mesh: DeviceMesh, mesh_dim: int) -> int:
    coordinate = mesh.get_coordinate()
    assert coordinate is not None
    return coordinate[mesh_dim]


_SHARD = "torch.distributed.tensor.placement_types:Shard"
_TENSOR_ON_MESH = "self, local_tensor, mesh, mesh_dim"
PATCHES = [
    Patch(
        _SHARD,
        "_to_replicate_tensor",
        f"{_TENSOR_ON_MESH}, current_logical_shape",
        _to_replicate_tensor,
    ),
    Patch(
        _SHARD,
        "_reduce_shard_tensor",
        "self, tensor, mesh, reduce_op, mesh_dim",
        _reduce_shard_tensor,
    ),
    Patch(
        _SHARD,
        "_to_new_shard_dim",
        f"{_TENSOR_ON_MESH}, current_logical_shape, new_shard_dim",
        _to_new_shard_dim,
    ),
    Patch(_SHARD, "_replicate_to_shard", f"{_TENSOR_ON_MESH}, shard_index", _replicate_to_shard),
    Patch(
        _SHARD,
        "local_shard_size_and_offset",
        "curr_local_size, num_chunks, rank",
        _local_shard_size_and_offset,
    ),
]
