"""The gather's rows of the table."""

from typing import Any

import torch
from torch import Tensor

from fused_gather import _groups
from fused_gather._chunk import shape_with
from fused_gather._ops.row import Call, Row, ops
from fused_gather._torch import names


def _fake(call: Call) -> Tensor:
    return call.input.new_empty(
        shape_with(call.input_shape, call.dim, checked_size(call, call.dim))
    )


def checked_size(call: Call, dim: int) -> int:
    size = call.size
    names.check_value(size >= 0, lambda: f"size is {size}; pass the full length along dim {dim}")
    return size


def lengths_fake(call: Call) -> Tensor:
    return call.input.new_empty(_groups.size_of(call.group_name), dtype=torch.int64, device="cpu")


def _adjoint(call: Call, grad: Tensor) -> Tensor:
    shard = call.dim, call.input_shape[call.dim], call.sizes
    if call.grad == "slice":
        return ops._take_shard.default(grad, *shard, call.group_name)
    return ops._reduce_scatter.default(grad, *shard, "sum", False, call.group_name)


def _stands_for(call: Call) -> tuple[Any, tuple[Any, ...]]:
    name = call.group_name
    return names.c10d.all_gather_into_tensor.default, (_groups.size_of(name), name)


ROW = Row(
    ops._all_gather.default,
    _fake,
    dims=("dim",),
    adjoint=_adjoint,
    stands_for=_stands_for,
    started=ops._all_gather.started,
)
LENGTHS = Row(
    ops._all_gather_lengths.default,
    lengths_fake,
    dims=("dim",),
    result_is_batched=False,
    stands_for=_stands_for,
    started=ops._all_gather_lengths.started,
)
