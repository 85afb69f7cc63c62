"""Between the tensors that a split model's code sees, and the plain shards that rules compute on.

A plain tensor in the model's code is whole, and it and its gradient are the same on all ranks. A
split one is a `Split` in eager mode and an ordinary DTensor in a trace. So is a split weight.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from fused_gather._chunk import has_shard_under
from fused_gather._collectives.all_reduce import broadcast_gradients, sum_gradients, whole_of_terms
from fused_gather._collectives.all_to_all import all_to_all_unpad
from fused_gather._collectives.gather import gather_unpad, take_shard
from fused_gather._dtensor import second_derivatives, specs
from fused_gather._dtensor.ops import fallback
from fused_gather._dtensor.specs import map_tensors
from fused_gather._models.engine import aliases, gradients, layouts, split, sums
from fused_gather._models.engine.grid import Dims, Grid, fixed, placements_of, replaced
from fused_gather._models.engine.layouts import Layout
from fused_gather._models.engine.split import Split
from fused_gather._torch import names

# In place of a dim: each rank takes all of the tensor for its own part of a computation, so the
# ranks' gradients add up. None is for a computation that they all do alike.
SHARED = "shared"
# How often a rule had to gather.
gathers = types.SimpleNamespace(count=0)


def dims_of(tensor: Tensor, grid: Grid) -> Dims:
    if type(tensor) is Split:
        if tensor.grid is not grid and tensor.grid.groups != grid.groups:
            raise ValueError(
                f"a tensor of {list(tensor.shape)} from a model that is split over other ranks "
                "meets this model's; pass its full_tensor()"
            )
        return tensor.dims
    if not isinstance(tensor, DTensor):
        return grid.unsplit
    dims: Dims = ()
    for each in tensor.placements:
        dims += (fixed(each.dim) % tensor.dim() if isinstance(each, Shard) else None,)
    if len(dims) == len(grid.unsplit):
        return dims
    return (None, *dims) if tensor.device_mesh == grid.weights else (*dims, None)


def layout_of(tensor: Tensor, grid: Grid) -> Layout:
    dims = dims_of(tensor, grid)
    return tensor.form if type(tensor) is Split else layouts.of_plain(tensor, dims)


def is_split(tensor: Tensor) -> bool:
    if type(tensor) is Split:
        return tensor.dims != tensor.grid.unsplit
    for each in tensor.placements if isinstance(tensor, DTensor) else ():
        if not isinstance(each, Replicate):
            return True
    return False


def local(tensor: Tensor) -> Tensor:
    """The shard that `dims_of` describes."""
    if type(tensor) is Split:
        return split.shard_of(tensor)
    if not isinstance(tensor, DTensor):
        return tensor
    placements = tensor.placements
    for each in placements:
        if not isinstance(each, (Shard, Replicate)):
            known = [p if isinstance(p, Shard) else Replicate() for p in placements]
            return tensor.redistribute(placements=known).to_local()
    if torch.compiler.is_compiling() or not isinstance(tensor, nn.Parameter):
        return tensor.to_local()
    is_recorded = torch.is_grad_enabled() and tensor.requires_grad
    return _OfWeight.apply(tensor) if is_recorded else tensor._local_tensor


class _OfWeight(torch.autograd.Function):
    """`to_local()`, whose backward pass would describe each weight anew in each step."""

    @staticmethod
    def forward(ctx: Any, weight: DTensor) -> Tensor:
        ctx.spec = weight._spec
        return weight._local_tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> DTensor:
        spec, grad = ctx.spec, grad.contiguous()
        strides = tuple(layouts.contiguous_strides(spec.shape))
        if spec.stride == strides and not second_derivatives.is_recorded(grad):
            return DTensor(grad, spec, requires_grad=False)
        described: Any = {"shape": spec.shape, "stride": strides, "run_check": False}
        result = DTensor.from_local(grad, spec.mesh, spec.placements, **described)
        second_derivatives.keep_graph(result.grad_fn)
        return result


def take(tensor: Tensor, wanted: Dims, grid: Grid) -> Tensor:
    """This rank's plain piece, if the axes split those dims."""
    if type(tensor) is Split and tensor.dims == wanted and tensor.grid is grid:
        return split.shard_of(tensor)
    if type(tensor) is Tensor and not tensor.requires_grad and not torch.compiler.is_compiling():
        return _cut(tensor, wanted, grid)
    return take_all((tensor,), (wanted,), grid)[0]


def _cut(whole: Tensor, wanted: Dims, grid: Grid) -> Tensor:
    """For a constant, such as a table of positions."""
    for axis, dim in enumerate(wanted):
        if type(dim) is int:
            rows, start = grid.extent(axis, whole.size(dim))
            whole = whole.narrow(dim, start, rows)
    return whole


def take_all(
    tensors: Sequence[Tensor], wanted: Sequence[Dims], grid: Grid, in_place: bool = False
) -> list[Tensor]:
    """Their gradients share collectives. `in_place` is for gradients that nothing else holds."""
    pieces: list[Tensor] = []
    summed: list[tuple[int, int]] = []
    is_recorded = torch.is_grad_enabled()
    for tensor, dims in zip(tensors, wanted, strict=True):
        # The usual weight under `context_parallel`.
        is_replica = type(tensor) is nn.Parameter and grid.weights is None and dims[0] == SHARED
        if is_replica and is_recorded and (term := sums.in_block(tensor, local, grid)) is not None:
            pieces.append(term)
            continue
        have, piece = dims_of(tensor, grid), None
        if is_recorded and grid.sequence is not None and have[0] is None:
            piece = _of_replica(tensor, dims[0], grid, in_place)
        # The axes along which its gradient is yet to be seen to.
        axes = grid.axes if piece is None else grid.axes[1:]
        piece = local(tensor) if piece is None else piece
        if is_recorded and axes and None in dims and gradients.is_weight(tensor):
            for axis in axes:
                if dims[axis] is None and have[axis] is None:
                    (piece,) = broadcast_gradients([piece], grid.groups[axis], in_place)
        if have != dims:
            is_moved = False
            for axis in grid.axes:
                if have[axis] is None and dims[axis] == SHARED:
                    summed += [(axis, len(pieces))] if axis in axes else []
                elif have[axis] != dims[axis]:
                    is_moved = True
            piece = move(piece, have, dims, tensor.shape, grid) if is_moved else piece
        pieces.append(piece)
    for axis in grid.axes if is_recorded and summed else ():
        if chosen := [index for each, index in summed if each == axis]:
            found = sum_gradients([pieces[x] for x in chosen], grid.groups[axis], in_place)
            for index, piece in zip(chosen, found, strict=True):
                pieces[index] = piece
    return pieces


def _of_replica(weight: Tensor, use: Any, grid: Grid, in_place: bool) -> Tensor | None:
    """A weight that `context_parallel`'s ranks all hold, if sums.py sees to its gradient."""
    if use not in (None, SHARED) or not gradients.is_weight(weight):
        return None
    if use == SHARED:
        return sums.term_of(weight, local, grid, in_place)
    if sums.is_averaged(weight):
        return local(weight)
    term = sums.in_block(weight, local, grid)
    return None if term is None else whole_of_terms(term, grid.rank([0]) == 0)


def whole(tensor: Tensor, grid: Grid) -> Tensor:
    return take(tensor, grid.unsplit, grid)


def move(piece: Tensor, have: Dims, wanted: Dims, shape: Sequence[int], grid: Grid) -> Tensor:
    """From one way to split a tensor of that shape to another."""
    for axis in reversed(grid.axes):
        dim, goal, name = have[axis], wanted[axis], grid.groups[axis]
        # The inner axis lets go of a dim while the outer one changes its split of it.
        is_outer_busy = axis == 1 and have[0] != (wanted[0] if wanted[0] != SHARED else None)
        if dim is None or (dim == goal and not (is_outer_busy and dim in (have[0], wanted[0]))):
            continue
        length = grid.extent(0, shape[dim])[0] if axis == 1 and have[0] == dim else shape[dim]
        if type(goal) is int and not is_outer_busy:
            piece = all_to_all_unpad(piece, dim, length, goal, name)
            have = replaced(have, axis, goal)
        else:
            piece = gather_unpad(
                piece, dim, length, name, grad="sum" if goal == SHARED else "slice"
            )
            have = replaced(have, axis, None)
    for axis in grid.axes:
        if have[axis] is None and type(goal := wanted[axis]) is int:
            if piece.requires_grad or torch.compiler.is_compiling():
                piece = take_shard(piece, goal, grid.groups[axis])
            else:
                piece = _cut(piece, replaced(grid.unsplit, axis, goal), grid)
    return piece


def shared(dims: Dims) -> Dims:
    """For an operand that each shard meets whole."""
    return tuple([None if dim is None else SHARED for dim in dims])


def may_be_empty(tensor: Tensor, dims: Dims, dim: int, grid: Grid) -> bool:
    """Whether some rank would hold none of that dim, which many kernels refuse."""
    return has_shard_under(1, tensor.size(dim), [grid.size(x) for x in grid.axes if dims[x] == dim])


def lengths_of(tensor: Tensor, dims: Dims) -> list[Any]:
    return [None if dim is None else tensor.size(dim) for dim in dims]


def whole_shape(piece: Tensor, dims: Dims, lengths: Sequence[Any]) -> torch.Size:
    shape = list(piece.shape)
    for axis, dim in enumerate(dims):
        if dim is not None:
            shape[dim] = lengths[axis]
    return torch.Size(shape)


def shape_of_shard(layout: Layout, grid: Grid) -> list[int]:
    shape = list(layout.shape)
    for axis, dim in enumerate(layout.dims):
        if dim is not None:
            shape[dim] = grid.extent(axis, shape[dim])[0]
    return shape


def join(piece: Tensor, dims: Dims, lengths: Sequence[Any], grid: Grid) -> Tensor:
    """The contiguous tensor of the ranks' pieces. `lengths` has the whole's for each axis."""
    if dims == grid.unsplit:
        return piece
    shape = whole_shape(piece, dims, lengths)
    if not grid.uses_dtensor():
        return split.wrap(piece.contiguous(), Layout(dims, shape, None), grid)
    return split.from_shard(
        piece.contiguous(), dims, shape, layouts.contiguous_strides(shape), grid
    )


def laid_out(piece: Tensor, strides: Sequence[int] | None) -> Tensor:
    """Dense, in that order of dims. A later view may rely on it."""
    if strides is None:
        return piece.contiguous()
    order = specs.dims_by_stride(strides)
    return piece.permute(order).contiguous().permute([order.index(x) for x in range(len(order))])


def copy_of(tensor: Split, dims: Dims, grid: Grid, piece: Tensor | None = None) -> Split:
    """The tensor split in another way, as a view of it. Its piece may be at hand already."""
    have, shape, strides = layouts.dense(tensor.form)

    def pull(shard: Tensor) -> Tensor:
        return move(shard, have, dims, shape, grid)

    def push(copy: Tensor, _: Tensor) -> Tensor:
        return move(copy, dims, have, shape, grid)

    piece = pull(split.shard_of(tensor)) if piece is None else piece
    copy = with_version(laid_out(piece, strides))
    result = split.wrap(copy, Layout(dims, shape, strides), grid)
    return aliases.note_copy(tensor, result, pull, push)


def with_version(copy: Tensor) -> Tensor:
    """Its version tells whether a function wrote to it, and an inference tensor has none."""
    if torch.compiler.is_compiling() or not copy.is_inference():
        return copy
    with torch.inference_mode(False):
        return copy.clone()


def by_dtensor(grid: Grid, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Leaves a call to DTensor's own ops, which a trace needs for views and writes."""
    tensors = specs.tensors_in((args, kwargs))
    if len(tensors) > 1 or type(tensors[0]) is Split:
        args, kwargs = _on_one_mesh(tensors, grid, args, kwargs)
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    grid.scope.note_foreign_node()
    with names.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def _on_one_mesh(tensors: list[Tensor], grid: Grid, args: Any, kwargs: Any) -> tuple[Any, Any]:
    found = [each for each in tensors if isinstance(each, DTensor)]
    mesh, alike = grid.mesh, []
    if len(grid.axes) > 1:
        is_same = all([each.device_mesh == found[0].device_mesh for each in found])
        mesh = found[0].device_mesh if is_same else mesh
        # Along these axes a weight meets only whole tensors.
        alike = [x for x in grid.axes if all([dims_of(each, grid)[x] is None for each in found])]

    def convert(tensor: Tensor) -> Tensor:
        if type(tensor) is Split:
            return split.as_dtensor(tensor)
        # Through its shard, a replicated weight gets a whole gradient and no term of one.
        is_replica = len(alike) > 0 or (isinstance(tensor, DTensor) and not is_split(tensor))
        if is_replica and torch.is_grad_enabled() and gradients.is_weight(tensor):
            piece = local(tensor)
            for axis in alike:
                (piece,) = broadcast_gradients([piece], grid.groups[axis], False)
        elif isinstance(tensor, DTensor):
            if tensor.device_mesh == mesh:
                return tensor
            piece = local(tensor)
        # Torch takes a scalar as it is, but would give it a DTensor as its gradient.
        elif tensor.dim() == 0 and not specs.requires_grad(tensor):
            return tensor
        else:  # in inference mode torch 2.11 would fail to detach the result
            piece = tensor if torch.is_grad_enabled() else tensor.detach()
        if not isinstance(tensor, DTensor):
            return DTensor.from_local(piece, mesh, run_check=False)
        placements = placements_of(dims_of(tensor, grid)) if mesh.ndim > 1 else tensor.placements
        described: Any = {"shape": tensor.shape, "stride": tensor.stride()}
        return DTensor.from_local(piece, mesh, placements, run_check=False, **described)

    return map_tensors(convert, args), {x: map_tensors(convert, kwargs[x]) for x in kwargs}


@torch.compiler.assume_constant_result
def log_gather(function: Any) -> None:
    gathers.count += 1
    name = function if isinstance(function, str) else getattr(function, "__name__", function)
    fallback.log_once(name, "a split tensor")
