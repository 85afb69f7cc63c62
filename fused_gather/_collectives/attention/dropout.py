"""Attention with dropout, from the rank's own seed. The backward pass runs the kernel again."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fused_gather._collectives.attention import kernels
from fused_gather._collectives.own_draws import TAGS, next_seed, seeded


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Autograd within an op, which no checkpoint around it sees."""
    with torch.inference_mode(False), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        yield


def leaves_of(tensors: Sequence[Any], learned: list[bool]) -> list[Any]:
    pairs = zip(tensors, learned, strict=True)
    return [each.detach().requires_grad_() if is_learned else each for each, is_learned in pairs]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    start: int | None,
    dropout_p: float,
    scale: float | None,
    rank: int,
) -> Tensor:
    tensors = query, key, value, mask
    learned = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in tensors]
    return _forward(*tensors, start, dropout_p, scale, learned, rank)[0]


@torch.library.custom_op("fused_gather::_attention_dropout", mutates_args=(), tags=TAGS)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    start: int | None,
    dropout_p: float,
    scale: float | None,
    learned: list[bool],
    rank: int,
) -> tuple[Tensor, Tensor]:
    seed = next_seed(query.device, rank)
    # As in the backward pass, since torch picks its kernel by what needs a gradient.
    with seeded(query.device, seed), recording() if any(learned) else contextlib.nullcontext():
        leaves = leaves_of([query, key, value, mask], learned)
        result = kernels.attend(*leaves, start, dropout_p, scale)
    return result.detach().contiguous(), torch.tensor(seed, device="cpu")


@_forward.register_fake
def fake_result(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    seed = torch.empty((), dtype=torch.int64, device="cpu")
    return query.new_empty(*query.shape[:3], value.size(3)), seed


@torch.library.custom_op(
    "fused_gather::_attention_dropout_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _backward(
    grad: Tensor,
    seed: Tensor,
    tensors: list[Tensor | None],
    start: int | None,
    dropout_p: float,
    scale: float | None,
    learned: list[bool],
) -> list[Tensor]:
    with seeded(grad.device, int(seed)), recording():
        leaves = leaves_of(tensors, learned)
        result = kernels.attend(*leaves, start, dropout_p, scale)
        grads = torch.autograd.grad(result, list(itertools.compress(leaves, learned)), grad)
    return [each.clone(memory_format=torch.contiguous_format) for each in grads]


@_backward.register_fake
def fake_gradients(grad: Tensor, seed: Tensor, tensors: list[Any], *options: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in itertools.compress(tensors, options[-1])]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.options = inputs[4:-1]
    ctx.save_for_backward(output[1], *inputs[:4])


def _differentiate(ctx: Any, grad: Tensor, _: Any) -> tuple[Any, ...]:
    seed, *tensors = ctx.saved_tensors
    grads = iter(_backward(grad, seed, tensors, *ctx.options))
    return *(next(grads) if is_learned else None for is_learned in ctx.options[-1]), *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)
