"""The part of a mask that a rank needs. A dim of length 1 broadcasts, and so stays."""

import torch
from torch import Tensor

from fused_gather._collectives.all_reduce import sum_gradients
from fused_gather._collectives.attention.work import Work
from fused_gather._torch import names


def own_heads(mask: Tensor, query: Tensor, work: Work) -> Tensor:
    """As a tensor of four dims."""
    whole = [query.size(0), query.size(1), sum(work.sizes), sum(work.key_sizes)]
    shape = [1] * (4 - mask.dim()) + list(mask.shape)
    if len(shape) > 4 or any([shape[d] != whole[d] and shape[d] != 1 for d in range(4)]):
        raise ValueError(
            f"attn_mask is {list(mask.shape)}, which does not broadcast to {whole}; pass the mask "
            "of the whole sequence on every rank"
        )
    (mask,) = sum_gradients([mask], work.group_name)
    return cut(mask.view(shape), 1, sum(work.heads[: work.column]), work.heads[work.column])


def cut(mask: Tensor, dim: int, start: int, length: int) -> Tensor:
    return mask if mask.size(dim) == 1 else mask.narrow(dim, start, length)


def for_gpu(mask: Tensor, num_keys: int) -> Tensor:
    """Its kernels read dense rows, from an aligned address. A cut may start at any."""
    mask, is_known = mask.expand(*mask.shape[:-1], num_keys), names.statically_known_true
    is_aligned = mask.dtype == torch.bool or is_known(
        mask.storage_offset() * mask.itemsize % 16 == 0
    )
    if is_aligned and is_known(mask.stride(-1) == 1):
        return mask
    for dim in range(mask.dim() - 1):
        if not mask.requires_grad and is_known(mask.stride(dim) == 0):
            mask = mask.narrow(dim, 0, 1)
    return mask.clone(memory_format=torch.contiguous_format)


def with_causal(mask: Tensor | None, start: int, query: Tensor, key: Tensor) -> Tensor:
    """For queries from that position on."""
    rows, columns = [torch.arange(each.size(2), device=query.device) for each in (query, key)]
    return within(mask, rows[:, None] + start >= columns)


def causal_in_reverse(start: int, query: Tensor, key: Tensor) -> Tensor:
    """A bias for those queries from the last to the first, whose rows overlap in memory."""
    num_rows, num_keys = query.size(2), key.size(2)
    is_hidden = torch.arange(num_rows + num_keys, device=query.device) >= start + num_rows
    line = query.new_zeros(num_rows + num_keys).masked_fill(is_hidden, -torch.inf)
    return line.as_strided((num_rows, num_keys), (1, 1))


def within(mask: Tensor | None, is_seen: Tensor) -> Tensor:
    if mask is None:
        return is_seen
    return mask & is_seen if mask.dtype == torch.bool else torch.where(is_seen, mask, -torch.inf)
