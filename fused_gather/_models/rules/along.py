"""Functions that work along some dims, and treat the others as a batch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_gather._collectives.all_reduce import all_reduce
from fused_gather._dtensor import specs
from fused_gather._models.engine import aliases, choice, shards
from fused_gather._models.engine.grid import Dims, Grid, from_start
from fused_gather._models.engine.split import Split
from fused_gather._models.rules import pointwise, rows
from fused_gather._torch import names

_MEANS = torch.mean, Tensor.mean
_SUMS = torch.sum, Tensor.sum, *_MEANS


def _without(dims: Dims, worked: Sequence[int]) -> Dims:
    return tuple([None if dim in worked else dim for dim in dims])


def _keeps(function: Any, tensor: Tensor, dims: Dims, grid: Grid) -> bool:
    """Whether any split is left. If only some are, the log hears of it here."""
    if dims != grid.unsplit and dims.count(None) > shards.dims_of(tensor, grid).count(None):
        shards.log_gather(function)
    return dims != grid.unsplit


def _is_for_dtensor(tensor: Tensor, dims: Dims, grid: Grid) -> bool:
    return grid.uses_dtensor() and dims == shards.dims_of(tensor, grid)


def _join(results: Any, tensor: Tensor, dims: Dims, worked: Sequence[int], grid: Grid) -> Any:
    """A result with fewer dims has lost those that were worked on."""
    if not isinstance(results, Tensor):
        found = [_join(each, tensor, dims, worked, grid) for each in results]
        return type(results)(found)
    lengths = shards.lengths_of(tensor, dims)
    if results.dim() < tensor.dim():
        dims = tuple([d if d is None else d - sum([x < d for x in worked]) for d in dims])
    return shards.join(results, dims, lengths, grid)


def along(
    position: int,
    default: Any,
    grid: Grid,
    function: Any,
    tensor: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`position` is that of the dims after the tensor. None stands for all dims."""
    given = args[position] if len(args) > position else default
    given = kwargs.get("dim", kwargs.get("axis", kwargs.get("dims", given)))
    given = [given] if isinstance(given, int) else given or range(tensor.dim())
    if specs.tensors_in([args, kwargs]) or not isinstance(given, (list, tuple, range)):
        return NotImplemented
    if tensor.dim() == 0 or not all([type(each) is int for each in given]):
        return NotImplemented
    worked, have = [from_start(x, tensor.dim()) for x in given], shards.dims_of(tensor, grid)
    dims = _without(have, worked)
    is_of_floats = tensor.dtype.is_floating_point and kwargs.get("dtype") is None
    if dims != have and function in _SUMS and is_of_floats:
        return _add_up(grid, function, tensor, worked, args, kwargs)
    dims = choice.elsewhere(tensor, have, worked, grid)
    if not _keeps(function, tensor, dims, grid):
        return NotImplemented
    if _is_for_dtensor(tensor, dims, grid):
        return shards.by_dtensor(grid, function, (tensor, *args), kwargs)
    results = function(shards.take(tensor, dims, grid), *args, **kwargs)
    return _join(results, tensor, dims, worked, grid)


def _add_up(
    grid: Grid, function: Any, tensor: Tensor, worked: list[int], args: Any, kwargs: Any
) -> Tensor:
    have, wide = shards.dims_of(tensor, grid), torch.promote_types(tensor.dtype, torch.float32)
    piece = shards.take(tensor, have, grid)
    total = torch.sum(piece, *args, **{**kwargs, "dtype": wide})
    for axis in grid.axes:
        if have[axis] in worked:
            total = all_reduce(total, grid.groups[axis])
    if function in _MEANS:
        total = total / math.prod([tensor.size(dim) for dim in worked])
    dtype = function(piece.new_zeros(1)).dtype  # autocast may widen it
    return _join(total.to(dtype), tensor, _without(have, worked), worked, grid)


def extreme(grid: Grid, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`max` and `min`, which also compare two tensors."""
    if len(specs.tensors_in([args, kwargs])) == 2:
        return pointwise.apply(grid, function, *args, **kwargs)
    return along(0, None, grid, function, *args, **kwargs)


def normalize(
    grid: Grid, function: Any, tensor: Tensor, /, normalized_shape: Any, *args: Any, **kwargs: Any
) -> Any:
    count = 1 if isinstance(normalized_shape, int) else len(normalized_shape)
    worked = range(tensor.dim() - count, tensor.dim())
    dims = choice.elsewhere(tensor, shards.dims_of(tensor, grid), list(worked), grid)
    if not _keeps(function, tensor, dims, grid):
        return NotImplemented
    if _is_for_dtensor(tensor, dims, grid):
        return shards.by_dtensor(grid, function, (tensor, normalized_shape, *args), kwargs)
    weights = specs.tensors_in([args, kwargs])
    pieces = shards.take_all(weights, [shards.shared(dims)] * len(weights), grid)
    args = tuple([pieces.pop(0) if isinstance(x, Tensor) else x for x in args])
    kwargs = {key: pieces.pop(0) if isinstance(x, Tensor) else x for key, x in kwargs.items()}
    result = function(shards.take(tensor, dims, grid), normalized_shape, *args, **kwargs)
    return _join(result, tensor, dims, (), grid)


def repeat(grid: Grid, function: Any, tensor: Tensor, /, *counts: Any, **kwargs: Any) -> Any:
    counts = tuple(counts[0]) if len(counts) == 1 and isinstance(counts[0], Sequence) else counts
    skip, have = len(counts) - tensor.dim(), shards.dims_of(tensor, grid)
    if kwargs or skip < 0:
        return NotImplemented
    dims = tuple([None if d is None or counts[d + skip] != 1 else d for d in have])
    if not _keeps(function, tensor, dims, grid):
        return NotImplemented
    result = function(shards.take(tensor, dims, grid), counts)
    after = tuple([d if d is None else d + skip for d in dims])
    return shards.join(result, after, shards.lengths_of(tensor, dims), grid)


def on_last_dims(
    count: int, grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    """For a function of each matrix or each image alone, such as `tril`."""
    worked = list(range(tensor.dim() - count, tensor.dim()))
    dims = choice.elsewhere(tensor, shards.dims_of(tensor, grid), worked, grid)
    dims = tuple(
        [
            None if dim is None or shards.may_be_empty(tensor, dims, dim, grid) else dim
            for dim in dims
        ]
    )
    if specs.tensors_in([args, kwargs]) or not _keeps(function, tensor, dims, grid):
        return NotImplemented
    return _join(function(shards.take(tensor, dims, grid), *args, **kwargs), tensor, dims, (), grid)


def flip(grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    dims = kwargs["dims"] if kwargs else args if isinstance(args[0], int) else args[0]
    return along(0, None, grid, torch.flip, tensor, list(dims)) if dims else NotImplemented


def index_select(grid: Grid, function: Any, input: Tensor, dim: int, index: Tensor) -> Any:
    worked = [from_start(dim, input.dim())]
    dims = choice.elsewhere(input, shards.dims_of(input, grid), worked, grid)
    if not _keeps(function, input, dims, grid):
        return NotImplemented
    result = function(shards.take(input, dims, grid), dim, shards.whole(index, grid))
    return _join(result, input, dims, (), grid)


def _dims_of_all(tensors: Sequence[Tensor], worked: int | None, grid: Grid) -> Dims:
    """Each axis keeps the first split along which all have the same length."""
    dims = list(grid.unsplit)
    for tensor in tensors:
        for axis, dim in enumerate(shards.dims_of(tensor, grid)):
            if dims[axis] is None and dim is not None and dim != worked:
                is_alike = all([each.size(dim) == tensor.size(dim) for each in tensors])
                dims[axis] = dim if is_alike else None
    return tuple(dims)


def by_index(grid: Grid, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`gather` and `scatter`."""
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    index = args[2] if len(args) > 2 else kwargs.get("index")
    tensors, input = specs.tensors_in([args, kwargs]), args[0]
    if not isinstance(dim, int) or index is None or input.dim() == 0:
        return NotImplemented
    if any([each.dim() != input.dim() for each in tensors]) or kwargs.get("sparse_grad"):
        return NotImplemented
    is_write = function is Tensor.scatter_ or function is Tensor.scatter_add_
    if is_write and type(input) is not Split:
        return pointwise.write_otherwise(grid, function, *args, **kwargs)
    dims = _dims_of_all(tensors, from_start(dim, input.dim()), grid)
    if not _keeps(function, input, dims, grid) or (is_write and dims != input.dims):
        return NotImplemented
    if not shards.is_split(index):  # torch's own check would fail on one rank alone
        whole = shards.whole(index, grid)
        is_valid = (whole >= 0) & (whole < input.size(dim))
        names.assert_async(is_valid.all(), "an index lies outside the tensor that it picks from")
    if is_write:
        pointwise.check_leaf(input)
    pieces = shards.take_all(tensors, [dims] * len(tensors), grid)
    args = tuple([pieces.pop(0) if isinstance(x, Tensor) else x for x in args])
    kwargs = {key: pieces.pop(0) if isinstance(x, Tensor) else x for key, x in kwargs.items()}
    result = function(*args, **kwargs)
    if is_write:
        aliases.note_write(input)
        return input
    return _join(result, input, dims, (), grid)


def cat(
    grid: Grid, function: Any, tensors: Sequence[Tensor], dim: int = 0, *, axis: Any = None
) -> Any:
    dim = dim if axis is None else axis
    # A cache starts as an empty tensor of one dim.
    is_kept = [shards.is_split(x) or x.dim() != 1 or x.size(0) > 0 for x in tensors]
    kept = [each for each, x in zip(tensors, is_kept, strict=True) if x]
    if not kept or any([each.dim() != kept[0].dim() for each in kept]) or kept[0].dim() == 0:
        return NotImplemented
    worked = from_start(dim, kept[0].dim())
    if len(kept) == len(tensors) > 1:
        result = rows.cat(grid, kept, worked)
        if result is not NotImplemented:
            return result
    dims = _dims_of_all(kept, worked if len(kept) > 1 else None, grid)
    # A cache that is split gets whole keys in a step of generation.
    if not _keeps(function, kept[-1] if shards.is_split(kept[-1]) else kept[0], dims, grid):
        return NotImplemented
    pairs = zip(tensors, is_kept, strict=True)
    pieces = [shards.take(each, dims if x else grid.unsplit, grid) for each, x in pairs]
    return shards.join(torch.cat(pieces, dim), dims, shards.lengths_of(kept[0], dims), grid)


def stack(
    grid: Grid, function: Any, tensors: Sequence[Tensor], dim: int = 0, *, axis: Any = None
) -> Any:
    dim = dim if axis is None else axis
    if any([each.dim() != tensors[0].dim() for each in tensors]):
        return NotImplemented
    dims = _dims_of_all(tensors, None, grid)
    if dims == grid.unsplit:
        return NotImplemented
    result = torch.stack([shards.take(each, dims, grid) for each in tensors], dim)
    new = from_start(dim, result.dim())
    after = tuple([d if d is None or d < new else d + 1 for d in dims])
    return shards.join(result, after, shards.lengths_of(tensors[0], dims), grid)
