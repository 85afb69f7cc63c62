"""How torch treats our ops. table.py lists them, and each module beside it reads that list."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_gather import _arguments
from fused_gather._native import native
from fused_gather._ops import batching, deferred, derivatives, observers, replays
from fused_gather._ops.row import ops
from fused_gather._ops.table import ROWS
from fused_gather._torch import groups

__all__ = ["ops", "run", "run_into"]

native.set_derivatives(derivatives.gradient, derivatives.tangent)
native.set_hooks(groups.watch, replays.watch)
for _row in ROWS.values():
    batching.register(_row)
    observers.register(_row)


def run(op: Any, arguments: Sequence[Any], async_op: bool, group_name: str) -> Tensor:
    """Calls an op whose last arguments are `async_op` and `group_name`."""
    if async_op and deferred.is_possible(arguments[0]):
        return deferred.wrap(op(*arguments, True, group_name))
    return op(*arguments, False, group_name)


def run_into(
    out: Tensor, op: Any, into: Any, arguments: Sequence[Any], async_op: bool, group_name: str
) -> Tensor:
    """The same for `into`, which is `op` with an `out` before those two."""
    _arguments.check_out(out, arguments[0])
    if not torch.compiler.is_compiling():
        return run(into, (*arguments, out), async_op, group_name)
    # A compiler plans its own buffers.
    result = op(*arguments, False, group_name)
    _arguments.check_out_is_like(out, result)
    return out.copy_(result)
