"""Attention on shards of the sequence: one exchange in, torch's own kernel, one exchange out."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fused_gather import _groups
from fused_gather._collectives.attention import checks, dropout, exchange, kernels, masks, spans
from fused_gather._collectives.attention.work import Work
from fused_gather._groups import Group

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    size: int | Sequence[int],
    group: Group = None,
    *,
    key_size: int | Sequence[int] | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    attend: Attend | None = None,
    window: int | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    """This rank's rows of `scaled_dot_product_attention` on the whole tensors.

    Args:
        query: This rank's positions, as [batch, heads, positions, d].
        key: The same. It may have fewer heads, by any whole factor.
        value: As `key`, but its d may differ.
        size: The whole length, split as `torch.chunk` splits it, or a list with each rank's length.
        group: As for `gather_unpad`.
        key_size: The same for keys and values, where it differs from `size`.
        attn_mask: For the whole sequence, and the same on all ranks. It broadcasts as in torch. Its
            gradient is whole, which takes one more collective.
        dropout_p: As in torch. Each rank drops its own, and the ranks' generators stay in step.
        is_causal: As in torch.
        scale: As in torch.
        attend: Called as `attend(query, key, value)` in place of torch's kernel, on the whole
            sequence of some heads. It excludes the four options above and the two below. A rank
            with no head does not call it.
        window: A query sees only keys that are less than this many positions away.
        documents: Integers as [batch, size], the same on all ranks, which never fall along a row.
            A query sees only keys with its own number.

    Returns:
        `query`'s shape, with `value`'s d.

    Example:
        On 2 ranks whose queries are [1, 9, 4, 64] and [1, 9, 3, 64], and whose keys and values have
        3 heads, `attention(query, key, value, 7, is_causal=True)` has each query's shape.
    """
    name = _groups.name_of(group)
    query, key, value, attn_mask = checks.cast_operands(query, key, value, attn_mask)
    checks.check_shapes(query, key, value)
    checks.check_options(attn_mask, dropout_p, is_causal, scale, attend)
    sizes = checks.lengths("size", size, "query", query, name)
    key_sizes = checks.lengths("key_size", size if key_size is None else key_size, "key", key, name)
    limits = checks.limits(window, documents, query, sizes, key_sizes, attend)
    heads, key_heads = checks.fix_heads(query, key, value)
    work = Work(name, heads, key_heads, sizes, key_sizes, is_causal, attend is None)
    work.limits = limits
    mask = None if attn_mask is None else masks.own_heads(attn_mask, query, work)

    queries, keys, values = exchange.collect(query, key, value, work, key_size is None)
    if attend is None:
        result = attend_by_piece(queries, keys, values, mask, work, dropout_p, scale)
    elif queries.size(1) == 0:
        result = kernels.of_nothing(queries, keys, values, None)
    else:
        result = attend(queries, keys, values)
        checks.check_result(result, queries, values)
    return exchange.hand_back(result, work)


def attend_by_piece(
    queries: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    work: Work,
    dropout_p: float,
    scale: float | None,
) -> Tensor:
    pieces, is_zigzag = work.pieces_of(work.part), work.num_pieces > work.num_parts
    if is_zigzag and work.limits is None and (queries.is_cpu or mask is not None):
        # Under a mask a kernel computes the hidden scores too, and shorter pieces have fewer.
        pieces = [half for piece in pieces for half in _halves(*piece)]
    return attend_to(pieces, is_zigzag, queries, key, value, mask, work, dropout_p, scale)


def attend_to(
    pieces: list[tuple[int, int]],
    skips_later_keys: bool,
    queries: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    work: Work,
    dropout_p: float,
    scale: float | None,
) -> Tensor:
    """`pieces` has the first position and the length of each run of the queries."""
    results, lengths = [], [length for _, length in pieces]
    runs = queries.split(lengths, 2) if len(pieces) > 1 else [queries]  # its derivative copies
    for (start, length), query in zip(pieces, runs, strict=True):
        own, seen = None if mask is None else masks.cut(mask, 2, start, length), [key, value]
        if work.limits is not None:
            options = start, work.is_causal, work.limits, dropout_p, scale, work.seed
            results.append(spans.attend(query, key, value, own, *options))
            continue
        if skips_later_keys and sum(work.sizes) <= key.size(2):
            seen = [each.narrow(2, 0, start + length) for each in seen]
            own = None if own is None else masks.cut(own, 3, 0, start + length)
        operands = query, seen[0], seen[1], own, start if work.is_causal else None
        if dropout_p > 0:
            results.append(dropout.attend(*operands, dropout_p, scale, work.seed))
        else:
            results.append(kernels.attend(*operands, 0.0, scale))
    if len(results) == 1:
        return results[0]
    return torch.cat([each.permute(2, 0, 1, 3) for each in results]).permute(1, 2, 0, 3)


def _halves(start: int, length: int) -> list[tuple[int, int]]:
    return [(start, length // 2), (start + length // 2, length - length // 2)]
