"""Joins, slices and reshapes of a split dim. Only the rows that change ranks are sent."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fused_gather import _groups
from fused_gather._chunk import chunk_rows, shard_extent
from fused_gather._models import layers, shards
from fused_gather._ops import ops


class _Move:
    """From the ranks' pieces of several tensors to their pieces of some rows of those, joined."""

    def __init__(self, mesh: DeviceMesh, sizes: list[int], start: int, size: int) -> None:
        self.name, self.sizes = _groups.name_of(mesh), sizes
        rank, self.num_ranks = _groups.place_in(self.name)
        ranks = range(self.num_ranks)
        wanted = [shard_extent(size, self.num_ranks, each) for each in ranks]
        wanted = [(start + first, start + first + rows) for rows, first in wanted]
        self.rows, self.first = shard_extent(size, self.num_ranks, rank)[0], wanted[rank][0]
        self.sent = [self._count(rank, *wanted[each]) for each in ranks]
        self.received = [self._count(each, *wanted[rank]) for each in ranks]
        self.skipped = self._count(rank, 0, start)

    def _count(self, rank: int, start: int, end: int) -> int:
        """How many of those rows that rank holds. Dynamo traces `min` and `max` with no guard."""
        count: Any = 0
        offset = 0
        for size in self.sizes:
            rows, first = shard_extent(size, self.num_ranks, rank)
            low = max(start, offset + first)
            high = min(end, offset + first + rows)
            count, offset = count + max(high - low, 0), offset + size
        return count

    def arrival(self, device: torch.device) -> Tensor:
        """The place of each row that arrives. They come in the order of their ranks."""
        owners = [
            torch.arange(size, device=device) // max(chunk_rows(size, self.num_ranks), 1)
            for size in self.sizes
        ]
        own = torch.arange(self.rows, device=device) + self.first
        return torch.cat(owners)[own].argsort(stable=True)

    def forward(self, pieces: Tensor, dim: int) -> Tensor:
        arrived = self._send(pieces, dim, self.rows, self.sent, self.received)
        if len(self.sizes) == 1:
            return arrived
        return arrived.index_select(dim, self.arrival(pieces.device).argsort())

    def backward(self, piece: Tensor, rows: int) -> Tensor:
        sent = piece.index_select(0, self.arrival(piece.device))
        return self._send(sent, 0, rows, self.received, self.sent)

    def _send(self, x: Tensor, dim: int, rows: int, sent: list[int], received: list[int]) -> Tensor:
        # The public function would take its length from the sum, which no guard can simplify.
        return ops._all_to_all.default(x, dim, rows, dim, rows, sent, received, False, self.name)


def cat(mesh: DeviceMesh, tensors: Sequence[Tensor], dim: int = 0, *, axis: Any = None) -> Any:
    dim = (dim if axis is None else axis) % tensors[-1].dim()
    if not any([shards.dim_of(each) == dim for each in tensors]):
        return layers.cat(mesh, tensors, dim)
    if any([each.dim() != tensors[-1].dim() for each in tensors]):
        return NotImplemented
    sizes = [each.size(dim) for each in tensors]
    pieces = torch.cat([shards.own(each, dim, mesh) for each in tensors], dim)
    piece = _Move(mesh, sizes, 0, sum(sizes)).forward(pieces, dim)
    return shards.join(piece, dim, sum(sizes), mesh)


def _narrow(mesh: DeviceMesh, tensor: Tensor, dim: int, start: int, size: int) -> Tensor:
    move = _Move(mesh, [tensor.size(dim)], start, size)
    places = torch.arange(sum(move.sent), device=tensor.device) + move.skipped
    piece = move.forward(shards.local(tensor).index_select(dim, places), dim)
    return shards.join(piece, dim, size, mesh)


def split(mesh: DeviceMesh, tensor: Tensor, split_sizes: Any, dim: int = 0) -> Any:
    dim = dim % tensor.dim()
    if shards.dim_of(tensor) != dim or not isinstance(split_sizes, list | tuple):
        return NotImplemented
    if sum(split_sizes) != tensor.size(dim):
        return NotImplemented  # torch raises
    pairs = zip(itertools.accumulate([0, *split_sizes[:-1]]), split_sizes, strict=True)
    return tuple([_narrow(mesh, tensor, dim, start, size) for start, size in pairs])


def take_slice(mesh: DeviceMesh, tensor: Tensor, index: Any) -> Any:
    dim, index = shards.dim_of(tensor), index if isinstance(index, tuple) else (index,)
    if (
        dim is None
        or dim >= len(index)
        or not all([isinstance(x, slice) for x in index[: dim + 1]])
    ):
        return NotImplemented
    cut, size = index[dim], tensor.size(dim)
    others = [x for x in (*index[:dim], *index[dim + 1 :]) if x is not Ellipsis]
    if _is_all(cut) or cut.step is not None or not all([_is_all(each) for each in others]):
        return NotImplemented
    start, end = _position(cut.start, 0, size), _position(cut.stop, size, size)
    return _narrow(mesh, tensor, dim, start, end - start) if start < end else NotImplemented


def _is_all(index: Any) -> bool:
    return isinstance(index, slice) and all(
        [x is None for x in (index.start, index.stop, index.step)]
    )


def _position(index: int | None, default: int, size: int) -> int:
    if index is None:
        return default
    index = index + size if index < 0 else index
    return 0 if index < 0 else size if index > size else index


def reshape(mesh: DeviceMesh, tensor: Tensor, *shape: Any) -> Any:
    """Between [batch, positions, width] and the [tokens, width] of a layer of experts."""
    shape = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape  # type: ignore[assignment]
    dims = tensor.dim(), len(shape), shards.dim_of(tensor)
    if dims not in ((3, 2, 1), (2, 3, 0)):
        return NotImplemented
    shape = torch.empty(tensor.shape, device="meta").view(shape).shape
    batch, size, width = tensor.shape if tensor.dim() == 3 else shape
    if batch == 1 or size == 1 or tensor.size(-1) != shape[-1]:
        return NotImplemented
    move = _Move(mesh, [size for _ in range(batch)], 0, batch * size)
    if tensor.dim() == 3:
        piece = move.forward(shards.local(tensor).flatten(0, 1), 0)
        return shards.join(piece, 0, batch * size, mesh)
    rows = shards.extent(size, mesh)[0]
    piece = move.backward(shards.local(tensor), batch * rows)
    return shards.join(piece.view(batch, rows, width), 1, size, mesh)
