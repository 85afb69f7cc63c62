"""The ops' fakes and gradients. csrc/ops.cpp has their schemas.

Nothing here asks for the rank: ranks share an on-disk compile cache, whose key holds only the
graph. What depends on the rank comes in as an argument.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import register_autograd, register_fake

import fused_gather._library  # noqa: F401  (defines the ops)
from fused_gather._checks import check_dim
from fused_gather._chunk import shape_with
from fused_gather._compile import prepare_to_compile
from fused_gather._groups import size_of

ops = torch.ops.fused_gather
Gradients = tuple[Tensor | None, ...]


@register_fake("fused_gather::gather_unpad")
@register_fake("fused_gather::_all_gather")
@register_fake("fused_gather::_reduce_scatter")
@register_fake("fused_gather::_take_shard")
def _collective_fake(tensor: Tensor, dim: int, rows: int, *rest: Any) -> Tensor:
    prepare_to_compile(group_name=rest[-1])
    check_dim(tensor, dim)
    torch._check_value(rows >= 0, lambda: f"size is {rows}; pass the full length along dim {dim}")
    return tensor.new_empty(shape_with(tensor.shape, dim, rows))


@register_fake("fused_gather::_all_gather_flat")
@register_fake("fused_gather::_reduce_scatter_flat")
def _flat_fake(tensor: Tensor, dim: int, rows: int, *rest: Any) -> Tensor:
    return tensor.new_empty(_collective_fake(tensor, dim, rows, *rest).numel())


@register_fake("fused_gather::_pad_shard")
def _pad_shard_fake(shard: Tensor, dim: int, size: int, slot_numel: int, group_name: str) -> Tensor:
    return shard.new_empty(slot_numel)


@register_fake("fused_gather::_pack")
def _pack_fake(tensor: Tensor, dim: int, num_ranks: int, slot_numel: int) -> Tensor:
    return tensor.new_empty(num_ranks * slot_numel)


@register_fake("fused_gather::_unpack")
def _unpack_fake(staging: Tensor, shape: Sequence[int], dim: int, num_ranks: int) -> Tensor:
    return staging.new_empty(shape)


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensor, ctx.dim, _, *ctx.rest = inputs
    ctx.input_rows = tensor.size(ctx.dim)


def _input_gradient(ctx: Any, gradient: Tensor) -> Gradients:
    return gradient, None, None, *(None for _ in ctx.rest)


def _gather_unpad_backward(ctx: Any, grad: Tensor) -> Gradients:
    (group_name,) = ctx.rest
    return _input_gradient(
        ctx, ops._reduce_scatter(grad, ctx.dim, ctx.input_rows, [], "sum", False, group_name)
    )


def _all_gather_backward(ctx: Any, grad: Tensor) -> Gradients:
    sizes, mode, _, group_name = ctx.rest
    if mode == "slice":
        result = ops._take_shard(grad, ctx.dim, ctx.input_rows, sizes, group_name)
    else:
        result = ops._reduce_scatter(grad, ctx.dim, ctx.input_rows, sizes, "sum", False, group_name)
    return _input_gradient(ctx, result)


def _reduce_scatter_backward(ctx: Any, grad: Tensor) -> Gradients:
    sizes, op, _, group_name = ctx.rest
    if op == "avg":
        grad = grad / size_of(group_name)
    elif op != "sum":
        raise NotImplementedError(
            f"a reduce-scatter with op '{op}' has no gradient; use 'sum' or 'avg', or detach()"
        )
    return _input_gradient(
        ctx, ops._all_gather(grad, ctx.dim, ctx.input_rows, sizes, "sum", False, group_name)
    )


def _take_shard_backward(ctx: Any, grad: Tensor) -> Gradients:
    sizes, group_name = ctx.rest
    return _input_gradient(
        ctx, ops._all_gather(grad, ctx.dim, ctx.input_rows, sizes, "slice", False, group_name)
    )


for _name, _backward in {
    "gather_unpad": _gather_unpad_backward,
    "_all_gather": _all_gather_backward,
    "_reduce_scatter": _reduce_scatter_backward,
    "_take_shard": _take_shard_backward,
}.items():
    register_autograd(f"fused_gather::{_name}", _backward, setup_context=_save_arguments)
