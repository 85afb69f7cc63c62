"""Which heads and which queries each rank computes.

The ranks form a grid. Its columns divide the heads as far as both counts allow, and its rows, the
parts, divide the queries. So all get an even share, whatever the head count. A causal mask makes
late queries dearer, so a part then has one early piece of the sequence and one late one.

Pieces end where a shard or half of one does. Which rank sends to which thus depends on no length.
"""

import math
from typing import Any, NamedTuple

from fused_gather import _groups


class Span(NamedTuple):
    """Consecutive queries of one rank."""

    piece: int
    length: int


class Work:
    def __init__(
        self,
        group_name: str,
        num_heads: int,
        num_key_heads: int,
        sizes: list[int],
        key_sizes: list[int],
        is_causal: bool,
        may_split_queries: bool,
    ) -> None:
        self.group_name, self.sizes, self.key_sizes = group_name, sizes, key_sizes
        self.is_causal = is_causal
        self.limits: Any = None  # of what each query sees: see tiles.py
        self.rank, self.num_ranks = _groups.place_in(group_name)
        self.seed = self.rank  # for dropout: ranks with other work have another
        num_columns = math.gcd(num_heads, self.num_ranks) if may_split_queries else self.num_ranks
        self.num_columns, self.num_parts = num_columns, self.num_ranks // num_columns
        self.part, self.column = self.rank // num_columns, self.rank % num_columns
        self.num_pieces = self.num_parts * (2 if is_causal and self.num_parts > 1 else 1)

        self.is_even = num_heads % num_columns == 0
        # Key heads are repeated until no column shares one with another.
        self.copies = num_columns // math.gcd(num_key_heads, num_columns)
        if not self.is_even:
            self.copies = num_heads // num_key_heads
        self.heads = _even_split(num_heads, num_columns)
        self.key_heads = _even_split(num_key_heads * self.copies, num_columns)

    def part_of(self, piece: int) -> int:
        return piece if piece < self.num_parts else self.num_pieces - 1 - piece

    def spans(self, rank: int) -> list[Span]:
        """That rank's queries, in order."""
        size, num_halves = self.sizes[rank], 2 * self.num_ranks
        first, second = [(2 * rank + half) * self.num_pieces // num_halves for half in (0, 1)]
        if first == second:
            return [Span(first, size)]
        return [Span(first, size - size // 2), Span(second, size // 2)]

    def shares(self, rank: int) -> dict[int, int]:
        """How many of that rank's queries each part has, in the queries' order."""
        parts = [self.part_of(span.piece) for span in self.spans(rank)]
        if parts[0] == parts[-1]:
            return {parts[0]: self.sizes[rank]}
        return {self.part_of(span.piece): span.length for span in self.spans(rank)}

    def own_rows(self) -> list[int]:
        """How many of each rank's queries this one computes."""
        if self.num_parts == 1:
            return list(self.sizes)
        return [self.shares(rank).get(self.part, 0) for rank in range(self.num_ranks)]

    def lengths_of_pieces(self) -> list[int]:
        if self.num_parts == 1:
            return [sum(self.sizes)]
        lengths = [0] * self.num_pieces
        for rank in range(self.num_ranks):
            for span in self.spans(rank):
                lengths[span.piece] = lengths[span.piece] + span.length
        return lengths

    def pieces_of(self, part: int) -> list[tuple[int, int]]:
        """The first position and the length of each piece that this part computes."""
        lengths = self.lengths_of_pieces()
        own = [piece for piece in range(self.num_pieces) if self.part_of(piece) == part]
        return [(sum(lengths[:piece]), lengths[piece]) for piece in own]


def _even_split(total: int, num_pieces: int) -> list[int]:
    return [total // num_pieces + (index < total % num_pieces) for index in range(num_pieces)]
