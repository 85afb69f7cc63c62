"""The shapes, strides and split dims of a `Split`'s results, which read no value and no rank.

A model's blocks repeat the same few calls, so each answer is kept for a while. The caches are
small, and so new lengths keep no memory.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_gather._chunk import chunk_rows
from fused_gather._dtensor import specs
from fused_gather._models.engine.grid import Dims
from fused_gather._torch import names

# The whole's, or None if it is contiguous. They are the same on all ranks, unlike a shard's.
Strides = tuple[int, ...] | None
_PLAIN = {int, type(None), type(Ellipsis)}


def remembered(function: Callable[..., Any]) -> Any:
    """No mode may see its meta tensors: a selective checkpoint counts on the same ops each time."""

    @functools.lru_cache(maxsize=128)
    def run(*args: Any) -> Any:
        with names.DisableTorchFunction(), names.DisableTorchDispatch():
            return function(*args)

    return run


class Layout(NamedTuple):
    dims: Dims
    shape: torch.Size
    strides: Strides


def twin_of(layout: Layout, dtype: torch.dtype = torch.uint8) -> Tensor:
    """A meta tensor like the whole."""
    strides = layout.strides or contiguous_strides(layout.shape)
    return torch.empty_strided(layout.shape, strides, dtype=dtype, device="meta")


def of_plain(tensor: Tensor, dims: Dims) -> Layout:
    return Layout(dims, tensor.shape, None if tensor.is_contiguous() else tensor.stride())


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    strides = [1]
    for length in shape[:0:-1]:
        strides.insert(0, strides[0] * length)
    return strides[: len(shape)]


@remembered
def dense(layout: Layout) -> Layout:
    """That of a copy, which keeps the order of the dims. An expanded one keeps its place."""
    dims, shape, strides = layout
    if strides is None:
        return layout
    known = [dim for dim in specs.dims_by_stride(strides) if strides[dim] and shape[dim] != 1]
    rest = iter(known)
    order = [next(rest) if dim in known else dim for dim in range(len(shape))]
    if order == sorted(order):
        return Layout(dims, shape, None)
    steps = contiguous_strides([shape[dim] for dim in order])
    return Layout(dims, shape, tuple(steps[order.index(dim)] for dim in range(len(shape))))


@remembered
def broadcast(*operands: Layout) -> Layout | None:
    """Each axis keeps the largest operand's split that is not broadcast, and the result follows
    the first operand of its shape in memory. None if the shapes clash."""
    ndim = max(len(each.shape) for each in operands)
    shape, dims = [1] * ndim, [None] * len(operands[0].dims)
    for each in operands:
        for dim, length in enumerate(each.shape, ndim - len(each.shape)):
            if length != 1:
                if shape[dim] not in (1, length):
                    return None
                shape[dim] = length
    for splits, own, _ in sorted(operands, key=lambda each: -math.prod(each.shape)):
        for axis, dim in enumerate(splits):
            if dim is not None and dims[axis] is None and own[dim] == shape[dim - len(own)]:
                dims[axis] = dim - len(own) + ndim
    strides = next((dense(x).strides for x in operands if list(x.shape) == shape), None)
    return Layout(tuple(dims), torch.Size(shape), strides)


class _Slice(NamedTuple):
    """A slice that can be hashed."""

    start: Any
    stop: Any
    step: Any


def frozen(value: Any) -> Any:
    """A call's arguments as a key. Raises TypeError for a tensor, whose value may change."""
    kind = type(value)
    if kind is int or value is None or value is Ellipsis:
        return value
    if kind is slice:
        return _Slice._make(frozen((value.start, value.stop, value.step)))
    if kind is tuple and _PLAIN.issuperset(map(type, value)):
        return value
    if isinstance(value, (tuple, list)):
        return tuple([frozen(each) for each in value])
    if kind is dict:
        return tuple([(key, frozen(each)) for key, each in value.items()])
    raise TypeError(kind)


def _thawed(value: Any) -> Any:
    if type(value) is _Slice:
        return slice(*value)
    return tuple(map(_thawed, value)) if type(value) is tuple else value


def _call(function: Any, twin: Tensor, args: Any, kwargs: Any) -> Any:
    return function(twin, *_thawed(args), **dict(_thawed(kwargs)))


@remembered
def rearranged(function: Any, layout: Layout, args: Any, kwargs: Any) -> Layout | list[Layout]:
    """Follows each split dim through a tensor that has a stride along that dim alone."""
    twins, dims = _call(function, twin_of(layout), args, kwargs), []
    for dim in layout.dims:
        places: set[Any] = {None}
        if dim is not None and (length := layout.shape[dim]) > 1:
            strides = tuple(3 * (each == dim) for each in range(len(layout.shape)))
            found = _call(function, twin_of(layout._replace(strides=strides)), args, kwargs)
            places = {_place_in(each, length) for each in specs.tensors_in([found])}
        dims.append(places.pop() if len(places) == 1 else None)
    if isinstance(twins, Tensor):
        return of_plain(twins, tuple(dims))
    return [of_plain(each, tuple(dims)) for each in twins]


def _place_in(probe: Tensor, length: int) -> int | None:
    pairs = list(zip(probe.shape, probe.stride(), strict=True))
    return pairs.index((length, 3)) if (length, 3) in pairs else None


@remembered
def expanded(function: Any, layout: Layout, args: Any, kwargs: Any) -> Layout:
    twin = _call(function, twin_of(layout), args, kwargs)
    skip, old = twin.dim() - len(layout.shape), layout.shape
    dims = [None if d is None or twin.size(d + skip) != old[d] else d + skip for d in layout.dims]
    return of_plain(twin, tuple(dims))


@remembered
def reshaped(
    function: Any, layout: Layout, args: Any, kwargs: Any, sizes: tuple[int, ...]
) -> tuple[Layout, bool]:
    """Also whether the result is a view. `sizes` has the number of ranks along each axis."""
    before = twin_of(layout)
    twin = _call(function, before, args, kwargs)
    dims = tuple(_place_after(layout, axis, twin.shape, n) for axis, n in enumerate(sizes))
    return of_plain(twin, dims), names.is_alias(twin, before)


def _place_after(layout: Layout, axis: int, shape: Any, num_ranks: int) -> int | None:
    """A split survives where the shards of the new shape start at the same elements."""
    dim, old = layout.dims[axis], layout.shape
    if dim is None or 0 in old or old[dim] == 1:
        return None
    before = math.prod(old[:dim])
    starts = [to for to, x in enumerate(shape) if x != 1 and math.prod(shape[:to]) == before]
    if not starts or shape[starts[0]] == old[dim]:
        return starts[0] if starts else None
    length, is_nested = shape[starts[0]], layout.dims.count(dim) > 1
    is_aligned = (
        chunk_rows(old[dim], num_ranks) * length == chunk_rows(length, num_ranks) * old[dim]
    )
    return starts[0] if is_aligned and not is_nested else None
