"""One collective and its matmuls, in turn. Tensors are [outer, rows, inner, width]."""

from torch import Tensor

from fused_gather import _groups
from fused_gather._collectives.matmul import local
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
    # With its padding the product is the staging buffer. A transport that compares the ranks'
    # arguments needs the true size instead.
    if _groups.is_plain_collective(tensors[0].device, tensors[0].dtype, name):
        terms = local.to_slots(tensors, weights, rows, name)
        slot_rows = terms.size(0) // _groups.size_of(name)
    else:
        terms, slot_rows = local.to_rows_first(tensors, weights, tensors[0].size(1)), rows
    return reduce_scatter(terms, slot_rows, rows, op, name)


def reduce_scatter(terms: Tensor, slot_rows: int, rows: int, op: str, name: str) -> Tensor:
    """Of rows-first terms, in the user's order."""
    try:
        slot = ops._reduce_scatter.default(terms, 0, slot_rows, [], op, False, name)
    except ValueError as error:
        raise ValueError(f"{error}{_SHAPES_NOTE}") from None
    return local.users_order(slot.narrow(0, 0, rows)).contiguous()
