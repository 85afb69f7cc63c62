"""What a cross entropy needs of a head's logits, from a few rows of them at a time.

The number of chunks grows with the length, so a graph holds them as one op.
"""

import itertools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_gather._collectives.attention import dropout
from fused_gather._models.rules import cross_entropy

# The logits of one chunk.
_MOST_LOGITS = 2**26
# What models do to their logits: the ways to call it, and how it is repeated. Two take a number.
_STEPS: list[tuple[tuple[Any, ...], Any]] = [
    ((torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__, operator.mul), torch.mul),
    ((torch.div, Tensor.div, Tensor.__truediv__, operator.truediv), torch.div),
    ((torch.tanh, Tensor.tanh, F.tanh), lambda x, _: x.tanh()),
    ((torch.sigmoid, Tensor.sigmoid, F.sigmoid), lambda x, _: x.sigmoid()),
    ((Tensor.float,), lambda x, _: x.float()),
    ((Tensor.contiguous,), lambda x, _: x),
]
Step = tuple[int, float]


def as_step(function: Any, args: Any, kwargs: Any) -> Step | None:
    index, rest = _index_of(function), args[1:]
    has_number = len(rest) == 1 and isinstance(rest[0], int | float)
    if index is None or kwargs or not (has_number if index < 2 else len(rest) == 0):
        return None
    return index, rest[0] if rest else 0.0


@torch.compiler.assume_constant_result
def _index_of(function: Any) -> int | None:
    return next((at for at, (known, _) in enumerate(_STEPS) if function in known), None)


def apply(logits: Tensor, steps: Any) -> Tensor:
    for index, number in steps:
        logits = _STEPS[index][1](logits, number)
    return logits


def sum_and_pick(
    hidden: Tensor, weight: Tensor, bias: Any, steps: tuple[Step, ...], index: Tensor
) -> tuple[Tensor, Tensor]:
    """As `losses.sum_and_pick`, for the logits of these operands."""
    return _forward(hidden, weight, bias, index, [x for x, _ in steps], [x for _, x in steps])


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    count = max(_MOST_LOGITS // weight.size(0), 1)
    return [slice(at, at + count) for at in range(0, max(len(hidden), 1), count)]


def _of_chunk(operands: list[Any], index: Tensor, steps: Any) -> tuple[Tensor, Tensor]:
    with torch.autocast(index.device.type, enabled=False):
        return cross_entropy.sum_and_pick(apply(F.linear(*operands), steps).float(), index)


@torch.library.custom_op("fused_gather::_head_in_chunks", mutates_args=())
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: Tensor,
    steps: list[int],
    numbers: list[float],
) -> tuple[Tensor, Tensor]:
    pairs = list(zip(steps, numbers, strict=True))
    found = [_of_chunk([hidden[x], weight, bias], index[x], pairs) for x in _chunks(hidden, weight)]
    return torch.cat([each[0] for each in found]), torch.cat([each[1] for each in found])


@_forward.register_fake
def _empty(hidden: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(hidden.new_empty(hidden.size(0), dtype=torch.float32) for _ in range(2))


@torch.library.custom_op("fused_gather::_head_in_chunks_backward", mutates_args=())
def _backward(
    grads: list[Tensor],
    index: Tensor,
    tensors: list[Tensor | None],
    steps: list[int],
    numbers: list[float],
    learned: list[bool],
) -> list[Tensor]:
    given: list[Any] = tensors
    pairs, chunks = list(zip(steps, numbers, strict=True)), _chunks(*given[:2])
    # Many small terms would be lost in half precision.
    wide = torch.promote_types(given[0].dtype, torch.float32) if len(chunks) > 1 else None
    totals = {
        at: given[at].new_zeros(given[at].shape, dtype=wide if at > 0 else None)
        for at in itertools.compress(range(3), learned)
    }
    with dropout.recording():
        for rows in chunks:
            leaves = dropout.leaves_of([given[0][rows], *given[1:]], learned)
            results, own = _of_chunk(leaves, index[rows], pairs), [each[rows] for each in grads]
            terms = torch.autograd.grad(results, [leaves[at] for at in totals], own)
            for (at, total), term in zip(totals.items(), terms, strict=True):
                (total[rows] if at == 0 else total).add_(term)
            del results, terms, term
    return [total.to(given[at].dtype) for at, total in totals.items()]


_backward.register_fake(dropout.fake_gradients)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.steps = inputs[4:]
    ctx.save_for_backward(*inputs[:4])


def _differentiate(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
    *tensors, index = ctx.saved_tensors
    learned = [x is not None and y for x, y in zip(tensors, ctx.needs_input_grad, strict=False)]
    found = iter(_backward(list(grads), index, tensors, *ctx.steps, learned))
    return *(next(found) if is_learned else None for is_learned in learned), None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
