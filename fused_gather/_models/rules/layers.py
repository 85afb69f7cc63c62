"""Layers. What each sends follows from how its weight and its input are split."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_gather._collectives.all_reduce import all_reduce
from fused_gather._collectives.gather import gather_ragged, take_shard
from fused_gather._collectives.reduce_scatter import reduce_scatter_unpad
from fused_gather._models.engine import choice, columns, shards
from fused_gather._models.engine.grid import Dims, Grid, is_long, replaced
from fused_gather._models.engine.shards import SHARED
from fused_gather._torch import names


def linear(grid: Grid, _: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not fit(input, weight, bias):
        return NotImplemented
    shape, last = weight.shape, input.dim() - 1
    of_input, of_weight, of_bias, dims, gathers = plan_of(grid, input, weight)
    if gathers:
        shards.log_gather("linear")
    piece, is_by_rows = columns.piece_of(input, of_input, grid), of_weight[-1] == 1
    if bias is None or is_by_rows:
        weights = shards.take_all((weight,), (of_weight,), grid, True)
    else:
        weights = shards.take_all((weight, bias), (of_weight, of_bias), grid, True)
    result = F.linear(piece, *weights)
    if is_by_rows:
        return _sum_up(grid, grid.axes[-1], result, dims, input.shape, bias)
    lengths = [d if d is None else shape[0] if d == last else input.size(d) for d in dims]
    return shards.join(result, dims, lengths, grid)


def fit(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if weight.dim() != 2 or input.dim() == 0 or input.size(-1) != weight.size(1):
        return False
    return bias is None or bias.shape == weight.shape[:1]


def plan_of(grid: Grid, input: Tensor, weight: Tensor) -> tuple[Any, ...]:
    have, last = shards.dims_of(input, grid), input.dim() - 1
    held = shards.dims_of(weight, grid)
    for axis in grid.axes:
        # A whole input is split again, and one that is split along its width is moved.
        is_free = have[axis] is None and axis == 0 and grid.sequence is not None
        if (is_free or have[axis] == last) and held[axis] is None and choice.may_divide():
            dim = choice.of_rows(input.shape)
            have = have if dim is None else replaced(have, axis, dim)
    return (_plan if torch.compiler.is_compiling() else _known_plan)(have, held, last)


def _plan(of_input: Dims, of_weight: Dims, last: int) -> tuple[Any, ...]:
    """The dims of the input, the weight, the bias and the result, and whether it must gather."""
    plan: list[Any] = []
    gathers = False
    for axis, (dim, own) in enumerate(zip(of_input, of_weight, strict=True)):
        if own is not None and axis == len(of_input) - 1:
            plan.append((SHARED, 0, 0, last) if own == 0 else (last, 1, None, None))
        elif dim is not None and dim != last:
            plan.append((dim, SHARED, SHARED, dim))
        else:
            plan.append((None, None, None, None))
            gathers = gathers or dim is not None or own is not None
    return *zip(*plan, strict=True), gathers


_known_plan = functools.cache(_plan)


def multiply_together(grid: Grid, input: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    """The results of these column-split layers, which one collective gathers."""
    axis, have = grid.axes[-1], shards.dims_of(input, grid)
    dims = replaced(tuple([None if d == input.dim() - 1 else d for d in have]), axis, None)
    piece = columns.piece_of(input, replaced(dims, axis, SHARED), grid)
    wanted = replaced(tuple([None if d is None else SHARED for d in dims]), axis, 0)
    products = []
    for each in layers:
        weights = [each.weight] if each.bias is None else [each.weight, each.bias]
        weights = shards.take_all(weights, [wanted] * len(weights), grid, in_place=True)
        with names.DisableTorchFunction():  # in a trace the scope would split this piece again
            products.append(F.linear(piece, *weights))
    widths = [grid.lengths(axis, each.weight.size(0)) for each in layers]
    by_rank = list(zip(*widths, strict=True))
    sizes, name = [sum(each) for each in by_rank], grid.groups[axis]
    gathered = gather_ragged(torch.cat([each.detach() for each in products], -1), -1, sizes, name)
    pieces = gathered.split([width for each in by_rank for width in each], -1)
    results = [_Joined.apply(x, name, *pieces[at :: len(layers)]) for at, x in enumerate(products)]
    return [shards.join(each, dims, shards.lengths_of(input, dims), grid) for each in results]


class _Joined(torch.autograd.Function):
    """Each product has a node of its own, so one that is never used gives no gradient."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, name: str, *pieces: Tensor) -> Tensor:
        ctx.name, ctx.count = name, len(pieces)
        return torch.cat(pieces, -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return take_shard(grad, -1, ctx.name), None, *[None] * ctx.count


def scattered_dim(shape: Sequence[int]) -> int | None:
    """Of which each rank keeps a piece after a sum."""
    return choice.of_rows(shape, 2 if len(shape) == 3 else choice.FEWEST_ROWS)


def _sum_up(
    grid: Grid, axis: int, term: Tensor, dims: Dims, leading: Any, bias: Tensor | None = None
) -> Tensor:
    dim = scattered_dim([*leading[: term.dim() - 1], term.size(-1)])
    if dim is None or (term.dim() != 3 and not choice.may_divide()):
        total = all_reduce(term, grid.groups[axis], in_place=True)
    else:
        total, dims = reduce_scatter_unpad(term, dim, grid.groups[axis]), replaced(dims, axis, dim)
    if bias is not None:
        total = total + shards.take(bias, shards.shared(dims), grid).to(total.dtype)
    return shards.join(total, dims, [d if d is None else leading[d] for d in dims], grid)


def embedding(
    grid: Grid,
    _: Any,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    axis, is_cut = grid.axes[-1], is_long_sequence(grid, input)
    dim = shards.dims_of(weight, grid)[axis]
    has_options = max_norm is not None or scale_grad_by_freq or sparse
    if (dim is None and not is_cut) or weight.dim() != 2 or has_options:
        return NotImplemented
    dims = replaced(grid.unsplit, 0, 1) if is_cut else grid.unsplit
    wanted = replaced(grid.unsplit, 0, SHARED) if is_cut else grid.unsplit
    wanted = wanted if dim is None else replaced(wanted, axis, dim)
    ids, size = shards.take(input, dims, grid), weight.size(0)
    (table,) = shards.take_all([weight], [wanted], grid, in_place=True)
    if dim != 0:
        dims, shape = (
            replaced(dims, axis, ids.dim()) if dim else dims,
            [*input.shape, weight.size(1)],
        )
        lengths = [each if each is None else shape[each] for each in dims]
        return shards.join(F.embedding(ids, table, padding_idx), dims, lengths, grid)
    rows, start = grid.extent(axis, size)
    is_here = padding_idx is not None and start <= padding_idx % size < start + rows
    skipped = padding_idx % size - start if is_here else -1  # type: ignore[operator]
    term = _OwnRows.apply(ids, table, start, size, skipped)
    return _sum_up(grid, axis, term, dims, input.shape)


def is_long_sequence(grid: Grid, ids: Tensor) -> bool:
    """Of tokens, and not a table of distances between positions."""
    if grid.sequence is None or ids.dim() != 2:
        return False
    # The guard costs a graph, which is worth it only where the whole would be large.
    length = ids.size(1) // 8 if torch.compiler.is_compiling() else ids.size(1)
    return is_long(length) and bool(ids.size(0) < ids.size(1))


class _OwnRows(torch.autograd.Function):
    """Looks ids up in the part of a table from row `start` on. Those of other parts give zeros."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, part: Tensor, start: int, size: int, skipped: int) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.place = start, part.size(0), skipped
        own = (ids - start).clamp(0, part.size(0) - 1)
        # An id outside the whole table stays outside this part, and fails as it would unsharded.
        found = F.embedding(torch.where((ids >= 0) & (ids < size), own, part.size(0)), part)
        return found.masked_fill((own != ids - start).unsqueeze(-1), 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids,), (start, rows, skipped) = ctx.saved_tensors, ctx.place
        grad = grad.masked_fill(((ids < start) | (ids >= start + rows)).unsqueeze(-1), 0)
        # Spread over all rows: clamped, most tokens would add their zeros to the same two.
        own = (ids - start) % rows
        total = torch.ops.aten.embedding_dense_backward(grad, own, rows, skipped, False)
        return None, total, None, None, None
