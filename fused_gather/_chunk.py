"""torch.chunk's arithmetic for symbolic lengths, without a guard on `size % num_ranks`."""

from collections.abc import Sequence

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

# Under tracing, any `int` that stands for a length may be a SymInt.


def chunk_rows(size: int, num_ranks: int) -> int:
    """The length of a full shard."""
    return (size + num_ranks - 1) // num_ranks


def shard_extent(size: int, num_ranks: int, rank: int) -> tuple[int, int]:
    """The length and the first row of a rank's shard."""
    rows = chunk_rows(size, num_ranks)
    if statically_known_true(rows * num_ranks == size):
        return rows, rank * rows
    # One guard, true for every size > num_ranks ** 2, keeps min and max out of all later shapes.
    if guard_or_false(size > (num_ranks - 1) * rows):
        return (rows if rank < num_ranks - 1 else size - rank * rows), rank * rows
    start = _min(size, rank * rows)
    return _min(size - start, rows), start


def _min(a: int, b: int) -> int:
    # Dynamo cannot trace sym_min of two constants, and outside Dynamo min() would add a guard.
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else torch.sym_min(a, b)


def shape_with(shape: Sequence[int], dim: int, rows: int) -> list[int]:
    result = list(shape)
    result[dim] = rows
    return result


def slot_numel(shard_shape: Sequence[int], dtype: torch.dtype) -> int:
    """A shard's elements, rounded up to 16 bytes as Slots::equal in csrc/layout.h does."""
    numel = 1
    for length in shard_shape:
        numel *= length
    unit = 16 // dtype.itemsize
    return numel if statically_known_true(numel % unit == 0) else chunk_rows(numel, unit) * unit
