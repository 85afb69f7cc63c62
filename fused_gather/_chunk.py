"""torch.chunk's arithmetic for symbolic lengths, without a guard on `size % num_ranks`."""

from collections.abc import Sequence

import torch

from fused_gather._torch import compiler, names

# Under tracing, any `int` that stands for a length may be a SymInt.


def chunk_rows(size: int, num_ranks: int) -> int:
    """The length of a full shard."""
    return (size + num_ranks - 1) // num_ranks


def shard_extent(size: int, num_ranks: int, rank: int) -> tuple[int, int]:
    """The length and the first row of a rank's shard."""
    rows = chunk_rows(size, num_ranks)
    if (not torch.compiler.is_compiling() and type(size) is int) or names.has_static_value(size):
        start = min(size, rank * rows)
        return min(size - start, rows), start
    if names.statically_known_true(rows * num_ranks == size):
        return rows, rank * rows
    if compiler.is_exporting():
        own, start = _clamped_extent(size, rows, rank)
        return _as_unknown(own, 2 if names.statically_known_true(size > num_ranks**2) else 0), start
    # One guard, alike on all ranks and true for every size > num_ranks ** 2, keeps min and max out
    # of all later shapes.
    last = _left(size, rows, num_ranks - 1)
    if names.guard_or_false(last >= 2):
        return (rows if rank < num_ranks - 1 else last), rank * rows
    left = _left(size, rows, rank)
    # Torch would guard on 0 and 1 in any case, and treats them best as constants.
    if names.guard_or_false(left <= 0):
        return 0, size
    if names.guard_or_false(torch.sym_min(left, rows) == 1):
        return 1, rank * rows
    if names.guard_or_false(left >= rows):
        return rows, rank * rows
    if names.guard_or_false(left < rows):
        return left, rank * rows
    return _clamped_extent(size, rows, rank)


def _left(size: int, rows: int, rank: int) -> int:
    # Torch's tracer would take `size - 0` for the source of `size`, and go round in circles.
    return size - rank * rows if rank else size


def _clamped_extent(size: int, rows: int, rank: int) -> tuple[int, int]:
    own = torch.sym_max(torch.sym_min(_left(size, rows, rank), rows), 0)
    return own, torch.sym_min(size, rank * rows)  # type: ignore[return-value]


def _as_unknown(length: int, least: int) -> int:
    """An exported program has no second graph, so torch must treat the length as it does data."""
    unknown = torch.full((), length, dtype=torch.int64, device="cpu").item()
    names.check(unknown >= least)
    return unknown  # type: ignore[return-value]


def has_shard_under(least: int, size: int, splits: Sequence[int]) -> bool:
    """Whether a shard may have fewer rows, after a split over each number of ranks in turn."""
    if not splits:
        return False
    rows = chunk_rows(size, splits[0])
    last = _left(size, rows, splits[0] - 1)
    if not names.guard_or_false(last >= least):
        return True
    return has_shard_under(least, rows, splits[1:]) or has_shard_under(least, last, splits[1:])


def overlap(start: int, stop: int, other_start: int, other_stop: int) -> int:
    """How many rows two ranges share. Dynamo traces `min` and `max` with no guard."""
    return max(min(stop, other_stop) - max(start, other_start), 0)


def shape_with(shape: Sequence[int], dim: int, rows: int) -> list[int]:
    result = list(shape)
    result[dim] = rows
    return result
