"""Gradients and tangents, for autograd, forward-mode AD and torch.func alike.

The extension's Autograd kernel runs an op, and calls `attach` only if its input needs a derivative.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_gather._ops.row import Call
from fused_gather._ops.table import ROWS
from fused_gather._torch import names


@torch.compiler.disable
def attach(name: str, overload: str, values: Sequence[Any], result: Tensor) -> Tensor:
    call = Call(ROWS[f"{name}.{overload}" if overload else name], values)
    tensor, call.input = call.input, None  # the backward pass needs only its shape
    # In a list, so that autograd does not take the result for an input.
    if not names.are_transforms_active():
        return _function().apply(tensor, call, [result])
    with names.allow_single_level_function():
        return _function().apply(tensor, call, [result])


def _check_linear(call: Call) -> None:
    if call.row.adjoint is None:
        raise NotImplementedError(
            f"{call.row.op} is a step of a lowered graph and has no derivative; differentiate the "
            "program before run_decompositions()"
        )
    if reason := call.row.why_not_linear(call):
        raise NotImplementedError(reason)


@functools.cache
def _function() -> Any:
    """torch.func calls the Autograd kernel once for each level, so this serves one level."""
    names.require(names.SingleLevelFunction)

    class FusedGather(names.SingleLevelFunction):
        @staticmethod
        def forward(ctx: Any, tensor: Tensor, call: Call, results: list[Tensor]) -> Tensor:
            ctx.call = call
            return results.pop()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
            _check_linear(ctx.call)
            return ctx.call.row.adjoint(ctx.call, grad), None, None

        @staticmethod
        def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
            _check_linear(ctx.call)
            return ctx.call.row.op(*ctx.call.arguments(input=tangent, async_op=False))

    return FusedGather
