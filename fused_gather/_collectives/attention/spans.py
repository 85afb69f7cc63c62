"""Attention within a window or within documents, with no tensor of length by length.

Each query sees one span of the keys. The host cuts the queries into tiles, and torch's kernel runs
on each tile and the keys that it sees. That depends on data, so a graph holds it as one op. The
backward pass runs each tile again, since their masks together would be of length by length.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_gather._collectives.attention import dropout, kernels, masks
from fused_gather._collectives.own_draws import TAGS, next_seed, seeded

# The queries of a tile that needs a mask. A document of an eighth of that gets a call of its own.
_ROWS_ON_CPU, _ROWS_ON_GPU = 256, 1024
_ROWS_FOR_A_PLAN = 2**15
_NOTHING = contextlib.nullcontext()


class Limits(NamedTuple):
    window: int | None
    # On the host, as [batch, 2, queries]: each query's first key, and one past its last.
    bounds: Tensor | None


class _Tile(NamedTuple):
    batch: slice
    queries: slice
    keys: slice
    # Each query's first key and one past its last, among the tile's. None if it needs no mask.
    spans: tuple[Tensor, Tensor] | None
    # Where it needs none and is causal: the first query's place among the keys.
    start: int | None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    start: int,
    is_causal: bool,
    limits: Limits,
    dropout_p: float,
    scale: float | None,
    rank: int,
) -> Tensor:
    """`start` is the first query's position."""
    tensors = query, key, value, mask
    learned = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in tensors]
    options = start, is_causal, limits.window, dropout_p, scale, learned
    return _forward(*tensors, limits.bounds, *options, rank)[0]


def _tiles(
    query: Tensor,
    key: Tensor,
    has_mask: bool,
    bounds: Tensor | None,
    start: int,
    is_causal: bool,
    window: int | None,
) -> Iterator[_Tile]:
    if query.numel() == 0 or key.numel() == 0:
        return
    most = _ROWS_ON_GPU if query.is_cuda else _ROWS_ON_CPU
    places = torch.arange(start, start + query.size(2), device="cpu")
    rows = [None] if bounds is None else list(bounds)
    for index, own in enumerate(rows):
        batch = slice(None) if len(rows) == 1 else slice(index, index + 1)
        first, last = _spans(places, key.size(2), own, is_causal, window)
        done = 0
        runs = [] if has_mask else _plain_runs(places, first, last, most // 8)
        for begin, end, is_triangle in [*runs, (len(places), len(places), False)]:
            for at in range(done, begin, most):
                queries = slice(at, min(at + most, begin))
                if keys := _keys_of(first[queries], last[queries]):
                    spans = first[queries] - keys.start, last[queries] - keys.start
                    yield _Tile(batch, queries, keys, spans, None)
            if keys := _keys_of(first[begin:end], last[begin:end]):
                offset = start + begin - keys.start if is_triangle else None
                yield _Tile(batch, slice(begin, end), keys, None, offset)
            done = end


def _spans(
    places: Tensor, num_keys: int, bounds: Tensor | None, is_causal: bool, window: int | None
) -> tuple[Tensor, Tensor]:
    first, last = torch.zeros_like(places), torch.full_like(places, num_keys)
    if bounds is not None:
        first, last = bounds[:, places]
    if window is not None:
        first, last = first.maximum(places - window + 1), last.minimum(places + window)
    return first, last.minimum(places + 1) if is_causal else last


def _keys_of(first: Tensor, last: Tensor) -> slice | None:
    sees_any = last > first
    return slice(int(first[sees_any].min()), int(last[sees_any].max())) if sees_any.any() else None


def _plain_runs(places: Tensor, first: Tensor, last: Tensor, fewest: int) -> list[Any]:
    """Long runs of queries that all start at one key, and end at one key or each at its own."""
    is_diagonal = (last == places + 1) & (last != last.roll(1)) & (last > first)
    ends = torch.where(is_diagonal, -1, last)
    is_start = (first != first.roll(1)) | (ends != ends.roll(1))
    is_start[0] = True
    begins = is_start.nonzero()[:, 0]
    stops = torch.cat([begins[1:], begins.new_full([1], len(places))])
    return torch.stack([begins, stops, is_diagonal[begins]], 1)[stops - begins >= fewest].tolist()


def _parts(tile: _Tile, tensors: list[Any]) -> list[Any]:
    """Views of the query, the key, the value and the mask, or of their gradients."""
    rows = tile.queries, tile.keys, tile.keys
    parts = [x if x is None else x[tile.batch, :, y] for x, y in zip(tensors, rows, strict=False)]
    if (mask := tensors[3]) is not None:
        mask = mask if mask.size(0) == 1 else mask[tile.batch]
        for dim, each in [(2, tile.queries), (3, tile.keys)]:
            mask = masks.cut(mask, dim, each.start, each.stop - each.start)
    return [*parts, mask]


def _run(tile: _Tile, parts: list[Any], dropout_p: float, scale: float | None) -> Tensor:
    query, key, value, mask = parts
    if tile.spans is not None:
        first, last = (each.to(query.device, non_blocking=True)[:, None] for each in tile.spans)
        columns = torch.arange(key.size(2), device=query.device)
        mask = masks.within(mask, (columns >= first) & (columns < last))
    with _without_cudnn() if query.is_cuda and query.size(2) < _ROWS_FOR_A_PLAN else _NOTHING:
        return kernels.attend(query, key, value, mask, tile.start, dropout_p, scale)


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """It would build a plan for each document's length."""
    flags = torch.backends.cuda
    was_on = flags.cudnn_sdp_enabled()
    flags.enable_cudnn_sdp(was_on and not flags.mem_efficient_sdp_enabled())
    try:
        yield
    finally:
        flags.enable_cudnn_sdp(was_on)


def _drawing(device: torch.device, seed: int, dropout_p: float) -> Any:
    return seeded(device, seed) if dropout_p > 0 else _NOTHING


@torch.library.custom_op("fused_gather::_attention_spans", mutates_args=(), tags=TAGS)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bounds: Tensor | None,
    start: int,
    is_causal: bool,
    window: int | None,
    dropout_p: float,
    scale: float | None,
    learned: list[bool],
    rank: int,
) -> tuple[Tensor, Tensor]:
    seed = next_seed(query.device, rank) if dropout_p > 0 else 0
    result = query.new_zeros(*query.shape[:3], value.size(3))
    # As in the backward pass, since torch picks its kernel by what needs a gradient.
    recording = dropout.recording() if any(learned) else _NOTHING
    with _drawing(query.device, seed, dropout_p), recording:
        for tile in _tiles(query, key, mask is not None, bounds, start, is_causal, window):
            leaves = dropout.leaves_of(_parts(tile, [query, key, value, mask]), learned)
            result[tile.batch, :, tile.queries] = _run(tile, leaves, dropout_p, scale).detach()
    return result, torch.tensor(seed, device="cpu")


_forward.register_fake(dropout.fake_result)


@torch.library.custom_op(
    "fused_gather::_attention_spans_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _backward(
    grad: Tensor,
    seed: Tensor,
    tensors: list[Tensor | None],
    bounds: Tensor | None,
    start: int,
    is_causal: bool,
    window: int | None,
    dropout_p: float,
    scale: float | None,
    learned: list[bool],
) -> list[Tensor]:
    given: list[Any] = tensors
    # Tiles share keys, and many small terms would be lost in half precision.
    wide = torch.promote_types(grad.dtype, torch.float32)
    totals = [
        x.new_zeros(x.shape, dtype=wide if at > 0 else None) if is_learned else None
        for at, (x, is_learned) in enumerate(zip(given, learned, strict=True))
    ]
    tiles = _tiles(given[0], given[1], given[3] is not None, bounds, start, is_causal, window)
    with _drawing(grad.device, int(seed), dropout_p), dropout.recording():
        for tile in tiles:
            leaves = dropout.leaves_of(_parts(tile, given), learned)
            result, own = _run(tile, leaves, dropout_p, scale), grad[tile.batch, :, tile.queries]
            terms = torch.autograd.grad(result, list(itertools.compress(leaves, learned)), own)
            for total, term in zip(
                itertools.compress(_parts(tile, totals), learned), terms, strict=True
            ):
                total.add_(term)
    return [x.to(y.dtype) for x, y in zip(totals, given, strict=True) if x is not None]


_backward.register_fake(dropout.fake_gradients)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.options = inputs[5:-1]
    ctx.save_for_backward(output[1], *inputs[:5])


def _differentiate(ctx: Any, grad: Tensor, _: Any) -> tuple[Any, ...]:
    seed, *tensors, bounds = ctx.saved_tensors
    grads = iter(_backward(grad, seed, tensors, bounds, *ctx.options))
    return *(next(grads) if is_learned else None for is_learned in ctx.options[-1]), *[None] * 8


_forward.register_autograd(_differentiate, setup_context=_save)
