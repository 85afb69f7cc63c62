"""The two halves of a sum over ranks: one sends in the forward pass, the other in the backward."""

from typing import Any

import torch
from torch import Tensor

from fused_gather._torch import names


def all_reduce(term: Tensor, group_name: str) -> Tensor:
    """For a sum whose gradient is the same on all ranks."""
    return _Sum.apply(term, group_name)


def sum_gradients(tensors: list[Tensor], group_name: str, in_place: bool = False) -> list[Tensor]:
    """For tensors that are the same on all ranks, and of which each rank uses another part. One
    collective serves them all. `in_place` is for a gradient that nothing else holds."""
    learned = [each for each in tensors if each.requires_grad and torch.is_grad_enabled()]
    if not learned:
        return tensors
    aliases = list(_SumGradients.apply(group_name, in_place, *learned))
    return [aliases.pop(0) if each.requires_grad else each for each in tensors]


def _sum(term: Tensor, group_name: str, in_place: bool = False) -> Tensor:
    # A compiler finds out for itself.
    in_place = in_place and not torch.compiler.is_compiling() and not torch.is_grad_enabled()
    op = names.c10d.all_reduce_ if in_place else names.c10d.all_reduce
    return names.c10d.wait_tensor.default(op.default(term.contiguous(), "sum", group_name))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group_name: str) -> Tensor:
        return _sum(term, group_name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group_name: str, in_place: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group_name, ctx.in_place = group_name, in_place
        return tuple([each.view_as(each) for each in tensors])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        if len(grads) == 1:
            return None, None, _sum(grads[0], ctx.group_name, ctx.in_place)
        total = _sum(torch.cat([each.flatten() for each in grads]), ctx.group_name, True)
        pairs = zip(total.split([each.numel() for each in grads]), grads, strict=True)
        return None, None, *[piece.view(grad.shape).to(grad.dtype) for piece, grad in pairs]
