"""A pack and an unpack as pointwise steps, which Inductor fuses with their neighbours.

A slot holds its shard densely, so where a row lies depends on the rows of its own shard. The kernel
computes those, so that it is right at every length with no guard.
"""

import math
from typing import Any

import sympy
import torch

from fused_gather._chunk import shape_with
from fused_gather._torch import names

# Shorter rows are left to our kernels, which move vectors across their ends.
_LONG_ROW_BYTES = 256


def full_rows(size: Any, num_ranks: int) -> Any:
    return names.FloorDiv(size + num_ranks - 1, num_ranks)


def suits(shape: list[Any], dim: int, dtype: torch.dtype) -> bool:
    is_at_least = names.inductor("virtualized:V").graph.sizevars.statically_known_geq
    row_bytes = math.prod(shape[dim + 1 :]) * dtype.itemsize
    return is_at_least(row_bytes, _LONG_ROW_BYTES) and is_at_least(math.prod(shape), 1)


def pack(tensor: Any, dim: int, num_ranks: int) -> Any:
    """Of shape [ranks, rows of a slot, *row]."""
    ir, shape, load = names.inductor("ir"), tensor.get_size(), tensor.make_loader()
    ops, rows, num_lines = ir.ops, full_rows(shape[dim], num_ranks), math.prod(shape[:dim])

    # At most one shard is neither full nor empty. A division by its rows is one for each vector,
    # where one by a computed number would be one for each element.
    short_rows = sympy.Max(shape[dim] - names.FloorDiv(shape[dim], rows) * rows, 1)

    def valid(first: Any, place: Any, within: Any) -> Any:
        own = _shard_rows(first, shape[dim], rows)
        in_full, in_short = (_number(names.FloorDiv(place, each)) for each in (rows, short_rows))
        quotient = ops.where(ops.eq(own, _number(rows)), in_full, in_short)
        line = _as_index(quotient, num_lines)
        row = _as_index(_number(first + place) - quotient * own, shape[dim])
        outer = [
            names.ModularIndexing(line, math.prod(shape[each + 1 : dim]), shape[each])
            for each in range(dim)
        ]
        return load([*outer, row, *within])

    def element(index: Any) -> Any:
        first, place = index[0] * rows, index[1]
        used = _shard_rows(first, shape[dim], rows) * _number(num_lines)
        return ops.masked(ops.lt(_number(place), used), lambda: valid(first, place, index[2:]), 0.0)

    ranges = [num_ranks, num_lines * rows, *shape[dim + 1 :]]
    return _pointwise(tensor, element, ranges)


def unpack(staging: Any, shape: list[Any], dim: int, num_ranks: int) -> Any:
    rows, num_lines = full_rows(shape[dim], num_ranks), math.prod(shape[:dim])
    num_rows = num_ranks * num_lines * rows
    load = names.inductor("lowering:view")(staging, [num_rows, *shape[dim + 1 :]]).make_loader()

    def element(index: Any) -> Any:
        first = names.FloorDiv(index[dim], rows) * rows
        line = sum(index[each] * math.prod(shape[each + 1 : dim]) for each in range(dim))
        before = _shard_rows(first, shape[dim], rows) * _number(line)
        place = before + _number(first * num_lines + index[dim] - first)
        return load([_as_index(place, num_rows), *index[dim + 1 :]])

    return _pointwise(staging, element, shape)


def pad(tensor: Any, dim: int, length: Any) -> Any:
    """The pack of one line: the tensor, and rows of zeros after it."""
    ops, shape, load = names.inductor("ir:ops"), tensor.get_size(), tensor.make_loader()
    below = names.inductor("lowering:range_mask_high")

    def element(index: Any) -> Any:
        return ops.masked(below(index[dim], shape[dim]), lambda: load(index), 0.0)

    return _pointwise(tensor, element, shape_with(shape, dim, length))


def _shard_rows(first: Any, size: Any, rows: Any) -> Any:
    """Negative past the end. With `minimum`, Inductor would take the result for a formula."""
    ops, left = names.inductor("ir:ops"), _number(size - first)
    return ops.where(ops.lt(left, _number(rows)), left, _number(rows))


def _number(formula: Any) -> Any:
    return names.inductor("ir:ops").index_expr(sympy.sympify(formula), torch.int64)


def _as_index(number: Any, size: Any) -> Any:
    return names.inductor("ir:ops").indirect_indexing(number, size, check=False, wrap_neg=False)


def _pointwise(like: Any, element: Any, ranges: list[Any]) -> Any:
    return names.inductor("ir:Pointwise").create(
        inner_fn=element, ranges=ranges, dtype=like.get_dtype(), device=like.get_device()
    )
