"""Functions that treat each element alone, with broadcasting."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._collectives.own_draws import own_mask
from fused_gather._dtensor import specs
from fused_gather._models.engine import aliases, layouts, refused_writes, shards, split
from fused_gather._models.engine.grid import Dims, Grid
from fused_gather._models.engine.layouts import Layout
from fused_gather._models.engine.shards import SHARED
from fused_gather._models.engine.split import Split
from fused_gather._torch import names


def apply(grid: Grid, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs and kwargs.get("inplace"):
        return write(grid, function, *args, **kwargs)
    if kwargs and kwargs.get("requires_grad"):  # a new leaf, whose gradient the user reads
        return NotImplemented
    first = args[0]
    if type(first) is not Split and grid.uses_dtensor():
        return _by_dtensor(grid, function, specs.tensors_in([args, kwargs]), args, kwargs)
    layout = layout_of_result(grid, args, kwargs)
    if layout is None:
        return NotImplemented
    result = _on_pieces(grid, function, layout, args, kwargs)
    if type(first) is Split and result is first.shard:  # a cast to its own dtype
        return first
    if layout.dims == grid.unsplit:
        return result
    if kwargs and (order := kwargs.get("memory_format")) not in (None, torch.preserve_format):
        twin = torch.empty(layout.shape, device="meta", memory_format=order)
        layout = layouts.of_plain(twin, layout.dims)
    return split.wrap(result, layout, grid)


def apply_unless_traced(grid: Grid, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function whose derivative is plain zeros, which a DTensor cannot take."""
    return NotImplemented if grid.uses_dtensor() else apply(grid, function, *args, **kwargs)


def _by_dtensor(grid: Grid, function: Any, tensors: list[Tensor], args: Any, kwargs: Any) -> Any:
    for each in tensors:
        if shards.is_split(each):
            return shards.by_dtensor(grid, function, args, kwargs)
    return NotImplemented


def layout_of_result(grid: Grid, args: Any, kwargs: Any) -> Layout | None:
    found = []
    for each in (*args, *kwargs.values()) if kwargs else args:
        if type(each) is Split and each.grid is grid:
            found.append(each.form)
        elif isinstance(each, Tensor):
            found.append(shards.layout_of(each, grid))
    return layouts.broadcast(*found)


def _on_pieces(grid: Grid, function: Any, layout: Layout, args: Any, kwargs: Any) -> Any:
    pieces = []
    for each in (*args, *kwargs.values()) if kwargs else args:
        if type(each) is Split and each.dims == layout.dims and each.shape == layout.shape:
            each = split.shard_of(each)
        elif isinstance(each, Tensor):
            each = shards.take(each, wanted_of(each.shape, layout), grid)
        pieces.append(each)
    if not kwargs:
        return function(*pieces)
    return function(*pieces[: len(args)], **dict(zip(kwargs, pieces[len(args) :], strict=True)))


@layouts.remembered
def wanted_of(own: torch.Size, layout: Layout) -> Dims:
    skip, shape = len(layout.shape) - len(own), layout.shape
    return tuple(
        d if d is None else d - skip if d >= skip and own[d - skip] == shape[d] else SHARED
        for d in layout.dims
    )


def write(grid: Grid, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The same in place."""
    target = args[0]
    if type(target) is not Split:
        return write_otherwise(grid, function, *args, **kwargs)
    layout = layout_of_result(grid, args, kwargs)
    if layout is None or layout.shape != target.shape:
        return NotImplemented
    check_leaf(target)
    _on_pieces(grid, function, target.form, args, kwargs)
    aliases.note_write(target)
    return target


def check_leaf(target: Split) -> None:
    if not target.is_linked and torch.is_grad_enabled():
        with names.DisableTorchFunction():
            if target.requires_grad and target.is_leaf:
                raise RuntimeError(
                    "a split tensor that is a leaf and requires a gradient is written in place; "
                    "write to a clone(), or under torch.no_grad()"
                )


def write_otherwise(grid: Grid, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Any function that writes to its first argument, or to `out`."""
    targets = specs.dtensors_in(kwargs["out"] if kwargs.get("out") is not None else args[:1])
    if not targets or any([type(each) is Split for each in targets]):
        return NotImplemented
    for each in targets:
        refused_writes.check_write(function, each)
    return shards.by_dtensor(grid, function, args, kwargs)


def where(grid: Grid, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    has_values = len(args) + len(kwargs) == 3
    return apply(grid, function, *args, **kwargs) if has_values else NotImplemented


def cast(grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`to` and its kin. Another tensor only lends its dtype and its device."""
    if function is Tensor.to and len(args) == 1 and isinstance(args[0], torch.dtype) and not kwargs:
        return tensor if args[0] == tensor.dtype else apply(grid, function, tensor, *args)
    if args and isinstance(args[0], Tensor):
        function, args = Tensor.to, (args[0].device, args[0].dtype, *args[1:])
    if not isinstance(tensor, DTensor):
        return function(tensor, *args, **kwargs)
    for each in (*args, *kwargs.values()):
        is_device = isinstance(each, (str, torch.device))
        if isinstance(each, Tensor) or (
            is_device and torch.device(each).type != tensor.device.type
        ):
            return NotImplemented  # the group may not serve that device
    return apply(grid, function, tensor, *args, **kwargs)


def retype(grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`type`, which also tells the type, and takes one that names a device."""
    dtype = args[0] if args else kwargs.get("dtype")
    if dtype is None:
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).type()
    return (
        cast(grid, Tensor.to, tensor, dtype) if isinstance(dtype, torch.dtype) else NotImplemented
    )


def to_host(grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return tensor if tensor.device.type == "cpu" and not (args or kwargs) else NotImplemented


def make_new(grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`new_zeros` and its kin. A result with the same length along a split dim is split too, since
    the model is about to fill it from such tensors."""
    if specs.dtensors_in(args, kwargs):
        return NotImplemented
    like = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    is_listed = len(args) > 0 and isinstance(args[0], (tuple, list))
    shape, rest = (list(args[0]), args[1:]) if is_listed else (list(args), ())
    if function is Tensor.new_tensor or len(shape) != tensor.dim() or set(kwargs) - {"dtype"}:
        return function(like, *args, **kwargs)
    if type(tensor) is not Split or specs.tensors_in(shape):
        is_activation = shards.is_split(tensor) and not isinstance(tensor, torch.nn.Parameter)
        if is_activation and not specs.tensors_in(args):
            return shards.by_dtensor(grid, function, (tensor, *args), kwargs)
        return function(like, *args, **kwargs)
    dims = tuple(d if d is not None and shape[d] == tensor.size(d) else None for d in tensor.dims)
    for axis, dim in enumerate(dims):
        if dim is not None:
            shape[dim] = grid.extent(axis, shape[dim])[0]
    piece = function(like, shape, *rest, **kwargs)
    return shards.join(piece, dims, shards.lengths_of(tensor, dims), grid)


def draw_into(grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`uniform_` and its kin, which read none of the old values."""
    if type(tensor) is not Split or specs.tensors_in([args, kwargs]):
        return write_otherwise(grid, function, tensor, *args, **kwargs)
    return write(grid, Tensor.copy_, tensor, function(_empty_whole(tensor), *args, **kwargs))


def draw_like(grid: Grid, function: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Each rank draws for the whole, so the generators stay in step."""
    if grid.uses_dtensor() or type(tensor) is not Split:
        return _by_dtensor(grid, function, [tensor], (tensor, *args), kwargs)
    layout = layouts.dense(tensor.form)
    drawn = function(_empty_whole(tensor), *args, **kwargs)
    if drawn.requires_grad or drawn.device != tensor.device:
        return drawn
    piece = shards.take(drawn, layout.dims, grid).clone()
    return split.wrap(piece, layouts.of_plain(drawn, layout.dims), grid)


def _empty_whole(tensor: Split) -> Tensor:
    """In the order of dims in which the unsplit model would draw."""
    _, shape, strides = layouts.dense(tensor.form)
    return tensor.shard.detach().new_empty_strided(
        shape, strides or layouts.contiguous_strides(shape)
    )


def dropout(
    grid: Grid, _: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if not 0 <= p <= 1 or not shards.is_split(input):
        return NotImplemented
    if p == 0 or not training:
        return input
    if grid.uses_dtensor() or type(input) is not Split:
        return shards.by_dtensor(grid, F.dropout, (input, p, True, inplace), {})
    shard = split.shard_of(input)
    if p == 1:
        kept = torch.zeros_like(shard, dtype=torch.bool)
    elif _has_own_mask(input):
        kept = own_mask(shard.detach(), 1 - p, _rank_of_shard(input.dims, grid))
    else:
        drawn = _empty_whole(input).bernoulli_(1 - p)
        kept = shards.take(drawn, input.dims, grid).bool()
    scale = 1 / (1 - p) if p < 1 else 0.0
    if not inplace:
        result = shard * kept * scale
        return split.wrap(result, layouts.dense(input.form), grid)
    check_leaf(input)
    shard.mul_(kept).mul_(scale)
    aliases.note_write(input)
    return input


def drop_channels(
    grid: Grid, _: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    return input if p == 0 or not training else NotImplemented


def _has_own_mask(tensor: Split) -> bool:
    """The whole mask is what the unsplit model draws, but too large for a GPU."""
    return tensor.shard.is_cuda


def _rank_of_shard(dims: Dims, grid: Grid) -> int:
    """Ranks that hold the same shard must draw the same."""
    return grid.rank([axis for axis in grid.axes if dims[axis] is not None])
