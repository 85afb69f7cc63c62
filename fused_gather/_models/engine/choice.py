"""Along which dim to split a tensor that is whole, or whose split is in a function's way.

Any choice is right. These read only shapes, so all ranks make the same one.
"""

import contextvars
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_gather._chunk import chunk_rows
from fused_gather._models.engine.grid import Dims, Grid, replaced
from fused_gather._models.engine.split import Split
from fused_gather._torch import names

# A shorter dim is not worth a collective.
FEWEST_ROWS = 8
# A first dim that is shorter is taken for a batch.
MANY_ROWS = 128
# The user's code around the model is running. One rank may read its results alone, unless they
# keep their operands' split.
is_outside = contextvars.ContextVar("is_outside", default=False)


def may_divide() -> bool:
    """Whether a rule may split what is whole. An autograd function's result would take the wrong
    kind of gradient."""
    return torch.compiler.is_compiling() or not (is_outside.get() or names.is_in_function())


def may_move(tensor: Tensor, grid: Grid) -> bool:
    """Whether a rule may split its result anew, where it would otherwise gather."""
    return type(tensor) is Split and not grid.uses_dtensor() and not is_outside.get()


def of_rows(shape: Sequence[int], fewest: int = FEWEST_ROWS) -> int | None:
    """For a layer's input, whose last dim is its width. Most have their positions second."""
    best = 1 if len(shape) > 2 else None
    for dim in range(len(shape) - 1):
        if dim != best and shape[dim] >= MANY_ROWS and (best is None or shape[dim] > shape[best]):
            best = dim
    if best is not None and shape[best] >= fewest:
        return best
    later = [dim for dim in range(2, len(shape) - 1) if shape[dim] >= fewest]
    return later[0] if later else None


def of_image(lengths: dict[int, int]) -> int | None:
    """Among spatial dims. Rows of pixels lie together in memory, and frames are often few."""
    dims = [dim for dim in lengths if lengths[dim] >= FEWEST_ROWS]
    best = dims[-2] if len(dims) > 1 else dims[0] if dims else None
    for dim in dims:
        if best is not None and dim != best and lengths[dim] >= 4 * lengths[best]:
            best = dim
    return best


def is_balanced(length: int, num_ranks: int) -> bool:
    return 8 * chunk_rows(length, num_ranks) * num_ranks <= 9 * length


def elsewhere(tensor: Tensor, have: Dims, worked: Sequence[int], grid: Grid) -> Dims:
    """The tensor's split, off the dims that a function works along. A move sends an `n`th of what
    a gather does."""
    dims = tuple([None if dim in worked else dim for dim in have])
    for axis in grid.axes if dims != have and may_move(tensor, grid) else ():
        free = [dim for dim in range(tensor.dim()) if dim not in worked and dim not in dims]
        if have[axis] in worked and free:
            longest = max(free, key=tensor.size)
            if tensor.size(longest) >= max(FEWEST_ROWS, grid.size(axis)):
                dims = replaced(dims, axis, longest)
    return dims


def one_axis_each(dims: Dims) -> Dims:
    """The second axis lets go of a dim that the first splits too."""
    return (dims[0], None) if len(dims) > 1 and dims[0] == dims[1] else dims
