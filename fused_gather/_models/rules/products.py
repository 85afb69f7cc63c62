"""Products of tensors, as in an attention that is written out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_gather._collectives.all_reduce import all_reduce
from fused_gather._models.engine import choice, shards
from fused_gather._models.engine.grid import Grid
from fused_gather._models.engine.shards import SHARED
from fused_gather._models.rules import layers

# A name for each dim of a tensor. Dims that broadcast are counted from the end.
Labels = list[Any]


def matmul(grid: Grid, _: Any, input: Tensor, other: Tensor) -> Any:
    is_layer = other.dim() == 2 and input.dim() >= 2 and grid.weights is not None
    if is_layer and shards.dims_of(other, grid)[-1] is not None:
        return layers.linear(grid, None, input, grid.scope.dispatch(Tensor.t, (other,), {}))
    if input.dim() == 0 or other.dim() == 0:
        return NotImplemented
    rows, columns = ["row"] * (input.dim() > 1), ["column"] * (other.dim() > 1)
    labels = [*_batch(input.dim() - 2), *rows, "k"], [*_batch(other.dim() - 2), "k", *columns]
    if input.size(-1) != other.size(-len(columns) - 1):
        return NotImplemented
    result = [*_batch(max(input.dim(), other.dim()) - 2), *rows, *columns]
    return _contract(grid, "matmul", torch.matmul, [input, other], labels, result)


def of_matrices(ndim: int, grid: Grid, _: Any, input: Tensor, mat2: Tensor, *more: Any) -> Any:
    """`mm` and `bmm`, which do not broadcast."""
    fits = input.dim() == mat2.dim() == ndim and input.shape[:-2] == mat2.shape[:-2]
    return matmul(grid, None, input, mat2) if fits and not more else NotImplemented


def add_product(
    ndim: int,
    grid: Grid,
    _: Any,
    input: Tensor,
    /,
    *args: Any,
    beta: Any = 1,
    alpha: Any = 1,
    **named: Any,
) -> Any:
    """`addmm` and `baddbmm`."""
    operands = [*args, *[named[key] for key in sorted(named)]]
    if len(operands) != 2 or not all([isinstance(each, Tensor) for each in operands]):
        return NotImplemented
    if input.dim() > ndim or not all([x.dtype.is_floating_point for x in (input, *operands)]):
        return NotImplemented
    if (product := of_matrices(ndim, grid, None, *operands)) is NotImplemented:
        return NotImplemented
    call = grid.scope.dispatch
    product = product if alpha == 1 else call(torch.mul, (product, alpha), {})
    if beta == 0:  # which ignores even a NaN
        return product
    return call(torch.add, (product, call(Tensor.to, (input, product.dtype), {})), {"alpha": beta})


def einsum(grid: Grid, function: Any, equation: Any, /, *operands: Any) -> Any:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or "->" not in equation:
        return NotImplemented
    given, wanted = equation.replace(" ", "").split("->")
    terms = given.split(",")
    if len(terms) != len(operands):
        return NotImplemented
    counts = [
        x.dim() - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)
    ]
    labels = [_labels_of(term, count) for term, count in zip(terms, counts, strict=True)]
    if any([len(set(own)) != each.dim() for own, each in zip(labels, operands, strict=True)]):
        return NotImplemented
    result = _labels_of(wanted, max(counts))
    return _contract(grid, "einsum", lambda *x: function(equation, *x), operands, labels, result)


def _batch(count: int) -> Labels:
    return list(range(-count, 0))


def _labels_of(term: str, num_others: int) -> Labels:
    before, dots, after = term.partition("...")
    return [*before, *_batch(num_others if dots else 0), *after]


def _contract(
    grid: Grid,
    name: str,
    function: Callable[..., Tensor],
    operands: Sequence[Tensor],
    labels: Sequence[Labels],
    result: Labels,
) -> Any:
    pairs = list(zip(operands, labels, strict=True))
    sizes: dict[Any, int] = {}
    for each, own in pairs:
        for label, length in zip(own, each.shape, strict=True):
            if label not in sizes or sizes[label] == 1:
                sizes[label] = length
            elif length != 1 and length != sizes[label]:
                return NotImplemented
    if any([label not in sizes for label in result]):
        return NotImplemented
    chosen: Labels = []
    for axis in grid.axes:
        label = _choose(grid, axis, pairs, sizes, result)
        chosen.append(None if label in chosen else label)
    if all([label is None for label in chosen]):
        return NotImplemented
    pieces = []
    for each, own in pairs:
        places = [own.index(x) if x in own else None for x in chosen]
        wanted = tuple(
            [
                None
                if x is None
                else at
                if at is not None and each.size(at) == sizes[x]
                else SHARED
                for x, at in zip(chosen, places, strict=True)
            ]
        )
        have = shards.dims_of(each, grid)
        if any([x is not None and y in (None, SHARED) for x, y in zip(have, wanted, strict=True)]):
            shards.log_gather(name)
        pieces.append(shards.take(each, wanted, grid))
    total = function(*pieces)
    for axis in grid.axes:
        if chosen[axis] is not None and chosen[axis] not in result:
            total = all_reduce(total, grid.groups[axis])
    dims = tuple([result.index(label) if label in result else None for label in chosen])
    return shards.join(total, dims, [sizes.get(label) for label in chosen], grid)


def _choose(grid: Grid, axis: int, pairs: Any, sizes: dict[Any, int], result: Labels) -> Any:
    """The first split that the result has too. Else each rank takes a term of a small sum."""
    split = []
    for each, own in pairs:
        if (dim := shards.dims_of(each, grid)[axis]) is not None and each.size(dim) != 1:
            split.append((each, own[dim]))
    kept = [label for _, label in split if label in result]
    if kept or not split:
        return kept[0] if kept else None
    first, label = split[0]
    if math.prod([sizes[each] for each in result]) <= first.numel():
        return label if first.dtype.is_floating_point else None
    longest = max(result, key=lambda each: sizes[each]) if choice.may_move(first, grid) else None
    return longest if longest is not None and sizes[longest] >= choice.FEWEST_ROWS else None
