"""Functions of which each row of the result reads a few rows of the input: pads, pools and shifts.

A rank computes its shard of the result, and fetches the rows that this needs. So a shard may be
thinner than a window.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_gather._chunk import chunk_rows, shard_extent
from fused_gather._collectives import halos
from fused_gather._models.engine import choice, shards
from fused_gather._models.engine.grid import Dims, Grid, from_start
from fused_gather._models.rules import along


class Window(NamedTuple):
    """A rank's rows of the result along one dim, and the first row of the input that it has."""

    first: int
    rows: int
    low: int


def run(
    grid: Grid,
    input: Tensor,
    dims: Dims,
    sizes: dict[int, int],
    source: Callable[[int, int, int], tuple[int, int]],
    compute: Callable[[Tensor, dict[int, Window]], Tensor],
    padding: tuple[str, float] = ("constant", 0.0),
) -> Tensor:
    """`sizes` has the result's length along the dims that have windows. `source(dim, first, stop)`
    gives the range of the input for that range of the result."""
    piece, windows = fetch(
        grid, shards.take(input, dims, grid), input, dims, sizes, source, padding
    )
    return finish(grid, compute(piece, windows), input, dims, sizes)


def fetch(
    grid: Grid, piece: Tensor, like: Tensor, dims: Dims, sizes: Any, source: Any, padding: Any
) -> tuple[Tensor, dict[int, Window]]:
    windows = {}
    for axis in grid.axes:
        dim: Any = dims[axis]
        if dim not in sizes:
            continue
        bounds: list[int] = []
        for rank in range(grid.size(axis)):
            rows, first = shard_extent(sizes[dim], grid.size(axis), rank)
            if rows == 0:  # it computes a row and drops it, since kernels refuse an empty image
                rows, first = 1, sizes[dim] - 1
            bounds += source(dim, first, first + rows)
            if rank == grid.rank([axis]):
                windows[dim] = Window(first, rows, bounds[-2])
        mode, value = padding
        piece = halos.fetch(piece, dim, like.shape[dim], bounds, mode, value, grid.groups[axis])
    return piece, windows


def finish(
    grid: Grid,
    result: Tensor,
    like: Tensor,
    dims: Dims,
    sizes: dict[int, int],
    channels: Any = None,
) -> Tensor:
    for axis in grid.axes:
        if dims[axis] in sizes and grid.extent(axis, sizes[dims[axis]])[0] == 0:
            result = result.narrow(dims[axis], 0, 0)
    known = sizes if channels is None else {1: channels, **sizes}
    lengths = [dim if dim is None else known.get(dim, like.size(dim)) for dim in dims]
    return shards.join(result, dims, lengths, grid)


def dims_for(input: Tensor, worked: Sequence[int], grid: Grid) -> Dims | None:
    """None unless a split is left. Kernels for images refuse a shard with no channel."""
    have = shards.dims_of(input, grid)
    if 0 in input.shape or (not choice.may_divide() and any([dim in worked for dim in have])):
        return None
    dims = choice.one_axis_each(have)
    is_bad = [
        d is None or (d not in worked and shards.may_be_empty(input, dims, d, grid)) for d in dims
    ]
    dims = tuple([None if bad else dim for dim, bad in zip(dims, is_bad, strict=True)])
    return None if dims == grid.unsplit else dims


def for_each(value: Any, count: int) -> list[int]:
    """An argument that is one number, or one for each dim."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * count if len(values) == 1 else values


def pad(
    grid: Grid, function: Any, input: Tensor, pad: Any, mode: str = "constant", value: Any = None
) -> Any:
    if len(pad) % 2 or len(pad) > 2 * input.dim() or any([isinstance(x, Tensor) for x in pad]):
        return NotImplemented
    widths = {input.dim() - 1 - at: pad[2 * at : 2 * at + 2] for at in range(len(pad) // 2)}
    sizes = {d: input.size(d) + x[0] + x[1] for d, x in widths.items() if x[0] != 0 or x[1] != 0}
    dims = shards.dims_of(input, grid)
    if mode != "constant" or any([dim in sizes for dim in dims]):
        dims = dims_for(input, list(sizes), grid)  # type: ignore[assignment]
    if dims is None or dims == grid.unsplit or any([each <= 0 for each in sizes.values()]):
        return NotImplemented
    for dim in sizes:
        if dim in dims and not _can_pad(widths[dim], input.size(dim), mode):
            return NotImplemented

    def source(dim: int, first: int, stop: int) -> tuple[int, int]:
        return first - widths[dim][0], stop - widths[dim][0]

    def compute(piece: Tensor, windows: dict[int, Window]) -> Tensor:
        rest = [0 if dim in windows else each for dim in widths for each in widths[dim]]
        is_done = len(windows) > 0 and len(windows) == len(sizes) and mode == "constant"
        return piece if is_done else function(piece, rest, mode, value)

    return run(grid, input, dims, sizes, source, compute, (mode, value or 0.0))


def _can_pad(widths: Sequence[int], size: int, mode: str) -> bool:
    """Torch refuses the rest, or crops before it pads."""
    if mode == "constant":
        return bool(size + min(widths[0], 0) + min(widths[1], 0) > 0)
    is_known = mode in ("reflect", "replicate", "circular") and min(widths) >= 0
    most = size if mode == "circular" else size - 1
    return is_known and (mode == "replicate" or bool(max(widths) <= most))


def roll(grid: Grid, function: Any, input: Tensor, shifts: Any, dims: Any = ()) -> Any:
    listed, shifts = for_each(dims, 1), for_each(shifts, 1)
    is_valid = len(listed) == len(shifts) and all([-input.dim() <= x < input.dim() for x in listed])
    if not is_valid:
        return NotImplemented
    by = {from_start(dim, input.dim()): x for dim, x in zip(listed, shifts, strict=True)}
    split = dims_for(input, list(by), grid) if len(by) == len(shifts) > 0 else None
    if split is None:
        return NotImplemented

    def compute(piece: Tensor, windows: dict[int, Window]) -> Tensor:
        rest = [dim for dim in by if dim not in windows]
        return torch.roll(piece, [by[dim] for dim in rest], rest) if rest else piece

    def source(dim: int, first: int, stop: int) -> tuple[int, int]:
        return first - by[dim], stop - by[dim]

    sizes = {dim: input.size(dim) for dim in by}
    return run(grid, input, split, sizes, source, compute, ("circular", 0.0))


_POOL_OPTIONS = {
    True: ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"),
    False: ("kernel_size", "stride", "padding", "ceil_mode"),
}


def pool(
    count: int, is_max: bool, grid: Grid, function: Any, input: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    """Each rank starts at a multiple of the stride, and leaves the edges to torch's own call."""
    given = dict(zip(_POOL_OPTIONS[is_max], args, strict=False)) | kwargs
    worked = list(range(input.dim() - count, input.dim()))
    dims = dims_for(input, worked, grid) if input.dim() > count else None
    if dims is None or given.get("return_indices") or "kernel_size" not in given:
        return NotImplemented
    kernel, is_ceil = given["kernel_size"], given.get("ceil_mode", False)
    options = (
        kernel,
        given.get("stride") or kernel,
        given.get("padding", 0),
        given.get("dilation", 1),
    )
    shapes, sizes = {}, {}
    for dim, *each in zip(worked, *[for_each(x, count) for x in options], strict=False):
        length, stride, padding, dilation = each
        extent, size = dilation * (length - 1) + 1, input.size(dim)
        if stride <= 0 or size < extent:
            return NotImplemented
        last = (size + 2 * padding - extent + (stride - 1 if is_ceil else 0)) // stride
        sizes[dim] = last if is_ceil and last * stride >= size + padding else last + 1
        shapes[dim] = extent, stride, padding

    def source(dim: int, first: int, stop: int) -> tuple[int, int]:
        extent, stride, padding = shapes[dim]
        before = chunk_rows(extent, stride) if padding or is_ceil else 0
        return max(first - before, 0) * stride, min((stop - 1) * stride + extent, input.size(dim))

    def compute(piece: Tensor, windows: dict[int, Window]) -> Tensor:
        result = function(piece, *args, **kwargs)
        for dim, (first, rows, low) in windows.items():
            result = result.narrow(dim, first - low // shapes[dim][1], rows)
        return result

    return run(grid, input, dims, sizes, source, compute) if len(sizes) == count else NotImplemented


def adaptive_mean(count: int, grid: Grid, function: Any, input: Tensor, output_size: Any) -> Any:
    if input.dim() > count and for_each(output_size, count) == [1] * count:
        worked = list(range(input.dim() - count, input.dim()))
        return along.along(0, None, grid, torch.mean, input, worked, keepdim=True)
    return along.on_last_dims(count, grid, function, input, output_size)


def shuffle(grid: Grid, function: Any, input: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`pixel_shuffle` and its inverse."""
    factor, worked = (*args, *kwargs.values())[0], [input.dim() - 2, input.dim() - 1]
    dims = dims_for(input, worked, grid) if input.dim() >= 3 and factor > 0 else None
    if dims is None or input.dim() - 3 in dims:
        return NotImplemented
    up, down = (factor, 1) if function is F.pixel_shuffle else (1, factor)
    if any([input.size(dim) % down != 0 for dim in worked]):
        return NotImplemented

    def source(dim: int, first: int, stop: int) -> tuple[int, int]:
        return first // up * down, chunk_rows(stop, up) * down

    def compute(piece: Tensor, windows: dict[int, Window]) -> Tensor:
        result = function(piece, factor)
        for dim, (first, rows, _) in windows.items():
            result = result.narrow(dim, first % up, rows)
        return result

    return run(grid, input, dims, {d: input.size(d) * up // down for d in worked}, source, compute)
