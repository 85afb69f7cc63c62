"""Between the DTensors that a split model's code sees, and the plain tensors that we compute on.

A plain tensor in the model's code is whole, and it and its gradient are the same on all ranks.
"""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from fused_gather import _groups
from fused_gather._chunk import shape_with, shard_extent
from fused_gather._collectives.all_reduce import sum_gradients
from fused_gather._collectives.all_to_all import all_to_all_unpad
from fused_gather._collectives.gather import gather_unpad, take_shard
from fused_gather._dtensor import fallback


def dim_of(tensor: object) -> int | None:
    """The dim along which the ranks hold its `torch.chunk` pieces, if any."""
    if isinstance(tensor, DTensor) and isinstance(tensor.placements[0], Shard):
        return tensor.placements[0].dim % tensor.dim()
    return None


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """For a computation that is the same on all ranks."""
    if not isinstance(tensor, DTensor):
        return tensor
    if (dim := dim_of(tensor)) is not None:
        return gather_unpad(local(tensor), dim, tensor.size(dim), tensor.device_mesh, grad="slice")
    return local(tensor) if tensor.placements[0].is_replicate() else tensor.full_tensor()


def shared(tensors: list[Tensor], mesh: DeviceMesh, in_place: bool = False) -> list[Tensor]:
    """The wholes, for a computation of this rank's own."""
    if len(tensors) == 1 and (dim := dim_of(tensors[0])) is not None:
        return [gather_unpad(local(tensors[0]), dim, tensors[0].size(dim), mesh)]
    return sum_gradients([whole(each) for each in tensors], _groups.name_of(mesh), in_place)


def own(tensor: Tensor, dim: int, mesh: DeviceMesh) -> Tensor:
    """This rank's piece along that dim."""
    split, dim = dim_of(tensor), dim % tensor.dim()
    if split is None:
        return take_shard(whole(tensor), dim, mesh)
    if split == dim:
        return local(tensor)
    return all_to_all_unpad(local(tensor), split, tensor.size(split), dim, mesh)


def join(piece: Tensor, dim: int, size: int, mesh: DeviceMesh) -> DTensor:
    """The DTensor of the ranks' pieces. It is dense, so that all ranks claim the same strides."""
    dim = dim % piece.dim()
    shape, strides = shape_with(piece.shape, dim, size), [1]
    for length in shape[:0:-1]:
        strides.insert(0, strides[0] * length)
    return DTensor.from_local(
        piece.contiguous(),
        mesh,
        [Shard(dim)],
        run_check=False,
        shape=torch.Size(shape),
        stride=tuple(strides),
    )


def extent(size: int, mesh: DeviceMesh) -> tuple[int, int]:
    """The length and the first row of this rank's piece."""
    rank, num_ranks = _groups.place_in(_groups.name_of(mesh))
    return shard_extent(size, num_ranks, rank)


def lengths(size: int, mesh: DeviceMesh) -> list[int]:
    """Of each rank's piece."""
    return [shard_extent(size, mesh.size(), rank)[0] for rank in range(mesh.size())]


@torch.compiler.assume_constant_result
def log_gather(function_name: str) -> None:
    fallback.log_once(function_name, "a split tensor")
