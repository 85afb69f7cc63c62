"""Matmuls between the two orders of a tensor's rows.

A user's order is [outer, rows, inner, width]. Rows-first order is [rows, inner, outer, width].
Three of these are ops because a compiler would add the very copies that they avoid.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_gather import _groups
from fused_gather._native import native

# With fewer rows in each of its matrices, a bmm loses more by reading the weight again for each
# than it costs to reorder the narrow side.
_FEWEST_BATCHED_ROWS = 128


def rows_first(tensor: Tensor) -> Tensor:
    return tensor.permute(1, 2, 0, 3)


def users_order(tensor: Tensor) -> Tensor:
    return tensor.permute(2, 0, 1, 3)


def _prefers_bmm(outer: int, rows: int, narrow: int, wide: int) -> bool:
    return outer > 1 and (rows >= _FEWEST_BATCHED_ROWS or narrow >= wide)


@torch.library.custom_op("fused_gather::_matmul_from_rows_first", mutates_args=())
def from_rows_first(whole: Tensor, weight: Tensor) -> Tensor:
    size, inner, outer, width = whole.shape
    result = whole.new_empty(outer, size, inner, weight.size(1))
    if _prefers_bmm(outer, size * inner, weight.size(1), width):
        matrices = users_order(whole).flatten(1, 2)
        torch.bmm(matrices, weight.expand(outer, -1, -1), out=result.flatten(1, 2))
    elif outer == 1:
        torch.mm(whole.flatten(0, 2), weight, out=result.flatten(0, 2))
    else:
        result.copy_(users_order(whole @ weight))
    return result


@from_rows_first.register_fake
def _(whole: Tensor, weight: Tensor) -> Tensor:
    return whole.new_empty(*users_order(whole).shape[:-1], weight.size(1))


def _sum_products(tensors: list[Tensor], weights: list[Tensor], padded_size: int) -> Tensor:
    """The sum of the products, followed by rows of zeros."""
    (outer, size, inner, _), width = tensors[0].shape, weights[0].size(1)
    result = _empty_sum(tensors, weights, padded_size)
    result[size:].zero_()
    valid = result[:size]
    for index, (tensor, weight) in enumerate(zip(tensors, weights, strict=True)):
        beta = min(index, 1)
        if _prefers_bmm(outer, size * inner, weight.size(0), width):
            matrices = users_order(valid).flatten(1, 2)
            matrices.baddbmm_(tensor.flatten(1, 2), weight.expand(outer, -1, -1), beta=beta)
        else:
            valid.flatten(0, 2).addmm_(rows_first(tensor).flatten(0, 2), weight, beta=beta)
    return result


def _empty_sum(tensors: list[Tensor], weights: list[Tensor], padded_size: int) -> Tensor:
    outer, _, inner, _ = tensors[0].shape
    return tensors[0].new_empty(padded_size, inner, outer, weights[0].size(1))


to_rows_first = torch.library.custom_op(
    "fused_gather::_matmul_to_rows_first", _sum_products, mutates_args=()
)
to_rows_first.register_fake(_empty_sum)


def slot_rows(size: int, num_ranks: int) -> int:
    return native.Staging([size], 0, 1, num_ranks).slot_rows


@torch.library.custom_op("fused_gather::_matmul_to_slots", mutates_args=())
def to_slots(tensors: list[Tensor], weights: list[Tensor], rows: int, group_name: str) -> Tensor:
    """The sum in equal slots. Their reduce-scatter cannot tell if `rows` are this rank's."""
    size, n = tensors[0].size(1), _groups.size_of(group_name)
    native.check_rows(rows, size, group_name)
    return _sum_products(tensors, weights, n * slot_rows(size, n))


@to_slots.register_fake
def _(tensors: list[Tensor], weights: list[Tensor], rows: int, group_name: str) -> Tensor:
    n = _groups.size_of(group_name)
    return _empty_sum(tensors, weights, n * slot_rows(tensors[0].size(1), n))


def contract(whole: Tensor, others: Sequence[Tensor]) -> list[Tensor]:
    """`whole.T @ other` over all rows, for a rows-first whole. Copies the narrower side."""
    if whole.size(-1) < sum([other.size(-1) for other in others]):
        whole = users_order(whole)
    else:
        others = [rows_first(other) for other in others]
    matrix = whole.flatten(0, 2).T
    return [matrix @ other.flatten(0, 2) for other in others]
