"""The reduce-scatter's row of the table."""

from typing import Any

from torch import Tensor

from fused_gather import _groups
from fused_gather._chunk import shape_with
from fused_gather._ops.row import Call, Row, ops
from fused_gather._torch import names


def shard_fake(call: Call) -> Tensor:
    return call.input.new_empty(shape_with(call.input_shape, call.dim, call.rows))


def _why_not_linear(call: Call) -> str:
    if call.op in ("sum", "avg"):
        return ""
    return f"a reduce-scatter with op '{call.op}' has no gradient; use 'sum' or 'avg', or detach()"


def _adjoint(call: Call, grad: Tensor) -> Tensor:
    if call.op == "avg":
        grad = grad / _groups.size_of(call.group_name)
    size = call.input_shape[call.dim]
    return ops._all_gather.default(grad, call.dim, size, call.sizes, "sum", False, call.group_name)


def _stands_for(call: Call) -> tuple[Any, tuple[Any, ...]]:
    name = call.group_name
    return names.c10d.reduce_scatter_tensor.default, (call.op, _groups.size_of(name), name)


ROW = Row(
    ops._reduce_scatter.default,
    shard_fake,
    dims=("dim",),
    adjoint=_adjoint,
    why_not_linear=_why_not_linear,
    stands_for=_stands_for,
    started=ops._reduce_scatter.started,
)
