"""The reduce-scatter's row of the table."""

from typing import Any

import torch
from torch import Tensor

from fused_gather import _groups
from fused_gather._chunk import shape_with
from fused_gather._native import native
from fused_gather._ops import graph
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


def _lower_to_torch(call: Call) -> Tensor | None:
    if not graph.can_use_torch(call) or _why_not_linear(call):
        return None
    if native.may_reduce_on_arrival(call.input.device, call.op):
        return None
    tensor, dim, n = call.input, call.dim % call.input.dim(), _groups.size_of(call.group_name)
    staging = native.Staging(list(tensor.shape), dim, tensor.dtype.itemsize, n)
    op, arguments = _stands_for(call)
    is_even = names.statically_known_true(call.rows * n == tensor.size(dim))
    is_staging = dim == 0 and names.statically_known_true(staging.slot_numel * n == tensor.numel())
    # Async TP looks for exactly stock torch's graph.
    if is_even and (staging.is_unpadded or is_staging):
        stacked = tensor.contiguous() if dim == 0 else torch.cat(tensor.chunk(n, dim))
        return graph.start_and_wait(call, op, stacked, *arguments)

    slots = ops._pack_shards.default(tensor, dim, call.rows, staging.slot_numel, call.group_name)
    slot = graph.start_and_wait(call, op, slots, *arguments)
    return graph.prefix(slot, shape_with(tensor.shape, dim, call.rows))


ROW = Row(
    ops._reduce_scatter.default,
    shard_fake,
    dims=("dim",),
    adjoint=_adjoint,
    why_not_linear=_why_not_linear,
    stands_for=_stands_for,
    started=ops._reduce_scatter.started,
    lower_to_torch=_lower_to_torch,
)
