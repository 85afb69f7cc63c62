"""What transformers asks of flash attention, as spans of keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_gather._collectives.attention import tiles
from fused_gather._models import scope
from fused_gather._models.adapters.transformers import attention
from fused_gather._models.engine import inputs, masks, shards
from fused_gather._models.engine.grid import Grid, is_long
from fused_gather._torch import compiler


def attend(original: Callable[..., Any], *args: Any, **given: Any) -> Any:
    """In place of `_flash_attention_forward`, whose tensors are [batch, positions, heads, d]."""
    if scope.active_grid() is None:
        return original(*args, **given)
    return _attend(*args, **given)


def _attend(
    query_states: Tensor,
    key_states: Tensor,
    value_states: Tensor,
    attention_mask: Tensor | None,
    query_length: int,
    is_causal: bool,
    dropout: float = 0.0,
    position_ids: Tensor | None = None,
    **given: Any,
) -> Tensor:
    if given.get("block_table") is not None:
        raise NotImplementedError("a split model takes no paged cache; call generate() instead")
    operands = [each.transpose(1, 2) for each in (query_states, key_states, value_states)]
    if given.get("target_dtype") is not None and query_states.dtype == torch.float32:
        operands = [each.to(given["target_dtype"]) for each in operands]
    batch, size, key_size = query_states.size(0), query_states.size(1), key_states.size(1)
    window, reach = given.get("sliding_window"), [-1, -1]
    if isinstance(window, tuple):
        reach = list(window)
    elif window is not None and key_size > window:
        reach = [window - 1, window - 1]
    reach = [reach[0], 0] if is_causal else reach
    ends = [
        given.get(x) for x in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    ]
    sources = [attention_mask, None, None, None]
    if attention_mask is None and all([each is not None for each in ends]):
        sources = [None, *ends[:2], None]
    elif attention_mask is None and position_ids is not None and batch == 1 and size > 1:
        sources = [None, None, None, position_ids]
    cap, sinks, mask = given.get("softcap") or None, given.get("s_aux"), None
    is_plain = reach[0] < 0 and (reach[1] < 0 or (reach[1] == 0 and size in (1, key_size)))
    if not is_plain or any([each is not None for each in sources]):
        shape, is_spared = (batch, size, key_size), cap is not None or sinks is not None
        options = shape, tuple(reach), is_causal, is_spared, query_states.device
        mask = inputs.unseen(_mask, scope.active_grid(), sources, options)
    is_causal = mask is None and reach[1] == 0 and size > 1
    scale = given.get("softmax_scale")
    query, key, value = operands
    return attention.run(query, key, value, mask, dropout, is_causal, scale, cap, sinks)


def _mask(grid: Grid, sources: list[Any], options: tuple[Any, ...]) -> Tensor | None:
    plain = [each if each is None else shards.whole(each, grid) for each in sources]
    if torch.compiler.is_compiling():
        return _make(plain, *options)
    # Each layer passes the same tensors, and each copy from a GPU would wait for it.
    key, known = (options, *map(id, sources)), grid.scope.of_this_call
    versions = [0 if x is None or x.is_inference() else x._version for x in plain]
    if key not in known or known[key][1] != versions:
        known[key] = sources, versions, _make(plain, *options)
    return known[key][2]


def _make(
    sources: list[Any],
    shape: tuple[int, int, int],
    reach: tuple[int, int],
    is_causal: bool,
    is_spared: bool,
    device: torch.device,
) -> Tensor | None:
    bounds, labels = _spans(*sources, list(shape), list(reach), is_causal)
    _, size, key_size = shape
    is_square = bool(size == key_size)
    if (
        not torch.compiler.is_compiling()
        and not bounds[:, 0].any()
        and labels.min() != tiles.HIDDEN
    ):
        ends = torch.arange(size, device="cpu") + 1 if is_square and reach[1] == 0 else key_size
        if (bounds[:, 1] == ends).all() and (is_square or size == 1 or reach[1] != 0):
            return None
    if not compiler.is_exporting() and (is_spared or is_long(size)):
        is_causal = is_causal and is_square and sources[1] is None
        return masks.described(bounds, labels, is_causal, torch.bool, device)
    return masks.build(bounds, labels, torch.bool, device)


@torch.library.custom_op(
    "fused_gather::_flash_spans", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _spans(
    padding: Tensor | None,
    query_ends: Tensor | None,
    key_ends: Tensor | None,
    positions: Tensor | None,
    shape: list[int],
    reach: list[int],
    is_causal: bool,
) -> tuple[Tensor, Tensor]:
    """Flash attention drops the padding, joins the rows, and cuts them into sequences whose last
    query stands at their last key. `reach` is how far a query sees each way, or -1 for no limit."""
    batch, size, key_size = shape
    has_query, has_key = (torch.ones(batch, x, dtype=torch.bool, device="cpu") for x in shape[1:])
    if padding is not None:
        kept = padding.cpu() != 0
        has_key = torch.nn.functional.pad(kept, (0, key_size - kept.size(1)))
        if size == kept.size(1) or (size > 1 and is_causal):
            has_query = kept[:, -size:]
    ends = [torch.nn.functional.pad(x.sum(1).cumsum(0), (1, 0)) for x in (has_query, has_key)]
    if query_ends is not None and key_ends is not None:
        ends = list(torch.stack([query_ends, key_ends]).cpu().long())
    elif positions is not None and not ((flat := positions.cpu().flatten()).diff() == 1).all():
        starts = (flat == flat.min()).nonzero()[:, 0]
        ends = [torch.cat([starts, starts.new_full([1], len(flat))])] * 2
    queries, keys = has_query.flatten().nonzero()[:, 0], has_key.flatten().nonzero()[:, 0]
    number = torch.arange(len(queries), device="cpu")
    own = torch.searchsorted(ends[0], number, right=True).clamp(1, len(ends[0]) - 1)
    first, last = ends[1][own - 1], ends[1][own].clamp_max(len(keys))
    place = ends[1][own] - ends[0][own] + number
    first = first if reach[0] < 0 else first.maximum(place - reach[0])
    last = last if reach[1] < 0 else last.minimum(place + reach[1] + 1)
    sees = (last > first) & (number >= ends[0][0]) & (number < ends[0][-1])
    queries = queries[sees]
    found = torch.stack([keys[first[sees]], keys[last[sees] - 1] + 1]) - queries // size * key_size
    if ((found < 0) | (found > key_size)).any():
        raise ValueError(
            f"cu_seq_lens_k has {ends[1].tolist()}, and so joins rows of {key_size} keys; end a "
            "sequence with each row, or pass them as one row"
        )
    bounds = found.new_zeros(batch, 2, size)
    bounds[queries // size, :, queries % size] = found.T
    return bounds, torch.where(has_key, -1, tiles.HIDDEN)


@_spans.register_fake
def _empty(*given: Any) -> tuple[Tensor, Tensor]:
    (batch, size, key_size), options = given[4], {"dtype": torch.int64, "device": "cpu"}
    return torch.empty(batch, 2, size, **options), torch.empty(batch, key_size, **options)  # type: ignore[call-overload]
