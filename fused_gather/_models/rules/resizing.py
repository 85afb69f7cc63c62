"""`interpolate`. It treats each dim alone, so torch does the whole ones and we do the split one."""

import math
from typing import Any

import torch
from torch import Tensor

from fused_gather._models.engine.grid import Grid
from fused_gather._models.rules import along, windows
from fused_gather._models.rules.windows import Window

_LINEAR = "linear", "bilinear", "trilinear"
_CUBIC_SLOPE = -0.75  # torch's


def interpolate(
    grid: Grid,
    function: Any,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    worked, options = list(range(2, input.dim())), (mode, align_corners, None, antialias)
    given = windows.for_each(scale_factor if size is None else size, len(worked))
    if (size is None) == (scale_factor is None) or len(given) != len(worked) or not worked:
        return NotImplemented
    if any([isinstance(each, Tensor) or each <= 0 for each in given]):
        return NotImplemented
    factors = dict(zip(worked, given, strict=True))
    sizes = factors if size is not None else {d: _scaled(input.size(d), factors[d]) for d in worked}
    is_by_factor = size is None and not recompute_scale_factor
    is_smooth = mode in (*_LINEAR, "bicubic") and input.dtype.is_floating_point
    if antialias or not (is_smooth or mode.startswith("nearest")):
        rest = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
        return along.on_last_dims(len(worked), grid, function, input, *rest)
    dims = windows.dims_for(input, worked, grid)
    if dims is None or any([each == 0 for each in sizes.values()]):
        return NotImplemented

    def source(dim: int, first: int, stop: int) -> tuple[int, int]:
        """With a margin for the taps, and for the ways in which torch rounds a scale."""
        length, count = input.size(dim), sizes[dim]
        margin = 3 + 2 * (length // count)
        low, high = first * length // count - margin, stop * length // count + margin
        return max(low, 0), min(high, length)

    def compute(piece: Tensor, found: dict[int, Window]) -> Tensor:
        if is_by_factor:
            scales = [1.0 if dim in found else float(factors[dim]) for dim in worked]
            piece = function(piece, None, scales, *options)
        else:
            lengths = [piece.size(dim) if dim in found else sizes[dim] for dim in worked]
            piece = function(piece, lengths, None, *options)
        for dim, window in found.items():
            ends = input.size(dim), sizes[dim], factors[dim] if is_by_factor else None
            piece = _resample(piece, dim, window, *ends, mode, bool(align_corners))
        return piece

    return windows.run(grid, input, dims, sizes, source, compute)


def _scaled(length: int, factor: float) -> int:
    """A whole factor keeps floats out of a symbolic length."""
    return length * int(factor) if factor == int(factor) else math.floor(length * factor)


def _resample(
    piece: Tensor,
    dim: int,
    window: Window,
    length: int,
    count: int,
    factor: float | None,
    mode: str,
    aligns: bool,
) -> Tensor:
    """This rank's rows of `count`, in torch's own arithmetic."""
    kind = torch.promote_types(piece.dtype, torch.float32)
    is_nearest = mode.startswith("nearest")
    of_places = torch.float32 if is_nearest else kind
    rows = (torch.arange(window.rows, device=piece.device) + window.first).to(of_places)
    if aligns:
        scale = torch.full_like(rows, length - 1) / torch.full_like(rows, max(count - 1, 1))
    elif factor is None:
        scale = torch.full_like(rows, length) / torch.full_like(rows, count)
    else:
        scale = torch.full_like(rows, 1 / factor)

    def pick(index: Tensor) -> Tensor:
        return piece.index_select(dim, index.clamp(0, length - 1) - window.low)

    if is_nearest:
        return pick(((rows + 0.5 * (mode != "nearest")) * scale).long())
    places = rows * scale if aligns else (rows + 0.5) * scale - 0.5
    places = places.clamp_min(0) if mode in _LINEAR else places
    below, part = places.floor().long(), places - places.floor()
    taps = {0: 1 - part, 1: part}
    if mode not in _LINEAR:
        taps = {at: _cubic((part - at).abs()) for at in range(-1, 3)}
    shape = [-1] + [1] * (piece.dim() - dim - 1)
    terms = [pick(below + at) * weight.view(shape) for at, weight in taps.items()]
    return sum(terms[1:], terms[0]).to(piece.dtype)


def _cubic(distance: Tensor) -> Tensor:
    near = ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance.square() + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * _CUBIC_SLOPE
    return torch.where(distance <= 1, near, far)
