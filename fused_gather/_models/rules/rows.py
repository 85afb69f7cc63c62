"""Joins, slices and reshapes of a split dim. Only the rows that change ranks are sent."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from fused_gather import _groups
from fused_gather._chunk import chunk_rows, shard_extent
from fused_gather._collectives.all_to_all import all_to_all_ragged
from fused_gather._dtensor import specs
from fused_gather._models.engine import aliases, copies, shards
from fused_gather._models.engine.grid import Dims, Grid, replaced
from fused_gather._models.engine.split import Split
from fused_gather._ops import ops

RESHAPES = Tensor.view, Tensor.reshape, torch.reshape


class _Move:
    """From the ranks' pieces of several tensors to their pieces of some rows of those, joined."""

    def __init__(self, name: str, sizes: list[int], start: int, size: int) -> None:
        self.name, self.sizes = name, sizes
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


def _along(tensor: Tensor, dim: int, grid: Grid) -> tuple[int, Dims] | None:
    """The first axis that splits the dim, and the tensor's split if that one alone does."""
    have = shards.dims_of(tensor, grid)
    if dim not in have:
        return None
    axis = have.index(dim)
    return axis, replaced(tuple([None if each == dim else each for each in have]), axis, dim)


def _lengths(tensor: Tensor, dims: Dims, axis: int, length: int) -> Dims:
    return replaced(tuple(shards.lengths_of(tensor, dims)), axis, length)


def cat(grid: Grid, tensors: Sequence[Tensor], dim: int) -> Any:
    found = [x for x in [_along(each, dim, grid) for each in tensors] if x is not None]
    if not found:
        return NotImplemented
    (axis, dims), sizes = found[0], [each.size(dim) for each in tensors]
    pieces = torch.cat([shards.take(each, dims, grid) for each in tensors], dim)
    piece = _Move(grid.groups[axis], sizes, 0, sum(sizes)).forward(pieces, dim)
    return shards.join(piece, dims, _lengths(tensors[0], dims, axis, sum(sizes)), grid)


def _moved_view(
    grid: Grid,
    tensor: Tensor,
    taken: Dims,
    move: Callable[[Tensor], Tensor],
    place: tuple[Dims, Any],
    of_whole: Callable[[Tensor], Tensor],
) -> Tensor:
    """`move` gives the view's piece from the tensor's, and `of_whole` the view from the whole."""
    piece = move(shards.take(tensor, taken, grid))
    if type(tensor) is not Split or grid.uses_dtensor():
        result = shards.join(piece, *place, grid)
        copies.note(tensor, result)
        return result
    result = shards.join(shards.with_version(piece), *place, grid)
    have, shape, dims, own_shape = tensor.dims, tensor.shape, place[0], result.shape

    def pull(shard: Tensor) -> Tensor:
        return move(shards.move(shard, have, taken, shape, grid))

    def push(copy: Tensor, shard: Tensor) -> Tensor:
        whole = shards.move(shard, have, grid.unsplit, shape, grid)
        of_whole(whole).copy_(shards.move(copy, dims, grid.unsplit, own_shape, grid))
        return shards.move(whole, grid.unsplit, have, shape, grid)

    return aliases.note_copy(tensor, result, pull, push)  # type: ignore[arg-type]


def _narrow(grid: Grid, tensor: Tensor, dim: int, start: int, size: int) -> Tensor:
    axis, dims = _along(tensor, dim, grid)  # type: ignore[misc]
    plan = _Move(grid.groups[axis], [tensor.size(dim)], start, size)

    def move(piece: Tensor) -> Tensor:
        places = torch.arange(sum(plan.sent), device=piece.device) + plan.skipped
        return plan.forward(piece.index_select(dim, places), dim)

    place = dims, _lengths(tensor, dims, axis, size)
    return _moved_view(grid, tensor, dims, move, place, lambda x: x.narrow(dim, start, size))


def split(grid: Grid, tensor: Tensor, split_sizes: Any = None, dim: int = 0, **others: Any) -> Any:
    if others or not isinstance(split_sizes, list | tuple) or tensor.dim() == 0:
        return NotImplemented
    dim = dim % tensor.dim()
    if _along(tensor, dim, grid) is None or sum(split_sizes) != tensor.size(dim):
        return NotImplemented
    pairs = zip(itertools.accumulate([0, *split_sizes[:-1]]), split_sizes, strict=True)
    return tuple([_narrow(grid, tensor, dim, start, size) for start, size in pairs])


def take_slice(grid: Grid, tensor: Tensor, index: Any) -> Any:
    dim, index = shards.dims_of(tensor, grid)[0], index if isinstance(index, tuple) else (index,)
    if dim is None or dim >= len(index):
        return NotImplemented
    if not all([isinstance(each, slice) for each in index[: dim + 1]]):
        return NotImplemented
    cut, size = index[dim], tensor.shape[dim]
    others = [x for x in (*index[:dim], *index[dim + 1 :]) if x is not Ellipsis]
    if _is_all(cut) or cut.step is not None or not all([_is_all(each) for each in others]):
        return NotImplemented
    start, end = _position(cut.start, 0, size), _position(cut.stop, size, size)
    return _narrow(grid, tensor, dim, start, end - start) if start < end else NotImplemented


def _is_all(index: Any) -> bool:
    return isinstance(index, slice) and all(
        [x is None for x in (index.start, index.stop, index.step)]
    )


def _position(index: int | None, default: int, size: int) -> int:
    if index is None:
        return default
    index = index + size if index < 0 else index
    return 0 if index < 0 else size if index > size else index


def reshape(grid: Grid, tensor: Tensor, *shape: Any) -> Any:
    """Between [batch, positions, width] and the [tokens, width] of a layer of experts."""
    shape = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape  # type: ignore[assignment]
    dim = shards.dims_of(tensor, grid)[0]
    if (tensor.dim(), len(shape), dim) not in ((3, 2, 1), (2, 3, 0)):
        return NotImplemented
    shape = torch.empty(tensor.shape, device="meta").view(shape).shape
    batch, size, width = tensor.shape if tensor.dim() == 3 else shape
    if batch == 1 or size == 1 or tensor.size(-1) != shape[-1]:
        return NotImplemented
    plan = _Move(grid.groups[0], [size for _ in range(batch)], 0, batch * size)
    rows, is_flattened = grid.extent(0, size)[0], tensor.dim() == 3

    def move(piece: Tensor) -> Tensor:
        if is_flattened:
            return plan.forward(piece.flatten(0, 1), 0)
        return plan.backward(piece, batch * rows).view(batch, rows, width)

    place = replaced(grid.unsplit, 0, 1 - dim), [shape[1 - dim]] * len(grid.axes)
    taken = replaced(grid.unsplit, 0, dim)
    return _moved_view(grid, tensor, taken, move, place, lambda whole: whole.view(shape))


def regroup(grid: Grid, function: Any, tensor: Tensor, args: Any) -> Any:
    """A reshape under `tensor_parallel` that cuts the split dim into other units, as from a layer's
    columns to heads and back. The shards' ends move to those of the new units."""
    dim, old = shards.dims_of(tensor, grid)[0], tensor.shape
    if dim is None or tensor.dim() < 3 or (tensor.dim(), dim) == (3, 1) or specs.tensors_in(args):
        return NotImplemented
    twin = torch.empty_strided(old, tensor.stride(), device="meta")
    new = function(twin, *args).shape
    if len(new) <= dim or not all([has_static_value(each[dim]) for each in (old, new)]):
        return NotImplemented
    if new[dim] in (0, 1, old[dim]) or old[dim] == 1 or new[:dim] != old[:dim] or 0 in old:
        return NotImplemented
    count, rank = grid.size(0), grid.rank([0])
    if chunk_rows(old[dim], count) * new[dim] == chunk_rows(new[dim], count) * old[dim]:
        return NotImplemented
    # In units of which both lengths are multiples, so that no size depends on the sequence.
    units = math.lcm(old[dim], new[dim])
    have, wanted = ([_ends(x[dim], count, r, units) for r in range(count)] for x in (old, new))
    total = math.prod(old[dim:])
    sent = [_overlap(have[rank], each) for each in wanted]
    received = [_overlap(each, wanted[rank]) for each in have]
    shape = [*new[:dim], grid.extent(0, new[dim])[0], *new[dim + 1 :]]

    def move(piece: Tensor) -> Tensor:
        piece = piece.reshape(*old[:dim], sum(sent), total // units)
        return all_to_all_ragged(piece, dim, dim, sent, received, grid.groups[0]).view(shape)

    place = (dim,), [new[dim]]
    return _moved_view(grid, tensor, (dim,), move, place, lambda whole: whole.view(new))


def _ends(length: int, num_ranks: int, rank: int, units: int) -> tuple[int, int]:
    rows, first = shard_extent(length, num_ranks, rank)
    return first * (units // length), (first + rows) * (units // length)


def _overlap(one: tuple[int, int], other: tuple[int, int]) -> int:
    return max(min(one[1], other[1]) - max(one[0], other[0]), 0)
