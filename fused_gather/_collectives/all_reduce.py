"""The two halves of a sum over ranks: one sends in the forward pass, the other in the backward.

Each is the other's derivative. With `is_sum` off, the first rank's term stands for the result.
"""

from typing import Any

import torch
from torch import Tensor

from fused_gather._torch import names


def all_reduce(term: Tensor, group_name: str, in_place: bool = False) -> Tensor:
    """For a sum whose gradient is the same on all ranks. `in_place` is for a term that nothing
    else holds."""
    return _combine(term, group_name, True, in_place)


def broadcast(tensor: Tensor, group_name: str) -> Tensor:
    """The first rank's, of tensors that differ only in their rounding."""
    return _Combine.apply(tensor, group_name, False)


def sum_gradients(tensors: list[Tensor], group_name: str, in_place: bool = False) -> list[Tensor]:
    """For tensors that are the same on all ranks, and of which each rank uses another part. One
    collective serves them all. `in_place` is for a gradient that nothing else holds."""
    return _combine_gradients(tensors, group_name, True, in_place)


def broadcast_gradients(tensors: list[Tensor], group_name: str, in_place: bool) -> list[Tensor]:
    """The same for tensors that all ranks use alike, so that even their roundings agree."""
    return _combine_gradients(tensors, group_name, False, in_place)


def whole_of_terms(shared: Tensor, is_first: bool) -> Tensor:
    """For a use that all ranks make alike, of a tensor whose gradients they add up. The first
    rank's gradient counts as its term."""
    return _Whole.apply(shared, is_first)


def _combine_gradients(tensors: list[Tensor], *options: Any) -> list[Tensor]:
    learned = [each for each in tensors if each.requires_grad and torch.is_grad_enabled()]
    if not learned:
        return tensors
    aliases = list(_CombineGradients.apply(*options, *learned))
    return [aliases.pop(0) if each.requires_grad else each for each in tensors]


def _combine(term: Tensor, group_name: str, is_sum: bool, in_place: bool = False) -> Tensor:
    if torch.is_grad_enabled() and term.requires_grad:
        return _Combine.apply(term, group_name, is_sum)
    if torch.compiler.is_compiling():  # which finds out for itself what may be overwritten
        return _send(term, group_name, is_sum, False)
    with names.BelowAutograd():  # the ops' derivatives are written in Python
        return _send(term, group_name, is_sum, in_place)


def _send(term: Tensor, group_name: str, is_sum: bool, in_place: bool) -> Tensor:
    if is_sum:
        op = names.c10d.all_reduce_ if in_place else names.c10d.all_reduce
    else:
        op = names.c10d.broadcast_ if in_place else names.c10d.broadcast
    pending = op.default(term.contiguous(), "sum" if is_sum else 0, group_name)
    return names.c10d.wait_tensor.default(pending)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group_name: str, is_sum: bool) -> Tensor:
        ctx.options = group_name, is_sum, False
        return _combine(term, group_name, is_sum)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _combine_gradients([grad], *ctx.options)[0], None, None


class _CombineGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, group_name: str, is_sum: bool, in_place: bool, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.options, ctx.in_place = (group_name, is_sum), in_place
        # Autograd refuses a view once its base is written, as by an embedding's `max_norm`.
        return tuple([each.detach() for each in tensors])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        if grads[0].is_sparse:  # an embedding's, which adds nothing up
            return None, None, None, *grads
        group_name, is_sum = ctx.options
        if len(grads) == 1:
            return None, None, None, _combine(grads[0], group_name, is_sum, ctx.in_place)
        total = _combine(torch.cat([each.flatten() for each in grads]), group_name, is_sum, True)
        pairs = zip(total.split([each.numel() for each in grads]), grads, strict=True)
        return None, None, None, *[piece.view(x.shape).to(x.dtype) for piece, x in pairs]


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: Tensor, is_first: bool) -> Tensor:
        ctx.is_first = is_first
        return shared.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Term.apply(grad, ctx.is_first), None


class _Term(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, is_first: bool) -> Tensor:
        ctx.is_first = is_first
        return whole.detach() if is_first else torch.zeros_like(whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Whole.apply(grad, ctx.is_first), None
