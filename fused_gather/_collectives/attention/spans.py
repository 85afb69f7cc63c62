"""Attention within `Limits`, with no tensor of length by length.

Torch's kernel runs on each tile of the queries and the keys that it sees. The tiles depend on data,
so a graph holds them as one op. The backward pass runs each tile again, since their masks together
would be of length by length.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fused_gather._collectives.attention import dropout, kernels, masks, scores, tiles
from fused_gather._collectives.attention.tiles import Limits, Tile
from fused_gather._collectives.own_draws import TAGS, next_seed, seeded

_ROWS_FOR_A_PLAN = 2**15
_NOTHING = contextlib.nullcontext()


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
    tensors = query, key, value, mask, limits.sinks
    learned = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in tensors]
    options = start, is_causal, limits.window, limits.is_additive, limits.cap, dropout_p, scale
    return _forward(*tensors, limits.bounds, limits.labels, *options, learned, rank)[0]


def _parts(tile: Tile, tensors: list[Any]) -> list[Any]:
    """Views of the query, the key, the value, the mask and the sinks, or of their gradients."""
    rows = tile.queries, tile.keys, tile.keys
    parts = [x if x is None else x[tile.batch, :, y] for x, y in zip(tensors, rows, strict=False)]
    if (mask := tensors[3]) is not None:
        mask = mask if mask.size(0) == 1 else mask[tile.batch]
        for dim, each in [(2, tile.queries), (3, tile.keys)]:
            mask = masks.cut(mask, dim, each.start, each.stop - each.start)
    return [*parts, mask, tensors[4]]


def _run(
    tile: Tile, parts: list[Any], cap: float | None, dropout_p: float, scale: float | None
) -> Tensor:
    query, key, value, mask, sinks = parts
    if tile.is_uniform:
        mask = query.new_full([1, 1, 1, 1], torch.finfo(query.dtype).min)
    if tile.bounds is not None:
        keys = torch.arange(tile.keys.start, tile.keys.stop, device=query.device)
        mask = masks.within(mask, tiles.mask_of(tile.bounds, tile.labels, keys))
    scale = query.size(3) ** -0.5 if scale is None else scale
    if cap is not None:
        return scores.capped(query, key, value, mask, sinks, cap, dropout_p, scale)
    with _without_cudnn() if query.is_cuda and query.size(2) < _ROWS_FOR_A_PLAN else _NOTHING:
        if sinks is not None:
            return scores.with_sinks(query, key, value, mask, sinks, tile.start, dropout_p, scale)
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
    sinks: Tensor | None,
    bounds: Tensor | None,
    labels: Tensor | None,
    start: int,
    is_causal: bool,
    window: int | None,
    is_additive: bool,
    cap: float | None,
    dropout_p: float,
    scale: float | None,
    learned: list[bool],
    rank: int,
) -> tuple[Tensor, Tensor]:
    seed = next_seed(query.device, rank) if dropout_p > 0 else 0
    result = query.new_zeros(*query.shape[:3], value.size(3))
    limits = Limits(window, bounds, labels, is_additive, cap, sinks)
    # As in the backward pass, since torch picks its kernel by what needs a gradient.
    recording = dropout.recording() if any(learned) else _NOTHING
    with _drawing(query.device, seed, dropout_p), recording:
        for tile in tiles.plan(query, key, mask is not None, start, is_causal, limits):
            leaves = dropout.leaves_of(_parts(tile, [query, key, value, mask, sinks]), learned)
            result[tile.batch, :, tile.queries] = _run(tile, leaves, cap, dropout_p, scale).detach()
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
    labels: Tensor | None,
    start: int,
    is_causal: bool,
    window: int | None,
    is_additive: bool,
    cap: float | None,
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
    limits = Limits(window, bounds, labels, is_additive, cap, given[4])
    with _drawing(grad.device, int(seed), dropout_p), dropout.recording():
        for tile in tiles.plan(given[0], given[1], given[3] is not None, start, is_causal, limits):
            leaves = dropout.leaves_of(_parts(tile, given), learned)
            result = _run(tile, leaves, cap, dropout_p, scale)
            own = grad[tile.batch, :, tile.queries]
            terms = torch.autograd.grad(result, list(itertools.compress(leaves, learned)), own)
            for total, term in zip(
                itertools.compress(_parts(tile, totals), learned), terms, strict=True
            ):
                total.add_(term)
    return [x.to(y.dtype) for x, y in zip(totals, given, strict=True) if x is not None]


_backward.register_fake(dropout.fake_gradients)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.options = inputs[7:-1]
    ctx.save_for_backward(output[1], *inputs[:7])


def _differentiate(ctx: Any, grad: Tensor, _: Any) -> tuple[Any, ...]:
    seed, *tensors, bounds, labels = ctx.saved_tensors
    grads = iter(_backward(grad, seed, tensors, bounds, labels, *ctx.options))
    return *(next(grads) if is_learned else None for is_learned in ctx.options[-1]), *[None] * 11


_forward.register_autograd(_differentiate, setup_context=_save)
