"""Gradients and tangents, for autograd, forward-mode AD and torch.func alike.

csrc/ops/autograd.cpp calls these, with an op's name and its arguments after the input.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_gather._ops.row import Call
from fused_gather._ops.table import ROWS


@torch.compiler.disable
def gradient(name: str, grad: Tensor, arguments: Sequence[Any], input_shape: list[int]) -> Tensor:
    call = Call(ROWS[name], (grad, *arguments))
    call.input_shape = input_shape
    return _adjoint_of(call)(call, grad)


@torch.compiler.disable
def tangent(name: str, of_input: Tensor, arguments: Sequence[Any]) -> Tensor:
    call = Call(ROWS[name], (of_input, *arguments))
    _adjoint_of(call)
    return call.row.op(*call.arguments(async_op=False))


def _adjoint_of(call: Call) -> Any:
    """Raises unless the call is linear."""
    if call.row.adjoint is None:
        raise NotImplementedError(
            f"{call.row.op} is a step of a lowered graph and has no derivative; differentiate the "
            "program before run_decompositions()"
        )
    if reason := call.row.why_not_linear(call):
        raise NotImplementedError(reason)
    return call.row.adjoint
