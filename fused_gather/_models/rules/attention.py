"""`scaled_dot_product_attention`."""

import functools
import types
from typing import Any

import torch
from torch import Tensor

from fused_gather import _groups
from fused_gather._collectives import attention
from fused_gather._collectives.all_reduce import all_reduce
from fused_gather._collectives.attention import by_heads, checks, exchange, kernels, masks
from fused_gather._collectives.attention.tiles import Limits
from fused_gather._collectives.attention.work import Work
from fused_gather._collectives.gather import gather_ragged, gather_unpad, take_shard
from fused_gather._models.engine import choice, shards, split
from fused_gather._models.engine.grid import Dims, Grid, replaced
from fused_gather._models.engine.layouts import Layout
from fused_gather._models.engine.masks import is_described
from fused_gather._models.engine.shards import SHARED
from fused_gather._torch import names

HEADS, POSITIONS = 1, 2
_KEYS_FOR_A_QUERY = 8


def attend(
    grid: Grid,
    _: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Any:
    """The last two are as in `Limits`. Torch's function has neither."""
    is_torchs = cap is None and sinks is None
    if not fit(query, key, value, enable_gqa):
        return NotImplemented
    have, options = shards.dims_of(query, grid), (dropout_p, is_causal, scale)
    is_free = grid.sequence is not None and have[0] not in (0, HEADS, POSITIONS)
    if is_free and is_long(query) and choice.may_divide():
        have = replaced(have, 0, POSITIONS)
    if 0 in have and is_torchs and dropout_p == 0 and not is_described(attn_mask):
        return _by_batch(grid, have, [query, key, value], attn_mask, is_causal, scale)
    is_whole = HEADS not in (*have, *shards.dims_of(key, grid)) and POSITIONS not in have
    if is_torchs and is_whole and query.size(POSITIONS) == 1:
        is_simple = dropout_p == 0 and not is_causal and not is_described(attn_mask)
        if is_simple and shards.dims_of(key, grid)[0] == POSITIONS:
            return _over_split_keys(grid, [query, key, value], attn_mask, scale)
        return NotImplemented  # too little work to pay for a collective
    checks.check_shapes(query, key, value)
    checks.check_options(attn_mask, *options, None)
    checks.fix_heads(query, key, value)
    limits = None if is_torchs else Limits(cap=cap, sinks=sinks)
    given: Any = attn_mask
    fits = is_described(given) and given.shape == (query.size(0), 1, query.size(2), key.size(2))
    # What torch's kernels make of a large negative number differs between them.
    if fits and (given.dtype == torch.bool or not is_torchs):
        limits = Limits(None, given.bounds, given.labels, given.dtype != torch.bool, cap, sinks)
        # A causal mask also decides how the ranks share the queries.
        attn_mask, options = None, (dropout_p, is_causal or given.is_causal, scale)
    if POSITIONS in have:
        return _by_positions(
            grid, have.index(POSITIONS), [query, key, value], attn_mask, limits, *options
        )
    return _by_heads(grid, grid.axes[-1], [query, key, value], attn_mask, limits, *options)


def fit(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    if not query.dim() == key.dim() == value.dim() == 4 or query.size(0) != key.size(0):
        return False
    return key.shape[:3] == value.shape[:3] and (enable_gqa or query.size(1) == key.size(1))


def is_long(query: Tensor) -> bool:
    return query.dim() == 4 and bool(query.size(POSITIONS) >= choice.FEWEST_ROWS)


def _by_batch(
    grid: Grid, have: Dims, operands: list[Tensor], mask: Any, is_causal: bool, scale: float | None
) -> Tensor:
    """For windows or frames, which are many. Nothing is sent."""
    checks.check_shapes(*operands)
    dims = tuple([0 if dim == 0 else None for dim in have])
    pieces = shards.take_all(operands, [dims] * 3, grid)
    if mask is not None:
        has_batch = mask.dim() == 4 and mask.size(0) == operands[0].size(0)
        mask = shards.take(mask, dims if has_batch else shards.shared(dims), grid)
        mask = mask.view([1] * (4 - mask.dim()) + list(mask.shape))
    result = kernels.attend(
        *checks.cast_operands(*pieces, mask), 0 if is_causal else None, 0.0, scale
    )
    return _join(result, dims, list(operands[0].shape), grid)


def _over_split_keys(grid: Grid, operands: list[Tensor], mask: Any, scale: float | None) -> Tensor:
    """One query of a decoder, whose encoder's keys stay where they are. Only scores travel."""
    checks.check_shapes(*operands)
    wanted = [replaced(grid.unsplit, 0, dim) for dim in (SHARED, POSITIONS, POSITIONS)]
    query, key, value, _ = checks.cast_operands(*shards.take_all(operands, wanted, grid), None)
    (batch, heads, _, width), size, name = query.shape, operands[1].size(POSITIONS), grid.groups[0]
    grouped = query.reshape(batch, key.size(1), -1, width) * (
        width**-0.5 if scale is None else scale
    )
    scores = gather_unpad(grouped @ key.mT, 3, size, name, grad="slice").view(batch, heads, 1, size)
    if mask is not None:
        mask = shards.whole(mask, grid)
        scores = (
            scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        )
    wide = torch.promote_types(scores.dtype, torch.float32)
    weights = names.safe_softmax(scores, 3, wide).to(value.dtype).view(*grouped.shape[:3], size)
    return all_reduce(take_shard(weights, 3, name) @ value, name).view(batch, heads, 1, -1)


def _by_positions(
    grid: Grid,
    axis: int,
    operands: list[Tensor],
    mask: Tensor | None,
    limits: Limits | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """Along the other axis the ranks divide the heads if they can, and else the queries."""
    (_, heads, size, _), (_, key_heads, key_size, _) = operands[0].shape, operands[1].shape
    wanted, other = replaced(grid.unsplit, axis, POSITIONS), 1 - axis
    if len(grid.axes) > 1:
        is_even = key_heads % grid.size(other) == 0
        wanted = replaced(wanted, other, HEADS if is_even else SHARED)
    query, key, value = shards.take_all(operands, [wanted] * 3, grid)
    sizes, is_square = grid.lengths(axis, size), bool(size == key_size)
    key_sizes = sizes if is_square else grid.lengths(axis, key_size)
    count, key_count = checks.fix_heads(query, key, value)
    work = Work(grid.groups[axis], count, key_count, sizes, key_sizes, is_causal, True)
    work.seed = grid.rank(grid.axes)

    def own_heads(tensor: Tensor) -> Tensor:
        dims = grid.unsplit
        if len(grid.axes) > 1:
            has_heads = HEADS in wanted and tensor.dim() >= 3 and tensor.size(-3) > 1
            dims = replaced(dims, other, tensor.dim() - 3 if has_heads else SHARED)
        return masks.own_heads(shards.take(tensor, dims, grid), query, work)

    mask = None if mask is None else own_heads(mask)
    query, key, value, mask = checks.cast_operands(query, key, value, mask)
    work.limits = _with_own_sinks(limits, own_heads)
    query, key, value = exchange.collect(query, key, value, work, is_square)
    if SHARED in wanted:
        result = _with_helpers(grid.groups[other], query, key, value, mask, work, dropout_p, scale)
    else:
        result = attention.attend_by_piece(query, key, value, mask, work, dropout_p, scale)
    dims = tuple([None if each == SHARED else each for each in wanted])
    return _join(exchange.hand_back(result, work), dims, [0, heads, size], grid)


def _with_helpers(
    name: str,
    queries: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    work: Work,
    dropout_p: float,
    scale: float | None,
) -> Tensor:
    """The ranks of that group hold the same operands. Each takes an early and a late part of each
    piece, since a causal mask makes late queries dearer."""
    rank, num_ranks = _groups.place_in(name)
    count, parts, row = 2 * num_ranks, [], 0
    for start, length in work.pieces_of(work.part):
        ends = [length * index // count for index in range(count + 1)]
        for index in range(count):
            owner, rows = min(index, count - 1 - index), ends[index + 1] - ends[index]
            parts.append((owner, row + ends[index], start + ends[index], rows))
        row = row + length
    own = [each for each in parts if each[0] == rank]
    queries = torch.cat([queries.narrow(2, row, rows) for _, row, _, rows in own], 2)
    pieces = [(start, rows) for _, _, start, rows in own]
    result = attention.attend_to(
        pieces, work.is_causal, queries, key, value, mask, work, dropout_p, scale
    )
    order = [at for each in range(num_ranks) for at, x in enumerate(parts) if x[0] == each]
    sizes = [sum([x[3] for x in parts if x[0] == each]) for each in range(num_ranks)]
    arrived = gather_ragged(result.permute(2, 0, 1, 3), 0, sizes, name, grad="slice")
    found = arrived.split([parts[at][3] for at in order])
    return torch.cat([found[order.index(at)] for at in range(len(parts))]).permute(1, 2, 0, 3)


def _by_heads(
    grid: Grid,
    axis: int,
    operands: list[Tensor],
    mask: Tensor | None,
    limits: Limits | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    (_, heads, size, _), (_, key_heads, key_size, _) = operands[0].shape, operands[1].shape
    # Only a split of the queries reads the ranks' own lengths.
    is_even = heads % grid.size(axis) == 0
    sizes = [size] + [0] * (grid.size(axis) - 1) if is_even else grid.lengths(axis, size)
    is_held = [shards.dims_of(each, grid)[axis] == HEADS for each in operands]
    stays = key_heads % grid.size(axis) != 0 and is_held[1] and _is_a_step(size, key_size)
    work = Work(grid.groups[axis], heads, key_heads, sizes, [key_size], is_causal, not stays)
    if stays:  # each rank takes the queries of the keys that it holds
        work.heads = [each * (heads // key_heads) for each in grid.lengths(axis, key_heads)]

    def own_heads(tensor: Tensor) -> Tensor:
        return masks.own_heads(shards.whole(tensor, grid), operands[0], work)

    work.limits = _with_own_sinks(limits, own_heads)
    mask = None if mask is None else own_heads(mask)
    own = _at_the_keys(operands, work, axis, grid) if stays else _own(operands, work, axis, grid)
    queries, keys, values, mask = checks.cast_operands(*own, mask)
    result = attention.attend_by_piece(queries, keys, values, mask, work, dropout_p, scale)
    if stays:
        return gather_ragged(
            result.transpose(1, 2), 2, work.heads, work.group_name, grad="slice"
        ).transpose(1, 2)
    if not (is_even or is_held[0]):
        return _gather(result, work)
    result = result if is_even else by_heads.hand_back(result, work)
    return _join(result, replaced(grid.unsplit, axis, HEADS), [0, heads, size], grid)


def _is_a_step(size: int, key_size: int) -> bool:
    """Of generation, whose few queries are cheaper to send than the cache."""
    is_plain = torch.compiler.is_compiling() or torch.is_grad_enabled()
    return bool(size == 1 or (not is_plain and size * _KEYS_FOR_A_QUERY < key_size))


def _at_the_keys(operands: list[Tensor], work: Work, axis: int, grid: Grid) -> list[Tensor]:
    wanted = [replaced(grid.unsplit, axis, dim) for dim in (SHARED, HEADS, HEADS)]
    query, key, value = shards.take_all(operands, wanted, grid)
    return [query.split(work.heads, HEADS)[work.rank], key, value]


def _with_own_sinks(limits: Limits | None, own_heads: Any) -> Limits | None:
    if limits is None or limits.sinks is None:
        return limits
    return Limits(*limits[:-1], own_heads(limits.sinks))


def _join(result: Tensor, dims: Dims, shape: list[int], grid: Grid) -> Tensor:
    """In the memory order of torch's kernels, on which a model's next view may rely."""
    lengths = [None if dim is None else shape[dim] for dim in dims]
    if grid.uses_dtensor():
        swapped = tuple([HEADS + POSITIONS - dim if dim else dim for dim in dims])
        return shards.join(result.transpose(1, 2), swapped, lengths, grid).transpose(1, 2)
    layout = layout_of(dims, shards.whole_shape(result, dims, lengths))
    return split.wrap(by_position(result), layout, grid)


def layout_of(dims: Dims, shape: torch.Size) -> Layout:
    _, heads, size, width = shape
    return Layout(dims, shape, (size * heads * width, width, heads * width, 1))


def by_position(result: Tensor) -> Tensor:
    turned = result.transpose(1, 2)
    return result if turned.is_contiguous() else turned.contiguous().transpose(1, 2)


def _own(operands: list[Tensor], work: Work, axis: int, grid: Grid) -> list[Tensor]:
    """This rank's queries of its heads, and those heads' keys and values."""
    num_even = 0 if work.num_parts > 1 else 1 if work.copies > 1 else 3
    is_held = [shards.dims_of(each, grid)[axis] == HEADS for each in operands]
    dims = [HEADS if at < num_even or is_held[at] else SHARED for at in range(3)]
    pieces = shards.take_all(operands, [replaced(grid.unsplit, axis, x) for x in dims], grid)
    if moved := [at for at in range(num_even, 3) if is_held[at]]:
        sent = checks.cast_operands(*pieces, None)
        found = by_heads.collect([sent[at] for at in moved], [at == 0 for at in moved], work)
        for at, each in zip(moved, found, strict=True):
            pieces[at] = each
    for at in [at for at in range(3) if dims[at] == SHARED]:
        each = pieces[at]
        if at > 0 and work.copies > 1:
            each = each.repeat_interleave(work.copies, HEADS)
        each = each.chunk(work.num_columns, HEADS)[work.column]
        if at == 0:
            each = torch.cat([each.narrow(POSITIONS, *x) for x in work.pieces_of(work.part)], 2)
        pieces[at] = each
    return pieces


def _gather(result: Tensor, work: Work) -> Tensor:
    """The whole, from each rank's queries of its heads."""
    lengths = [
        [length for _, length in work.pieces_of(rank // work.num_columns)]
        for rank in range(work.num_ranks)
    ]
    sizes = [sum(each) for each in lengths]
    arrived = gather_ragged(result.permute(2, 0, 1, 3), 0, sizes, work.group_name, grad="slice")
    by_rank = [x.split(each) for x, each in zip(arrived.split(sizes), lengths, strict=True)]
    rows = []
    for piece in range(work.num_pieces):
        first = work.part_of(piece) * work.num_columns
        columns = by_rank[first : first + work.num_columns]
        rows.append(torch.cat([x[piece // work.num_parts].transpose(0, 1) for x in columns], 2))
    return torch.cat(rows, 1).transpose(1, 2)


def with_projections(grid: Grid, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`nn.MultiheadAttention`'s function, whose body calls others that have rules."""
    if torch.compiler.is_compiling() or not choice.may_divide():
        return NotImplemented
    return grid.scope.run(_without_dispatch(function), *args, **kwargs)


@functools.cache
def _without_dispatch(function: Any) -> Any:
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)
