"""torch.chunk's arithmetic for symbolic lengths, without a guard on `size % num_ranks`."""

from collections.abc import Sequence

import torch

from fused_gather._torch import names, short_shards

# Under tracing, any `int` that stands for a length may be a SymInt.


def chunk_rows(size: int, num_ranks: int) -> int:
    """The length of a full shard."""
    return (size + num_ranks - 1) // num_ranks


def shard_extent(size: int, num_ranks: int, rank: int) -> tuple[int, int]:
    """The length and the first row of a rank's shard."""
    rows = chunk_rows(size, num_ranks)
    if not torch.compiler.is_compiling() and type(size) is int:
        start = min(size, rank * rows)
        return min(size - start, rows), start
    if names.statically_known_true(rows * num_ranks == size):
        return rows, rank * rows
    # One guard, alike on all ranks and true for every size > num_ranks ** 2, keeps min and max out
    # of all later shapes. An exported program has no second graph to turn to.
    if not names.has_static_value(size):
        last_rows = size - (num_ranks - 1) * rows
        if short_shards.is_exporting() or names.guard_or_false(last_rows < 2):
            short_shards.stop_guarding()
        elif names.guard_or_false(last_rows >= 2):
            return (rows if rank < num_ranks - 1 else last_rows), rank * rows
    start = _min(size, rank * rows)
    return _max(0, _min(size - rank * rows, rows)), start


def _min(a: int, b: int) -> int:
    # Dynamo cannot trace sym_min of two constants, and outside Dynamo min() would add a guard.
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else torch.sym_min(a, b)


def _max(a: int, b: int) -> int:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else torch.sym_max(a, b)


def shape_with(shape: Sequence[int], dim: int, rows: int) -> list[int]:
    result = list(shape)
    result[dim] = rows
    return result
