"""Convolutions, on some rows of an image or on some of its channels."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused_gather._models.engine import choice, shards
from fused_gather._models.engine.grid import Dims, Grid, replaced
from fused_gather._models.engine.shards import SHARED
from fused_gather._models.rules import windows

_CHANNELS = 1


def convolve(
    grid: Grid,
    function: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if (shapes := _shapes(input, weight, stride, dilation, padding, 0)) is None:
        return NotImplemented
    if padding == "same" and any([x[1] != 1 for x in shapes.values()]):
        return NotImplemented
    pads, sizes = {}, {}
    for dim, (extent, step, before, _) in shapes.items():
        after = before
        if isinstance(padding, str):
            before, after = ((extent - 1) // 2, extent // 2) if padding == "same" else (0, 0)
        pads[dim], sizes[dim] = (
            (before, after),
            (input.size(dim) + before + after - extent) // step + 1,
        )
    if (plan := _plan(grid, input, weight, sizes, groups, False)) is None:
        return NotImplemented
    of_input, of_weights, dims = plan
    # A kernel of one row needs no other.
    cut = {d: x for d, x in sizes.items() if shapes[d][:2] != (1, 1) or pads[d] != (0, 0)}

    def source(dim: int, first: int, stop: int) -> tuple[int, int]:
        extent, step = shapes[dim][:2]
        return first * step - pads[dim][0], (stop - 1) * step + extent - pads[dim][0]

    cut |= {d: sizes[d] for d in dims if d in sizes and shards.may_be_empty(input, dims, d, grid)}
    piece = shards.take(input, of_input, grid)
    piece, found = windows.fetch(grid, piece, input, dims, cut, source, ("constant", 0.0))
    rest = [(0, 0) if dim in found else pads[dim] for dim in pads]
    if any([before != after for before, after in rest]):
        piece = F.pad(piece, [x for before, after in rest[::-1] for x in (0, after - before)])
    own, bias = _take_weights(weight, bias, of_weights, grid)
    groups = own.size(0) if _CHANNELS in of_input else groups
    result = function(piece, own, bias, stride, [each[0] for each in rest], dilation, groups)
    return windows.finish(grid, result, input, dims, cut, weight.size(0))


def convolve_transposed(
    grid: Grid,
    function: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    if (shapes := _shapes(input, weight, stride, dilation, padding, output_padding)) is None:
        return NotImplemented
    sizes = {d: (input.size(d) - 1) * x[1] - 2 * x[2] + x[0] + x[3] for d, x in shapes.items()}
    if (plan := _plan(grid, input, weight, sizes, groups, True)) is None:
        return NotImplemented
    of_input, of_weights, dims = plan

    def source(dim: int, first: int, stop: int) -> tuple[int, int]:
        """One row more at each end, in case the kernel is shorter than the stride."""
        extent, step, before, _ = shapes[dim]
        return (first + before - extent + 1) // step, (stop - 1 + before) // step + 2

    piece = shards.take(input, of_input, grid)
    piece, found = windows.fetch(grid, piece, input, dims, sizes, source, ("constant", 0.0))
    own, bias = _take_weights(weight, bias, of_weights, grid)
    groups = own.size(0) if _CHANNELS in of_input else groups
    pads = [[0 if dim in found else x[at] for dim, x in shapes.items()] for at in (2, 3)]
    result = function(piece, own, bias, stride, *pads, groups, dilation)
    for dim, (first, rows, low) in found.items():
        result = result.narrow(dim, first + shapes[dim][2] - low * shapes[dim][1], rows)
    return windows.finish(grid, result, input, dims, sizes, weight.size(0))


def _shapes(input: Tensor, weight: Tensor, *options: Any) -> dict[int, Any] | None:
    """For each spatial dim, the kernel's extent, the stride and the two paddings. None leaves the
    call, and so any error, to torch."""
    count = weight.dim() - 2
    is_named = isinstance(options[2], str)
    given = [windows.for_each(0 if isinstance(x, str) else x, count) for x in options]
    if input.dim() != weight.dim() or 0 in input.shape or any([len(x) != count for x in given]):
        return None
    if (
        min(given[0]) <= 0
        or min(given[2]) < 0
        or (is_named and options[2] not in ("same", "valid"))
    ):
        return None
    return {
        dim: (spread * (weight.size(dim) - 1) + 1, step, before, extra)
        for dim, step, spread, before, extra in zip(range(2, weight.dim()), *given, strict=True)
    }


def _plan(
    grid: Grid, input: Tensor, weight: Tensor, sizes: dict[int, int], groups: int, is_turned: bool
) -> tuple[Dims, Dims, Dims] | None:
    """The dims of the input, the weights and the result."""
    if any([each <= 0 for each in sizes.values()]):
        return None
    dims, held = choice.one_axis_each(shards.dims_of(input, grid)), shards.dims_of(weight, grid)
    is_depthwise = groups == input.size(1) == weight.size(0) and weight.size(1) == 1
    has_own_channels = is_depthwise or (groups == 1 and not is_turned)
    for axis in grid.axes:
        is_free = replaced(dims, axis, _CHANNELS).count(_CHANNELS) == 1
        by_channel = has_own_channels and is_free and weight.size(0) >= grid.size(axis) ** 2
        if dims[axis] == _CHANNELS:
            is_chosen = not (is_depthwise and by_channel)
        else:
            is_given = held[axis] is not None or (axis == 0 and grid.sequence is not None)
            is_chosen = dims[axis] is None and (is_given or _mixes_rows(input, weight, sizes))
        if is_chosen:
            dim = _choose_dim(input, weight, sizes, dims, by_channel and held[axis] == 0)
            dims = replaced(dims, axis, dim if choice.may_divide() else None)
    if dims == grid.unsplit:
        return None
    of_input = tuple([SHARED if d == _CHANNELS and not is_depthwise else d for d in dims])
    of_weights = tuple([0 if d == _CHANNELS else d if d is None else SHARED for d in dims])
    return of_input, of_weights, dims


def _mixes_rows(input: Tensor, weight: Tensor, sizes: dict[int, int]) -> bool:
    """One that only cuts patches out is not worth a split under `tensor_parallel`."""
    return weight.size(-1) == 1 or input.size(-1) // weight.size(-1) != sizes[input.dim() - 1]


def _choose_dim(
    input: Tensor, weight: Tensor, sizes: dict[int, int], taken: Dims, holds_channels: bool
) -> int | None:
    """A spatial dim, or else a large batch. A weight that is split by channels is gathered for
    that only if it is the smaller."""
    dim = choice.of_image({d: x for d, x in sizes.items() if d not in taken})
    if dim is None and 0 not in taken and len(input) >= choice.MANY_ROWS:
        dim = 0
    return _CHANNELS if holds_channels and (dim is None or input.numel() < weight.numel()) else dim


def _take_weights(weight: Tensor, bias: Tensor | None, dims: Dims, grid: Grid) -> Any:
    given = [weight] if bias is None else [weight, bias]
    return (*shards.take_all(given, [dims] * len(given), grid), None)[:2]
