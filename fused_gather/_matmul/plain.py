"""One collective and its matmuls, in turn. Tensors are [outer, rows, inner, width]."""

import torch
from torch import Tensor

from fused_gather import _groups
from fused_gather._chunk import chunk_rows
from fused_gather._matmul import local
from fused_gather._native import native
from fused_gather._ops import ops

_SHAPES_NOTE = "\nThese shapes are rows-first: the split dim, then later dims, earlier dims, width."


def gather_matmul(shard: Tensor, size: int, weights: list[Tensor], name: str) -> list[Tensor]:
    """The whole with its rows first, and then each product."""
    try:
        whole = ops.gather_unpad.default(local.rows_first(shard), 0, size, name)
    except ValueError as error:
        raise ValueError(f"{error}{_SHAPES_NOTE}") from None
    return [whole, *[local.from_rows_first(whole, weight) for weight in weights]]


def matmul_reduce_scatter(
    tensors: list[Tensor], weights: list[Tensor], rows: int, op: str, name: str
) -> Tensor:
    """This rank's `rows` of the sum of all products."""
    size, slot_rows = tensors[0].size(1), rows
    # With its padding the product is the staging buffer. A transport that compares the ranks'
    # arguments needs the true size instead.
    if sends_equal_slots(tensors[0].device, tensors[0].dtype):
        slot_rows = chunk_rows(size, _groups.size_of(name))
        size = slot_rows * _groups.size_of(name)
    terms = local.to_rows_first(tensors, weights, size)
    try:
        slot = ops._reduce_scatter.default(terms, 0, slot_rows, [], op, False, name)
    except ValueError as error:
        raise ValueError(f"{error}{_SHAPES_NOTE}") from None
    return local.users_order(slot.narrow(0, 0, rows)).contiguous()


@torch.compiler.assume_constant_result
def sends_equal_slots(device: torch.device, dtype: torch.dtype) -> bool:
    return native.is_plain_collective(device, dtype)
