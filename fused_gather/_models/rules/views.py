"""Views. One that leaves the split dims alone is that view of the shard, and any other gathers.

A trace, where a view must alias its base within the graph, leaves them to DTensor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._models.engine import (
    aliases,
    choice,
    gradients,
    layouts,
    refused_writes,
    shards,
    split,
)
from fused_gather._models.engine.grid import Dims, Grid, from_start
from fused_gather._models.engine.layouts import Layout
from fused_gather._models.engine.split import Split
from fused_gather._models.rules import pointwise, rows, wholes
from fused_gather._torch import names

_BASIC = int, slice, type(None), type(Ellipsis), torch.SymInt


def _by_dtensor(grid: Grid, function: Any, tensor: Tensor, args: Any, kwargs: Any) -> Any:
    if not isinstance(tensor, DTensor) or specs.tensors_in([args, kwargs]):
        return NotImplemented
    is_split = shards.is_split(tensor)
    if not is_split and isinstance(tensor, torch.nn.Parameter):
        return NotImplemented
    result = shards.by_dtensor(grid, function, (tensor, *args), kwargs)
    first = result if isinstance(result, Tensor) else result[0]
    if is_split and not shards.is_split(first) and not (args and _reads_an_end(args[0])):
        shards.log_gather(function)
    return result


def _reads_an_end(index: Any) -> bool:
    """A head that reads the first or the last positions mixes none, and needs no log."""
    if not (isinstance(index, tuple) and any([isinstance(each, slice) for each in index])):
        return False
    starts = [each.start if isinstance(each, slice) else each for each in index]
    is_first = any([type(each) is int and each == 0 for each in index])
    return is_first or any([type(each) is int and each < 0 for each in starts])


def _view(tensor: Split, shard: Tensor, layout: Layout) -> Split:
    return aliases.note_view(tensor, split.wrap(shard, layout, tensor.grid))


def _gathered(grid: Grid, function: Any, tensor: Split, kept: Dims, args: Any) -> Split:
    """Without the splits that the view would not keep."""
    dims = [None if to is None else dim for dim, to in zip(tensor.dims, kept, strict=True)]
    is_row = all(tensor.size(x) == 1 for x in tensor.dims if x is not None and x not in dims)
    if not (is_row or (args and _reads_an_end(args[0]))):
        shards.log_gather(function)
    return shards.copy_of(tensor, tuple(dims), grid)


def planned(plan: Any, function: Any, tensor: Split, args: Any, kwargs: Any, *more: Any) -> Any:
    """None unless the arguments are plain numbers."""
    try:
        key = layouts.frozen(args), layouts.frozen(kwargs) if kwargs else ()
    except TypeError:
        return None
    return plan(function, tensor.form, *key, *more)


def is_kept(tensor: Split, layout: Layout) -> bool:
    return layout.dims.count(None) == tensor.dims.count(None)


def rearrange(grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """For views whose arguments also suit a shard, as those of `transpose` and `chunk` do."""
    if type(tensor) is not Split:
        return _by_dtensor(grid, function, tensor, args, kwargs)
    found = planned(layouts.rearranged, function, tensor, args, kwargs)
    if not found:
        return NotImplemented
    is_one = type(found) is Layout
    first = found if is_one else found[0]
    if not is_kept(tensor, first):
        if choice.may_move(tensor, grid):
            result = _in_pieces(grid, function, tensor, found, args, kwargs)
            if result is not NotImplemented:
                return result
        copy = _gathered(grid, function, tensor, first.dims, args)
        return rearrange(grid, function, copy, *args, **kwargs)
    shard = split.shard_of(tensor)
    if function in COUNT_ROWS and first.shape == tensor.shape and (is_one or len(found) == 1):
        view = _view(tensor, shard.view_as(shard), first)  # it may name the whole's length
        return view if is_one else (view,)
    results = function(shard, *args, **kwargs)
    if is_one:
        return _view(tensor, results, first)
    return tuple([_view(tensor, *each) for each in zip(results, found, strict=True)])


COUNT_ROWS = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("narrow", "split", "split_with_sizes", "tensor_split")
}


def _in_pieces(grid: Grid, function: Any, tensor: Split, found: Any, args: Any, kwargs: Any) -> Any:
    """For a view that cuts a split dim."""
    first = found if type(found) is Layout else found[0]
    dim = next(
        x for x, to in zip(tensor.dims, first.dims, strict=True) if x is not None and to is None
    )
    if function in (torch.narrow, Tensor.narrow, torch.select, Tensor.select):
        if kwargs or tensor.size(dim) == 1 or args[0] % tensor.dim() != dim:
            return NotImplemented
        start = args[1] % tensor.size(dim) if args[1] < 0 else args[1]
        index = *[slice(None)] * dim, slice(start, start + args[2]) if args[2:] else start
        return _slice(grid, tensor, index)
    if type(found) is not Layout and len(first.shape) == tensor.dim():
        sizes = [each.shape[dim] for each in found]
        if tensor.size(dim) in sizes and sum(sizes) == tensor.size(dim) > 0:
            return tuple(_all_or_nothing(tensor, dim, each) for each in found)
        is_long = grid.joins_rows or tensor.size(dim) >= choice.FEWEST_ROWS
        return rows.split(grid, tensor, sizes, dim) if is_long else NotImplemented
    if function is Tensor.__getitem__ and rows.find_cut(grid, tensor, args[0]) is not None:
        return NotImplemented
    # It takes every other row, or each one alone.
    dims = choice.elsewhere(tensor, tensor.dims, [dim], grid)
    if tensor.size(dim) == 1 or dims.count(None) > tensor.dims.count(None):
        return NotImplemented
    is_cut_too = not is_kept(
        tensor, _first(function, tensor.form._replace(dims=dims), args, kwargs)
    )
    if is_cut_too:
        return NotImplemented
    return rearrange(grid, function, shards.copy_of(tensor, dims, grid), *args, **kwargs)


def _first(function: Any, layout: Layout, args: Any, kwargs: Any) -> Layout:
    found = layouts.rearranged(function, layout, layouts.frozen(args), layouts.frozen(kwargs))
    return found if type(found) is Layout else found[0]


def _all_or_nothing(tensor: Split, dim: int, layout: Layout) -> Split:
    shard = split.shard_of(tensor)
    length = shard.size(dim) if layout.shape[dim] else 0
    return _view(tensor, shard.narrow(dim, 0, length), layout._replace(dims=tensor.dims))


def split_up(grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    is_listed = len(args) > 0 and isinstance(args[0], list | tuple) and tensor.dim() > 0
    if is_listed and grid.joins_rows and type(tensor) is not Split:
        dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
        result = rows.split(grid, tensor, args[0], from_start(dim, tensor.dim()))
        if result is not NotImplemented:
            return result
    return rearrange(grid, function, tensor, *args, **kwargs)


def is_basic(index: Any) -> bool:
    for each in index if isinstance(index, tuple) else (index,):
        if isinstance(each, bool) or not isinstance(each, _BASIC):
            return False
    return True


def get_item(grid: Grid, function: Any, tensor: Tensor, index: Any, /) -> Any:
    if not is_basic(index):
        return NotImplemented
    may_cut = choice.may_move(tensor, grid) if type(tensor) is Split else grid.joins_rows
    result = _slice(grid, tensor, index) if may_cut else NotImplemented
    return rearrange(grid, function, tensor, index) if result is NotImplemented else result


def _slice(grid: Grid, tensor: Tensor, index: Any) -> Any:
    """Many rows of a split dim stay split. Of a long one, only the few that are wanted travel."""
    if (cut := rows.find_cut(grid, tensor, index)) is None:
        return NotImplemented
    dim, start, size, rest = cut
    if size == tensor.size(dim):
        return NotImplemented
    is_few = size == 1 or (not grid.joins_rows and size < choice.FEWEST_ROWS)
    if type(tensor) is not Split:
        if is_few or isinstance(tensor, torch.nn.Parameter):
            return NotImplemented
    elif is_few and tensor.size(dim) < choice.MANY_ROWS:
        return NotImplemented
    part: Any = rows.narrow(grid, tensor, dim, start, size)
    if is_few:
        part = shards.copy_of(part, tuple([None if x == dim else x for x in part.dims]), grid)
    is_done = all([each is Ellipsis or each == slice(None) for each in rest])
    return part if is_done else get_item(grid, Tensor.__getitem__, part, rest)


def set_item(grid: Grid, function: Any, tensor: Tensor, index: Any, value: Any, /) -> Any:
    if type(tensor) is not Split:
        return pointwise.write_otherwise(grid, function, tensor, index, value)
    if not is_basic(index) or not isinstance(value, Tensor | int | float | bool):
        return NotImplemented
    found = planned(layouts.rearranged, Tensor.__getitem__, tensor, (index,), {})
    if found is None or not is_kept(tensor, found):
        return NotImplemented
    pointwise.check_leaf(tensor)
    view = rearrange(grid, Tensor.__getitem__, tensor, index)
    assign = Tensor.copy_ if isinstance(value, Tensor) else Tensor.fill_
    return NotImplemented if pointwise.write(grid, assign, view, value) is NotImplemented else None


def alias(grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """For views that keep each dim's place, and may change the last, as `view_as_real` does."""
    if type(tensor) is not Split:
        return _by_dtensor(grid, function, tensor, args, kwargs)
    twin = function(layouts.twin_of(tensor.form, tensor.dtype), *args, **kwargs)
    if twin.shape != tensor.shape and tensor.dim() - 1 in tensor.dims:
        return NotImplemented
    shard = function(split.shard_of(tensor), *args, **kwargs)
    return _view(tensor, shard, layouts.of_plain(twin, tensor.dims))


def detach(grid: Grid, function: Any, tensor: Tensor, /) -> Any:
    """Of a weight, this stays the DTensor that it is."""
    if type(tensor) is not Split:
        return function(tensor)
    return _view(tensor, function(split.shard_of(tensor)), tensor.form)


def contiguous(
    grid: Grid, function: Any, tensor: Tensor, /, memory_format: Any = torch.contiguous_format
) -> Any:
    if type(tensor) is not Split:
        return _by_dtensor(grid, function, tensor, (), {"memory_format": memory_format})
    if memory_format is torch.contiguous_format:
        if tensor.form.strides is None:
            return tensor
    elif layouts.twin_of(tensor.form).is_contiguous(memory_format=memory_format):
        return tensor
    return pointwise.apply(grid, Tensor.clone, tensor, memory_format=memory_format)


def expand(grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if type(tensor) is not Split:
        return _by_dtensor(grid, function, tensor, args, kwargs)
    if (layout := planned(layouts.expanded, function, tensor, args, kwargs)) is None:
        return NotImplemented
    if not is_kept(tensor, layout):
        copy = _gathered(grid, function, tensor, layout.dims, ())
        return expand(grid, function, copy, *args, **kwargs)
    shape = [-1 if dim in layout.dims else length for dim, length in enumerate(layout.shape)]
    return _view(tensor, split.shard_of(tensor).expand(shape), layout)


def reshape(grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """For views that keep the elements' order, and for their kin that copy if they must."""
    if args and isinstance(args[0], torch.dtype):
        return alias(grid, function, tensor, *args)
    if type(tensor) is not Split:
        result = NotImplemented
        if isinstance(tensor, DTensor) and not kwargs and not gradients.is_weight(tensor):
            result = rows.reshape_in_trace(grid, function, tensor, args)
        if result is NotImplemented:
            result = _by_dtensor(grid, function, tensor, args, kwargs)
        return result
    found = planned(layouts.reshaped, function, tensor, args, kwargs, grid.sizes)
    if found is None:
        return NotImplemented
    layout, is_view = found
    if not is_kept(tensor, layout):
        result = rows.reshape(grid, tensor, layout)
        if result is not NotImplemented:
            return result if is_view else pointwise.apply(grid, Tensor.clone, result)
        copy = _gathered(grid, function, tensor, layout.dims, ())
        return reshape(grid, function, copy, *args, **kwargs)
    shard, shape = split.shard_of(tensor), shards.shape_of_shard(layout, grid)
    if not is_view:
        piece = shard.clone(memory_format=torch.contiguous_format).view(shape)
        return piece if layout.dims == grid.unsplit else split.wrap(piece, layout, grid)
    try:
        return _view(tensor, shard.view(shape), layout)
    except RuntimeError:  # the shard does not lie in memory as the whole would
        copy = split.wrap(shards.with_version(shard.reshape(shape)), layout, grid)
        return aliases.note_copy(
            tensor, copy, lambda x: x.reshape(shape), lambda x, base: x.reshape(base.shape)
        )


def like_another(method: Any, grid: Grid, _: Any, tensor: Tensor, /, other: Tensor) -> Any:
    """`view_as` and its kin, which read only the other's shape."""
    return grid.scope.dispatch(method, (tensor, other.shape), {})


def in_place(
    method: Any, rule: Any, grid: Grid, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`unsqueeze_` and its kin."""
    if type(args[0]) is not Split:
        return pointwise.write_otherwise(grid, function, *args, **kwargs)
    view = rule(grid, method, *args, **kwargs)
    return view if view is NotImplemented else become(args[0], view)


def become(tensor: Split, other: Split) -> Split:
    if other is not tensor:
        names.swap_tensors(tensor, other)
        tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
        if tensor.memory is not None:
            aliases.note_view(tensor, tensor)
    return tensor


def as_strided(
    grid: Grid, function: Any, input: Tensor, size: Any, stride: Any, storage_offset: Any = None
) -> Any:
    """The gathered copy lies in memory as the whole would, unless that has gaps."""
    if not shards.is_split(input):
        return NotImplemented
    shape, strides = input.shape, input.stride()
    last = sum([(length - 1) * step for length, step in zip(shape, strides, strict=True)])
    is_view = input.memory is not None if type(input) is Split else input._base is not None
    if last + 1 != input.numel() or (storage_offset is not None and is_view):
        raise NotImplementedError(
            f"as_strided would read the memory around a split view of {list(shape)} with the "
            f"strides {list(strides)}; call it on a clone()"
        )
    result = wholes.run(grid, function, (input, size, stride, storage_offset), {})
    if type(input) is not Split:
        refused_writes.note(input, result)
    return result


def other(grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """In eager mode wholes.py finds out for itself that a result is a view."""
    is_eager = type(tensor) is Split
    return NotImplemented if is_eager else _by_dtensor(grid, function, tensor, args, kwargs)
