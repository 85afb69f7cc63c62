"""Calls of torch's own kernels, for consecutive queries."""

import math

import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention, can_use_flash_attention

from fused_gather._chunk import chunk_rows
from fused_gather._collectives.attention import cudnn, masks
from fused_gather._torch import compiler, names

_LOWER_RIGHT = 2  # the efficient kernel's name for that mask
_KEY_MULTIPLE = 16


@compiler.as_one_op("_attend")
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    start: int | None,
    dropout_p: float,
    scale: float | None,
) -> Tensor:
    """With a `start` it is causal, and that is the first query's position."""
    if query.numel() == 0 or key.numel() == 0:
        return of_nothing(query, key, value, mask)
    # On a GPU, other calls with grouped heads would fall to the kernel that holds all scores.
    if query.is_cuda and (mask is not None or query.itemsize > 2):
        key, value = ungrouped(key, query), ungrouped(value, query)
    is_causal = start is not None and mask is None and names.statically_known_true(start == 0)
    if start is not None and not is_causal:
        if query.is_cuda and mask is None and start + query.size(2) == key.size(2):
            result = _lower_right(query, key, value, dropout_p, scale)
            if result is not None:
                return result
        if query.is_cpu and mask is None:  # its kernel reads a bias at any stride
            bias = masks.causal_in_reverse(start, query, key)
            return attend(query.flip(2), key, value, bias, None, dropout_p, scale).flip(2)
        mask = masks.with_causal(mask, start, query, key)
    if query.is_cuda and mask is not None:
        mask = masks.for_gpu(mask, key.size(2))
        if mask.requires_grad and names.is_symbolic(key.size(2)):
            key, value, mask = _with_aligned_keys(key, value, mask)
    is_grouped = query.size(1) != key.size(1)
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=is_grouped
    )


def of_nothing(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Kernels refuse these. Every operand stays in the graph, as the backward pass must send."""
    scores = query @ ungrouped(key, query).mT
    if mask is not None and mask.requires_grad:
        scores = scores + mask.to(scores.dtype)
    return scores @ ungrouped(value, query)


def ungrouped(key: Tensor, query: Tensor) -> Tensor:
    if key.size(1) == query.size(1):
        return key
    return key[:, :, None].expand(-1, -1, query.size(1) // key.size(1), -1, -1).flatten(1, 2)


def _with_aligned_keys(key: Tensor, value: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    """The fake of a learned mask's gradient would guard on whether the keys are aligned."""
    tail = chunk_rows(key.size(2), _KEY_MULTIPLE) * _KEY_MULTIPLE - key.size(2)
    key, value = [F.pad(each, (0, 0, 0, tail)) for each in (key, value)]
    return key, value, F.pad(mask, (0, tail), value=-math.inf)


def _lower_right(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, scale: float | None
) -> Tensor | None:
    """The last query sees the last key. Torch's own CausalBias cannot be made while compiling."""
    if not compiler.is_exporting() and cudnn.is_chosen(query, key, value, dropout_p):
        return cudnn.LowerRight.apply(query, key, value, dropout_p, scale)
    width, scale = value.size(3), 1 / math.sqrt(query.size(3)) if scale is None else scale
    query, key, value = [
        F.pad(each, (0, -each.size(3) % 8)) if each.size(3) % 8 else each
        for each in (query, key, value)
    ]
    if can_use_flash_attention(SDPAParams(query, key, value, None, dropout_p, False, True)):
        return names.flash_attention(query, key, value, dropout_p, True, scale=scale)[0][
            ..., :width
        ]
    key, value = ungrouped(key, query), ungrouped(value, query)
    if not can_use_efficient_attention(
        SDPAParams(query, key, value, None, dropout_p, False, False)
    ):
        return None
    # The fake of its backward pass takes no scale on torch 2.11, and needs dense operands on 2.16.
    query = query * (scale * math.sqrt(query.size(3)))
    operands = [each.transpose(1, 2).contiguous() for each in (query, key, value)]
    options = None, None, None, None, None, dropout_p, _LOWER_RIGHT, True
    return names.efficient_attention(*operands, *options)[0].transpose(1, 2)[..., :width]
