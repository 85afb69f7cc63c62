"""Late causal queries on cuDNN's kernel, whose causal mask starts at the first key.

They see a rectangle of keys with no mask, and a causal square. Each call also returns the log of
its softmax's denominator, by which the two results merge exactly.
"""

from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend

from fused_gather._torch import names

_ANY_LENGTH = 128


def is_chosen(query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> bool:
    """Whether torch would give a causal call on the whole sequence to cuDNN."""
    is_grouped = query.size(1) != key.size(1)
    for keys, values, is_causal in _halves(query, key, value):
        params = SDPAParams(query, keys, values, None, dropout_p, is_causal, is_grouped)
        if not can_use_cudnn_attention(params):
            return False
    kinds = [(int(x.size(1)), int(x.size(3)), x.requires_grad) for x in (query, key, value)]
    with names.disable_current_modes():  # torch gives no answer for fake tensors
        like: Any = {"dtype": query.dtype, "device": query.device}
        probes = [torch.empty(1, h, _ANY_LENGTH, d, requires_grad=x, **like) for h, d, x in kinds]
        choice = names.attention_backend(*probes, None, dropout_p, True, enable_gqa=is_grouped)
    return choice == SDPBackend.CUDNN_ATTENTION.value


def _halves(query: Tensor, key: Tensor, value: Tensor) -> list[tuple[Tensor, Tensor, bool]]:
    rows, start = query.size(2), key.size(2) - query.size(2)
    places = (0, start, False), (start, rows, True)
    return [
        (key.narrow(2, at, n), value.narrow(2, at, n), is_causal) for at, n, is_causal in places
    ]


class LowerRight(torch.autograd.Function):
    """The last query sees the last key."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, dropout_p: float, scale: float | None
    ) -> Tensor:
        early, late = (
            names.cudnn_attention(query, *operands, None, True, dropout_p, is_causal, scale=scale)
            for *operands, is_causal in _halves(query, key, value)
        )
        lead = (early[1] - late[1]).reshape(*query.shape[:3], 1)
        # With the strides that the kernel's plan has for its result.
        result = torch.empty_like(late[0])
        result.copy_((early[0] * lead.sigmoid()).addcmul_(late[0], (-lead).sigmoid()))
        states = [each[at] for each in (early, late) for at in (1, 6, 7)]
        ctx.save_for_backward(query, key, value, result, lead, *states)
        ctx.dropout_p, ctx.scale = dropout_p, scale
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        query, key, value, result, lead, *states = ctx.saved_tensors
        terms = []
        for (keys, values, is_causal), share, state in zip(
            _halves(query, key, value), (lead, -lead), (states[:3], states[3:]), strict=True
        ):
            # Given the merged result, the kernel also differentiates the share itself.
            own = torch.empty_like(result).copy_(grad * share.sigmoid())
            options = None, None, None, query.size(2), keys.size(2), ctx.dropout_p, is_causal
            operands = own, query, keys, values, result, *state, *options
            terms.append(names.cudnn_attention_backward(*operands, scale=ctx.scale))
        of_query, of_key, of_value = zip(*terms, strict=True)
        return of_query[0] + of_query[1], torch.cat(of_key, 2), torch.cat(of_value, 2), None, None
