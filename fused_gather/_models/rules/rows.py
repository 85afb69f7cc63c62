"""Joins, slices and reshapes of a split dim. Only the rows that change ranks are sent.

The slices and the reshapes are copies. In eager mode a copy passes its writes on. A trace can only
refuse them, so it takes these ways only for the models that the grid names.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from fused_gather._chunk import chunk_rows
from fused_gather._dtensor import specs
from fused_gather._models.engine import aliases, choice, layouts, recuts, refused_writes, shards
from fused_gather._models.engine import split as splits
from fused_gather._models.engine.grid import Dims, Grid, replaced
from fused_gather._models.engine.layouts import Layout
from fused_gather._models.engine.recuts import Parts, Recut
from fused_gather._models.engine.split import Split

Convert = Callable[[Tensor], Tensor]


def _along(tensor: Tensor, dim: int, grid: Grid) -> Any:
    """The first axis that splits the dim, and the tensor's split if that one alone does."""
    have = shards.dims_of(tensor, grid)
    if dim not in have:
        return None
    axis = have.index(dim)
    return axis, replaced(tuple([None if each == dim else each for each in have]), axis, dim)


def cat(grid: Grid, tensors: Sequence[Tensor], dim: int) -> Any:
    found = [each for each in tensors if _along(each, dim, grid) is not None]
    if not found or not (grid.joins_rows or choice.may_move(found[0], grid)):
        return NotImplemented
    # A cache would otherwise move its rows in each step of generation.
    if not grid.joins_rows and tensors[-1] is not found[-1] and tensors[-1].size(dim) == 1:
        return NotImplemented
    others = [[x for at, x in enumerate(each.shape) if at != dim] for each in tensors]
    if any([each != others[0] for each in others]):
        return NotImplemented
    (axis, dims), sizes = _along(found[0], dim, grid), [each.size(dim) for each in tensors]
    pieces = torch.cat([shards.take(each, dims, grid) for each in tensors], dim)
    piece = Recut(grid.groups[axis], Parts(sizes), sum(sizes)).join(pieces, dim)
    lengths = replaced(tuple(shards.lengths_of(tensors[0], dims)), axis, sum(sizes))
    return shards.join(piece, dims, lengths, grid)


def _view(
    grid: Grid,
    tensor: Tensor,
    taken: Dims,
    layout: Layout,
    ways: tuple[Convert, Convert],
    piece: Tensor | None = None,
) -> Tensor:
    """The `ways` give the view's piece from the tensor's, and the view from the whole."""
    (move, of_whole), (dims, own_shape, _) = ways, layout
    piece = move(shards.take(tensor, taken, grid)) if piece is None else piece
    if type(tensor) is not Split or grid.uses_dtensor():
        lengths = [None if dim is None else own_shape[dim] for dim in dims]
        result = shards.join(piece, dims, lengths, grid)
        refused_writes.note(tensor, result)
        return result
    have, shape = tensor.dims, tensor.shape

    def pull(shard: Tensor) -> Tensor:
        return move(shards.move(shard, have, taken, shape, grid))

    def push(copy: Tensor, shard: Tensor) -> Tensor:
        whole = shards.move(shard, have, grid.unsplit, shape, grid).contiguous()
        of_whole(whole).copy_(shards.move(copy, dims, grid.unsplit, own_shape, grid))
        return shards.move(whole, grid.unsplit, have, shape, grid)

    return aliases.note_copy(
        tensor, splits.wrap(shards.with_version(piece), layout, grid), pull, push
    )


def narrow(
    grid: Grid, tensor: Tensor, dim: int, start: int, size: int, piece: Tensor | None = None
) -> Tensor:
    (axis, dims), length = _along(tensor, dim, grid), tensor.size(dim)
    name = grid.groups[axis]

    def move(shard: Tensor) -> Tensor:
        plan = Recut(name, Parts([length]), size, start)
        if not torch.compiler.is_compiling():
            return plan.join(shard.narrow(dim, plan.skipped, sum(plan.sent)), dim)
        places = torch.arange(sum(plan.sent), device=shard.device) + plan.skipped  # with no guard
        return plan.join(shard.index_select(dim, places), dim)

    layout = Layout(dims, replaced(tuple(tensor.shape), dim, size), None)  # type: ignore[arg-type]
    if type(tensor) is Split:
        layout = layouts.rearranged(Tensor.narrow, tensor.form, (dim, start, size), ())
        layout = layout._replace(dims=dims)
    return _view(grid, tensor, dims, layout, (move, lambda x: x.narrow(dim, start, size)), piece)


def split(grid: Grid, tensor: Tensor, sizes: Sequence[int], dim: int) -> Any:
    """All pieces share one exchange."""
    if _along(tensor, dim, grid) is None or sum(sizes) != tensor.size(dim):
        return NotImplemented
    (axis, dims), starts = _along(tensor, dim, grid), itertools.accumulate([0, *sizes[:-1]])
    pieces: list[Any] = [None] * len(sizes)
    if not torch.compiler.is_compiling():
        rows = [grid.extent(axis, size)[0] for size in sizes]
        plan = Recut(grid.groups[axis], Parts(list(sizes)), sum(sizes))
        arrived = plan.part(shards.take(tensor, dims, grid), dim, sum(rows))
        # Copies, so that a write to one leaves the others' versions alone.
        pieces = [each.clone() for each in arrived.split(rows, dim)]
    found = zip(starts, sizes, pieces, strict=True)
    return tuple([narrow(grid, tensor, dim, *each) for each in found])


def find_cut(grid: Grid, tensor: Tensor, index: Any) -> Any:
    """If a basic index takes some consecutive rows of a split dim: that dim, the first row, their
    number, and the index that remains."""
    index = list(index) if isinstance(index, tuple) else [index]
    count = len([each for each in index if each is not None and each is not Ellipsis])
    dim = 0
    for at, each in enumerate(index if count <= tensor.dim() else ()):
        if each is None or each is Ellipsis:
            dim += 0 if each is None else tensor.dim() - count
            continue
        if dim in shards.dims_of(tensor, grid):
            size, rest = tensor.size(dim), [*index[:at], slice(None), *index[at + 1 :]]
            if not isinstance(each, slice):
                is_valid = -size <= each < size
                return (dim, each % size, 1, replaced(tuple(rest), at, 0)) if is_valid else None
            if each.step is not None and each.step != 1:
                return None
            if each.start is not None or each.stop is not None:
                start, stop = _position(each.start, 0, size), _position(each.stop, size, size)
                return (dim, start, stop - start, tuple(rest)) if start < stop else None
        dim += 1
    return None


def _position(index: int | None, default: int, size: int) -> int:
    if index is None:
        return default
    index = index + size if index < 0 else index
    return 0 if index < 0 else size if index > size else index


def _reshaped(
    grid: Grid, tensor: Tensor, axis: int, to: int, shape: torch.Size, strides: Any
) -> Tensor:
    """The other axis lets go."""
    dim, old, name = shards.dims_of(tensor, grid)[axis], tensor.shape, grid.groups[axis]
    layout = Layout(replaced(grid.unsplit, axis, to), shape, strides)
    ways = lambda x: recuts.reshape(x, old, dim, shape, to, name), lambda x: x.view(shape)
    return _view(grid, tensor, replaced(grid.unsplit, axis, dim), layout, ways)


def reshape(grid: Grid, tensor: Split, planned: Layout) -> Any:
    """For a reshape whose shards would not start at the same elements."""
    lost = [x for x in grid.axes if tensor.dims[x] is not None and planned.dims[x] is None]
    if not choice.may_move(tensor, grid) or (lost[0] == 1 and tensor.dims[0] is not None):
        return NotImplemented
    dim, num_ranks = tensor.dims[lost[0]], grid.size(lost[0])
    to = _new_dim(tensor.shape, dim, planned.shape, num_ranks)
    return NotImplemented if to is None else _reshaped(grid, tensor, lost[0], to, *planned[1:])


def _new_dim(old: torch.Size, dim: int, new: torch.Size, num_ranks: int) -> int | None:
    """Of the new dims that take in the split one, the first that the ranks divide evenly enough."""
    if 0 in old or old[dim] == 1:
        return None
    before, dims = math.prod(old[:dim]), []
    for to, length in enumerate(new):
        outer = math.prod(new[:to])
        is_within = length > 1 and outer < before * old[dim] and outer * length > before
        if is_within and max(outer, before) % min(outer, before) == 0:
            dims.append(to)
    if dim == len(old) - 1 and len(dims) > 1:  # a head stays whole
        dims = [to for to in dims if to != len(new) - 1]
    balanced = [to for to in dims if choice.is_balanced(new[to], num_ranks)]
    return balanced[0] if balanced else max(dims, key=new.__getitem__, default=None)


def reshape_in_trace(grid: Grid, function: Any, tensor: Tensor, args: Any) -> Any:
    """The same for the usual reshapes, with no guard on how the ranks divide a length."""
    dim, old = shards.dims_of(tensor, grid)[0], tensor.shape
    flattens = grid.flattens_rows and (len(old), dim) in ((3, 1), (2, 0))
    cuts_heads = grid.cuts_heads and len(old) >= 3 and (len(old), dim) != (3, 1)
    if dim is None or specs.tensors_in(args) or not (flattens or cuts_heads or grid.joins_rows):
        return NotImplemented
    new = function(torch.empty(old, device="meta"), *args).shape
    if flattens and len(new) + len(old) == 5 and new[-1] == old[-1]:
        batch, size, _ = old if len(old) == 3 else new
        if batch != 1 and size != 1:
            return _reshaped(grid, tensor, 0, 1 - dim, new, None)
    if len(new) <= dim or not (cuts_heads or grid.joins_rows):
        return NotImplemented
    is_static = all([has_static_value(each[dim]) for each in (old, new)])
    if not (is_static or grid.joins_rows) or new[:dim] != old[:dim] or 0 in old:
        return NotImplemented
    if new[dim] == old[dim] or new[dim] == 1 or old[dim] == 1:
        return NotImplemented
    rows, own = [chunk_rows(each[dim], grid.size(0)) for each in (old, new)]
    if is_static and rows * new[dim] == own * old[dim]:
        return NotImplemented
    return _reshaped(grid, tensor, 0, dim, new, None)
