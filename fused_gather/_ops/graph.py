"""The pieces that a collective is lowered to."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_gather._native import native
from fused_gather._ops.row import Call
from fused_gather._torch import compiler, names, passes


@torch.compiler.assume_constant_result
def is_plain_collective(device: torch.device, dtype: torch.dtype, name: str, *more: Any) -> bool:
    """Whether a call is sure to be one collective of the group's: see csrc/transport/route.cpp."""
    return native.is_plain_collective(device, dtype, name, *more)


def can_use_torch(call: Call) -> bool:
    more = getattr(call, "op", "sum"), bool(call.sizes), compiler.is_packaging()
    return is_plain_collective(call.input.device, call.input.dtype, call.group_name, *more)


def start_and_wait(call: Call, op: Any, tensor: Tensor, *arguments: Any) -> Tensor:
    pending = op(passes.hide_constant(tensor), *arguments)
    passes.protect_latest(op, source=call.input)
    return names.c10d.wait_tensor.default(pending)


def prefix(flat: Tensor, shape: Sequence[int]) -> Tensor:
    """The first elements of a flat tensor, in a shape."""
    numel = math.prod(shape)
    if not names.statically_known_true(numel == flat.numel()):
        names.check(numel <= flat.numel())
        # Python's slicing would guard on whether anything is cut.
        flat = torch.ops.aten.slice.Tensor(flat, 0, 0, numel)
    if any(names.guard_or_false(length == 0) for length in shape):
        # Inductor cannot order the strides of an empty view. The copy keeps the result tied to its
        # collective, or this rank's graph would be split and recomputed unlike its peers'.
        return flat.new_empty(shape).copy_(flat.view(shape))
    return flat.view(shape)
