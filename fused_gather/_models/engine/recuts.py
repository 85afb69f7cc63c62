"""Exchanges between two ways to cut the same rows into shards. Each is one all-to-all."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_gather import _groups
from fused_gather._chunk import chunk_rows, overlap, shard_extent
from fused_gather._ops import ops


class Parts(NamedTuple):
    """Rows that consist of tensors of these lengths, each of which is split over the ranks."""

    sizes: list[int]

    def held(self, rank: int, num_ranks: int, start: int, stop: int) -> int:
        """How many of those rows that rank holds."""
        count: Any = 0
        offset = 0
        for size in self.sizes:
            rows, first = shard_extent(size, num_ranks, rank)
            count = count + overlap(start, stop, offset + first, offset + first + rows)
            offset = offset + size
        return count

    def owners(self, rows: Tensor, num_ranks: int) -> Tensor | None:
        """None if they are in the ranks' order."""
        if len(self.sizes) == 1:
            return None
        found = [
            torch.arange(size, device=rows.device) // max(chunk_rows(size, num_ranks), 1)
            for size in self.sizes
        ]
        return torch.cat(found)[rows]


class Lines(NamedTuple):
    """Rows in that many lines, each of which is split over the ranks in units of some rows."""

    num_lines: int
    size: int
    unit: int

    def held(self, rank: int, num_ranks: int, start: int, stop: int) -> int:
        own, first = [x * self.unit for x in shard_extent(self.size, num_ranks, rank)]
        line = self.size * self.unit
        if torch.compiler.is_compiling():  # whose simplifier cannot take the closed form
            firsts = [at * line + first for at in range(self.num_lines)]
            return sum([overlap(start, stop, each, each + own) for each in firsts])
        before = [x // line * own + overlap(0, x % line, first, first + own) for x in (start, stop)]
        return before[1] - before[0]

    def owners(self, rows: Tensor, num_ranks: int) -> Tensor | None:
        if self.num_lines == 1:
            return None
        return rows // self.unit % self.size // chunk_rows(self.size, num_ranks)


class Recut:
    """Between the ranks' pieces of some `Parts` or `Lines`, and consecutive shards of `size` units
    from row `start` on."""

    def __init__(
        self, name: str, pieces: Parts | Lines, size: int, start: int = 0, unit: int = 1
    ) -> None:
        self.name, self.pieces = name, pieces
        rank, self.num_ranks = _groups.place_in(name)
        count = self.num_ranks
        extents = [shard_extent(size, count, each) for each in range(count)]
        ends = [(start + first * unit, start + (first + rows) * unit) for rows, first in extents]
        self.rows, self.first = extents[rank][0] * unit, ends[rank][0]
        self.sent = [pieces.held(rank, count, *ends[each]) for each in range(count)]
        self.received = [pieces.held(each, count, *ends[rank]) for each in range(count)]
        # Of this rank's rows, those before the start.
        self.skipped = pieces.held(rank, count, 0, start)

    def join(self, pieces: Tensor, dim: int) -> Tensor:
        arrived = self._send(pieces, dim, self.rows, self.sent, self.received)
        order = self._arrival(pieces.device)
        return arrived if order is None else arrived.index_select(dim, order.argsort())

    def part(self, shard: Tensor, dim: int, rows: int) -> Tensor:
        """The inverse, whose result has that many rows."""
        order = self._arrival(shard.device)
        sent = shard if order is None else shard.index_select(dim, order)
        return self._send(sent, dim, rows, self.received, self.sent)

    def _arrival(self, device: torch.device) -> Tensor | None:
        """The place of each row that arrives. They come in the order of their ranks."""
        rows = torch.arange(self.rows, device=device) + self.first
        owners = self.pieces.owners(rows, self.num_ranks)
        return None if owners is None else owners.argsort(stable=True)

    def _send(self, x: Tensor, dim: int, rows: int, sent: list[int], received: list[int]) -> Tensor:
        # The public function would take its length from the sum, which no guard can simplify.
        return ops._all_to_all.default(x, dim, rows, dim, rows, sent, received, False, self.name)


def reshape(
    shard: Tensor, old: Sequence[int], dim: int, new: Sequence[int], to: int, name: str
) -> Tensor:
    """From a shard along `dim` of one shape to that along `to` of another. The elements before one
    of those dims must be a multiple of those before the other."""
    rank, num_ranks = _groups.place_in(name)
    before, after = math.prod(old[:dim]), math.prod(new[:to])
    below, under = math.prod(old[dim + 1 :]), math.prod(new[to + 1 :])
    if torch.compiler.is_compiling():
        inner = below if len(old) - dim == len(new) - to and below == under else 1
    else:
        inner = math.gcd(below, under)
    rows, own = (
        shard_extent(old[dim], num_ranks, rank)[0],
        shard_extent(new[to], num_ranks, rank)[0],
    )
    if before >= after:
        lines = Lines(before // after, old[dim], below // inner)
        flat = shard.reshape(after, lines.num_lines * rows * lines.unit, inner)
        result = Recut(name, lines, new[to], unit=under // inner).join(flat, 1)
    else:
        lines = Lines(after // before, new[to], under // inner)
        flat = shard.reshape(before, rows * (below // inner), inner)
        plan = Recut(name, lines, old[dim], unit=below // inner)
        result = plan.part(flat, 1, lines.num_lines * own * lines.unit)
    return result.view(*new[:to], own, *new[to + 1 :])
