"""The two halves of a sum over ranks: one sends in the forward pass, the other in the backward."""

from typing import Any

import torch
from torch import Tensor

from fused_gather._torch import names


def all_reduce(term: Tensor, group_name: str) -> Tensor:
    """For a sum whose gradient is the same on all ranks."""
    return _Sum.apply(term, group_name)


def sum_gradients(tensors: list[Tensor], group_name: str) -> list[Tensor]:
    """For tensors that are the same on all ranks, and of which each rank uses another part. One
    collective serves them all."""
    learned = [each for each in tensors if each.requires_grad and torch.is_grad_enabled()]
    if not learned:
        return tensors
    aliases = list(_SumGradients.apply(group_name, *learned))
    return [aliases.pop(0) if each.requires_grad else each for each in tensors]


def _sum(term: Tensor, group_name: str) -> Tensor:
    pending = names.c10d.all_reduce.default(term.contiguous(), "sum", group_name)
    return names.c10d.wait_tensor.default(pending)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group_name: str) -> Tensor:
        return _sum(term, group_name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group_name: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group_name = group_name
        return tuple([each.view_as(each) for each in tensors])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        if len(grads) == 1:
            return None, _sum(grads[0], ctx.group_name)
        total = _sum(torch.cat([each.flatten() for each in grads]), ctx.group_name)
        pairs = zip(total.split([each.numel() for each in grads]), grads, strict=True)
        return None, *[piece.view(grad.shape).to(grad.dtype) for piece, grad in pairs]
