"""A collective and the matmul beside it, with no copy of the whole between them.

Shards travel with their rows first, so that the whole is the shards end to end and all padding lies
at its tail. A strided matmul then reads or writes that buffer where it is.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_gather import _arguments, _groups
from fused_gather._chunk import shape_with
from fused_gather._collectives.gather import gather_unpad
from fused_gather._collectives.matmul import local, pipelined, plain
from fused_gather._collectives.reduce_scatter import reduce_scatter_unpad
from fused_gather._groups import Group
from fused_gather._ops import deferred
from fused_gather._torch import compiler, names


def gather_matmul(
    shard: Tensor,
    dim: int,
    size: int,
    weights: Sequence[Tensor],
    group: Group = None,
    *,
    overlap: bool = False,
) -> list[Tensor]:
    """`[gather_unpad(shard, dim, size) @ weight for weight in weights]`, with one gather.

    Args:
        shard: This rank's `torch.chunk` piece along `dim`, of shape [..., in].
        dim: The dim that is split.
        size: The length of the whole along `dim`.
        weights: This rank's own matrices, each of shape [in, out].
        group: As for `gather_unpad`.
        overlap: Whether to hide the communication behind the matmuls, where GPUs share NVLink and
            there are enough rows. The same on all ranks.

    Returns:
        For each weight, a contiguous tensor: `shard`'s shape with `size` along `dim` and `out`
        last.

    Example:
        On 2 ranks that hold [2, 4, 8] and [2, 3, 8], with two weights of [8, 5],
        `gate, up = gather_matmul(shard, 1, 7, [w1, w3])` are each [2, 7, 5].
    """
    if isinstance(weights, Tensor) or len(weights) == 0:
        raise TypeError("weights is not a list of one or more matrices; pass [weight]")
    size = _arguments.as_length("size", size)
    shard, *weights = _checked_operands(shard, dim, size, weights)
    name, dim = _groups.name_of(group), dim % shard.dim()
    if _has_no_rows_to_move(shard, dim, weights):
        whole = gather_unpad(shard, dim, size, name)
        return [whole @ weight for weight in weights]
    _fix_width(shard)
    results = _run_gather_matmul(_as_4d(shard, dim), size, name, overlap, weights)
    leading = shape_with(shard.shape, dim, size)[:-1]
    return [result.view(*leading, result.size(-1)) for result in results]


def matmul_reduce_scatter(
    tensor: Tensor,
    weight: Tensor,
    dim: int,
    group: Group = None,
    *,
    op: str = "sum",
    overlap: bool = False,
) -> Tensor:
    """`reduce_scatter_unpad(tensor @ weight, dim, op=op)`.

    Args:
        tensor: This rank's own, of shape [..., in]. Only `in` may differ between ranks.
        weight: This rank's own, of shape [in, out].
        dim: The dim of the product to split.
        group: As for `gather_unpad`.
        op: As for `reduce_scatter_unpad`.
        overlap: As for `gather_matmul`.

    Returns:
        A contiguous tensor: `tensor`'s shape, with this rank's rows along `dim` and `out` last.

    Example:
        On 2 ranks, with a tensor of [2, 7, 5] and a weight of [5, 8],
        `matmul_reduce_scatter(tensor, weight, 1)` is [2, 4, 8] on the first and [2, 3, 8] on the
        second.
    """
    tensor, weight = _checked_operands(tensor, dim, None, [weight])
    name, dim = _groups.name_of(group), dim % tensor.dim()
    if _has_no_rows_to_move(tensor, dim, [weight]) or op not in ("sum", "avg"):
        return reduce_scatter_unpad(tensor @ weight, dim, name, op=op)
    _fix_width(weight)
    result = _run_matmul_reduce_scatter(_as_4d(tensor, dim), weight, name, op, overlap)
    return result.view(*shape_with(tensor.shape, dim, result.size(1))[:-1], weight.size(1))


def _checked_operands(
    tensor: Tensor, dim: int, size: int | None, weights: Sequence[Tensor]
) -> list[Tensor]:
    operands = [tensor, *weights]
    for operand in operands:
        _arguments.check_tensor(operand)
    _arguments.check_dim(tensor, dim)
    operands = _arguments.autocast(operands)
    tensor = operands[0]
    shape = list(tensor.shape) if size is None else shape_with(tensor.shape, dim, size)
    for weight in operands[1:]:
        if weight.dim() != 2 or weight.size(0) != shape[-1]:
            raise ValueError(
                f"cannot multiply {shape} by a weight of {list(weight.shape)}; pass a "
                f"matrix of [{shape[-1]}, out], such as a Linear's weight.T"
            )
        if weight.dtype != tensor.dtype or weight.device != tensor.device:
            raise ValueError(
                f"a weight is {weight.dtype} on {weight.device}, but the tensor is {tensor.dtype} "
                f"on {tensor.device}; convert one to match the other"
            )
    return operands


def _has_no_rows_to_move(tensor: Tensor, dim: int, weights: Sequence[Tensor]) -> bool:
    """The matmul's own dim has no rows, and the Functions below serve plain autograd alone."""
    return dim == tensor.dim() - 1 or deferred.is_transformed(tensor, *weights)


def _fix_width(tensor: Tensor) -> None:
    """Only a constant width shows a compiler that slots are aligned, and so need no copy."""
    if torch.compiler.is_compiling():
        names.guard_scalar(tensor.size(-1))


def _as_4d(tensor: Tensor, dim: int) -> Tensor:
    outer, inner = math.prod(tensor.shape[:dim]), math.prod(tensor.shape[dim + 1 : -1])
    return tensor.reshape(outer, tensor.size(dim), inner, tensor.size(-1))


def _gather_matmul(overlap: bool, *arguments: Any) -> list[Tensor]:
    return (pipelined if overlap else plain).gather_matmul(*arguments)


def _matmul_reduce_scatter(overlap: bool, *arguments: Any) -> Tensor:
    return (pipelined if overlap else plain).matmul_reduce_scatter(*arguments)


class _GatherMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, size: int, name: str, overlap: bool, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        whole, *results = _gather_matmul(overlap, shard, size, list(weights), name)
        ctx.name, ctx.overlap, ctx.rows = name, overlap, shard.size(1)
        ctx.save_for_backward(whole if any(w.requires_grad for w in weights) else None, *weights)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        whole, *weights = ctx.saved_tensors
        shard_grad = None
        if ctx.needs_input_grad[0]:
            arguments = list(grads), [weight.mH for weight in weights], ctx.rows, "sum", ctx.name
            shard_grad = _matmul_reduce_scatter(ctx.overlap, *arguments)
        weight_grads = [None] * len(grads) if whole is None else local.contract(whole.conj(), grads)
        return shard_grad, None, None, None, *weight_grads


class _MatmulReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, weight: Tensor, name: str, op: str, overlap: bool) -> Any:
        ctx.name, ctx.op, ctx.overlap = name, op, overlap
        ctx.save_for_backward(tensor, weight)
        rows = _arguments.chunk_rows_here(tensor.size(1), name)
        # A tensor of its own: a tracer loses the gradient of one that it has met before, such as
        # the result of a contiguous() that had nothing to do.
        return _matmul_reduce_scatter(overlap, [tensor], [weight], rows, op, name).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        tensor, weight = ctx.saved_tensors
        if ctx.op == "avg":
            grad = grad / _groups.size_of(ctx.name)
        whole, tensor_grad = _gather_matmul(
            ctx.overlap, grad, tensor.size(1), [weight.mH], ctx.name
        )
        weight_grad = (
            local.contract(whole, [tensor.conj()])[0].T if ctx.needs_input_grad[1] else None
        )
        return tensor_grad, weight_grad, None, None, None


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise NotImplementedError(
            "gather_matmul and matmul_reduce_scatter have no second derivative; for "
            "create_graph=True use gather_unpad or reduce_scatter_unpad with a plain matmul"
        )


# What Dynamo traces within a Function is neither cached nor, on torch 2.11, recomputed by a
# checkpoint.
@compiler.as_one_op("_run_gather_matmul")
def _run_gather_matmul(
    shard: Tensor, size: int, name: str, overlap: bool, weights: list[Tensor]
) -> list[Tensor]:
    return list(_GatherMatmul.apply(shard, size, name, overlap, *weights))


@compiler.as_one_op("_run_matmul_reduce_scatter")
def _run_matmul_reduce_scatter(
    tensor: Tensor, weight: Tensor, name: str, op: str, overlap: bool
) -> Tensor:
    return _MatmulReduceScatter.apply(tensor, weight, name, op, overlap)
