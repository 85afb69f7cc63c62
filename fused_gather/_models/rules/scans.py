"""A scan runs on the whole sequence of this rank's heads, between one exchange in and one out.

These take the kernel as an argument. It sees only plain tensors, and so may be of any library.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_gather._collectives.all_to_all import all_to_all_unpad
from fused_gather._models.engine import shards
from fused_gather._models.engine.grid import Dims, Grid
from fused_gather._models.engine.shards import SHARED
from fused_gather._models.rules import windows
from fused_gather._torch import names

# `causal_conv1d` takes channels that lie last in memory only in multiples of this.
_CHANNEL_MULTIPLE = 8


class Scan(NamedTuple):
    """What a kernel's arguments are."""

    positional: str
    # The operand that has all heads, and whose shape the first result has.
    main: str
    # The dim of heads in each operand that has one. Some have fewer, each for a group of heads.
    heads: dict[str, int]
    of_results: tuple[int, ...]
    # The operand to which it writes.
    written: str | None = None


def call(kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The scope would take this rank's tensors for whole ones."""
    with names.DisableTorchFunction():
        return kernel(*args, **kwargs)


def run(grid: Grid, scan: Scan, kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    order = scan.positional.split()[: len(args)]
    given = dict(zip(order, args, strict=False)) | kwargs
    tensors = {name: each for name, each in given.items() if isinstance(each, Tensor)}
    held = [shards.dims_of(each, grid) for each in tensors.values()]
    axes = [axis for axis in grid.axes if any([dims[axis] is not None for dims in held])]
    if grid.weights is not None and grid.axes[-1] not in axes:
        axes.append(grid.axes[-1])
    if not axes or any([isinstance(each, Tensor) for each in args[len(order) :]]):
        return NotImplemented
    main = tensors[scan.main]
    heads = main.size(scan.heads[scan.main])

    def along(dim: Any) -> Dims:
        return tuple([dim if axis in axes else None for axis in grid.axes])

    own = _take_heads(grid, scan, tensors, heads, axes, along)
    count = own[scan.main].size(scan.heads[scan.main])
    # Kernels refuse a rank with no head, which must still take part in the backward pass.
    used = own if count > 0 else {n: _one_head(x, scan.heads.get(n)) for n, x in own.items()}
    given |= used
    options = {name: given[name] for name in kwargs}
    results = call(kernel, [*[given[name] for name in order], *args[len(order) :]], options)

    def join(piece: Any, dim: int) -> Any:
        if piece is None:
            return None
        piece = piece if count > 0 else piece.narrow(dim, 0, 0)
        return shards.join(piece, along(dim), [heads] * len(grid.axes), grid)

    if scan.written is not None:
        state = join(used[scan.written], scan.heads[scan.written])
        with torch.no_grad():  # a kernel leaves no sign that autograd could see
            grid.scope.dispatch(Tensor.copy_, (tensors[scan.written], state), {})
    listed = [results] if isinstance(results, Tensor) else results
    found = [join(each, dim) for each, dim in zip(listed, scan.of_results, strict=False)]
    if (dims := shards.dims_of(main, grid)) != grid.unsplit:
        piece = shards.take(found[0], dims, grid)
        found[0] = shards.join(piece, dims, shards.lengths_of(main, dims), grid)
    return found[0] if isinstance(results, Tensor) else tuple(found)


def _take_heads(
    grid: Grid, scan: Scan, tensors: dict[str, Tensor], heads: int, axes: list[int], along: Any
) -> dict[str, Tensor]:
    num_ranks = math.prod([grid.size(axis) for axis in axes])
    counts = {n: x.size(scan.heads[n]) for n, x in tensors.items() if n in scan.heads}
    # The ranks get whole groups of heads if they can.
    units = min(counts.values())
    units = units if units % num_ranks == 0 else heads
    by_units = [name for name in counts if counts[name] % units == 0]
    own = _exchange_together(grid, scan, {x: tensors[x] for x in by_units}, units, axes)
    count, first = heads, 0
    for axis in axes:
        count, start = grid.extent(axis, count)
        first = first + start
    for name, each in tensors.items():
        if name in own:
            continue
        if name in by_units:
            own[name] = shards.take(each, along(scan.heads[name]), grid)
            continue
        own[name] = shards.take(each, along(SHARED), grid)
        if counts.get(name, 1) > 1:  # each head gets a copy of its group's
            groups = (torch.arange(count, device=each.device) + first) // (heads // counts[name])
            own[name] = own[name].index_select(scan.heads[name], groups)
    return own


def _exchange_together(
    grid: Grid, scan: Scan, tensors: dict[str, Tensor], units: int, axes: list[int]
) -> dict[str, Tensor]:
    """Those of [batch, positions, heads, ...] share an all-to-all for each dtype."""
    wanted = tuple([1 if axis == axes[0] else None for axis in grid.axes])
    found = {
        name: each
        for name, each in tensors.items()
        if len(axes) == 1 and scan.heads[name] == 2 and shards.dims_of(each, grid) == wanted
    }
    own = {}
    for dtype in dict.fromkeys([each.dtype for each in found.values()]):
        alike = {name: each for name, each in found.items() if each.dtype == dtype}
        pieces = [shards.take(each, wanted, grid) for each in alike.values()]
        widths = [math.prod(each.shape[2:]) // units for each in pieces]
        flat = [
            x.reshape(*x.shape[:2], units, width) for x, width in zip(pieces, widths, strict=True)
        ]
        size = next(iter(alike.values())).size(1)
        arrived = all_to_all_unpad(torch.cat(flat, 3), 1, size, 2, grid.groups[axes[0]])
        for (name, each), piece in zip(alike.items(), arrived.split(widths, 3), strict=True):
            count = piece.size(2) * (each.size(2) // units)
            own[name] = piece.reshape(*piece.shape[:2], count, *each.shape[3:]).contiguous()
    return own


def _one_head(piece: Tensor, dim: int | None) -> Tensor:
    if dim is None or piece.size(dim) > 0:
        return piece
    return F.pad(piece, [0, 0] * (piece.dim() - 1 - dim) + [0, 1])


def convolve(
    grid: Grid,
    kernel: Callable[..., Any],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *rest: Any,
    **kwargs: Any,
) -> Any:
    """A causal, depthwise one of [batch, channels, positions]. It takes them as they are split."""
    dims = windows.dims_for(input, [2], grid)
    if dims is None or rest or 0 in dims:
        return NotImplemented
    reach, sizes = (weight.size(-1) - 1) * kwargs.get("dilation", 1), {2: input.size(2)}

    def source(_: int, first: int, stop: int) -> tuple[int, int]:
        return max(first - reach, 0), stop

    piece = shards.take(input, dims, grid)
    piece, found = windows.fetch(grid, piece, input, dims, sizes, source, ("constant", 0.0))
    wanted = tuple([0 if dim == 1 else dim if dim is None else SHARED for dim in dims])
    given = [weight] if bias is None else [weight, bias]
    weights, channels = shards.take_all(given, [wanted] * len(given), grid), piece.size(1)
    options = {k: shards.whole(x, grid) if isinstance(x, Tensor) else x for k, x in kwargs.items()}
    if (documents := options.get("seq_idx")) is not None:  # it then needs the channels last
        tail = -channels % _CHANNEL_MULTIPLE
        piece = F.pad(piece.mT, (0, tail)).contiguous().mT
        weights = [F.pad(each, [0, 0] * (each.dim() - 1) + [0, tail]) for each in weights]
        if found:
            options["seq_idx"] = documents.narrow(1, found[2].low, piece.size(2)).contiguous()
    result = call(kernel, [piece, *weights], options)[:, :channels]
    for first, rows, low in found.values():
        result = result.narrow(2, first - low, rows)
    return windows.finish(grid, result, input, dims, sizes)
