"""Sinks and soft caps, which torch's kernels do not take."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_gather._collectives.attention import kernels


def with_sinks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor,
    start: int | None,
    dropout_p: float,
    scale: float,
) -> Tensor:
    """The sink is a key before the first, which alone reads one more column of the queries."""
    (batch, heads, rows, width), extra = query.shape, 8 - query.size(3) % 8
    column = (sinks / scale).to(query.dtype).expand(batch, heads, rows, 1)
    # With a query before the first as well, a causal square stays one.
    added = int(start == 0)
    query = F.pad(torch.cat([query, column], 3), (0, extra - 1, added, 0))
    key, value = (F.pad(each, (0, extra, 1, 0)) for each in (key, value))
    key[:, :, 0, width] = 1
    if mask is not None:
        mask = F.pad(mask, (1, 0), value=mask.dtype == torch.bool)
    start = None if start is None else start + 1 - added
    return kernels.attend(query, key, value, mask, start, dropout_p, scale)[:, :, added:, :-extra]


def capped(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    sinks: Tensor | None,
    cap: float,
    dropout_p: float,
    scale: float,
) -> Tensor:
    """It holds all scores of these queries."""
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = ((query @ kernels.ungrouped(key, query).mT).to(wide) * (scale / cap)).tanh() * cap
    is_hidden = ~mask if mask.dtype == torch.bool else mask.isneginf()
    scores = scores if mask.dtype == torch.bool else scores + mask
    # Not by infinities, with which a query that sees no key would get NaN.
    scores = scores.masked_fill(is_hidden, torch.finfo(wide).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(wide).expand(*scores.shape[:3], 1)], 3)
    weights = scores.softmax(3)[..., : key.size(2)].masked_fill(is_hidden, 0)
    return F.dropout(weights, dropout_p).to(value.dtype) @ kernels.ungrouped(value, query)
