"""Between the grid of `Work` and tensors whose heads are split as by `torch.chunk`."""

import torch
from torch import Tensor

from fused_gather._chunk import overlap, shard_extent
from fused_gather._collectives.attention.exchange import send_pieces
from fused_gather._collectives.attention.work import Work


def _held(num_heads: int, work: Work, rank: int) -> range:
    count, first = shard_extent(num_heads, work.num_ranks, rank)
    return range(first, first + count)


def _needed(work: Work, rank: int, is_query: bool) -> range:
    count = (work.heads if is_query else work.key_heads)[0]
    first, copies = rank % work.num_columns * count, 1 if is_query else work.copies
    return range(first // copies, (first + count - 1) // copies + 1)


def _part_of(tensor: Tensor, own: range, other: range) -> Tensor:
    """The heads that both have, from a tensor of the first's."""
    return tensor.narrow(1, min(max(other.start - own.start, 0), len(own)), _common(own, other))


def _common(one: range, other: range) -> int:
    return overlap(one.start, one.stop, other.start, other.stop)


def _flat(tensor: Tensor) -> Tensor:
    """As a column, since `cat` cuts an empty 1-D tensor off from second derivatives."""
    return tensor.transpose(1, 2).reshape(tensor.numel(), 1)


def _num_rows(work: Work, rank: int) -> int:
    return sum([length for _, length in work.pieces_of(rank // work.num_columns)])


def _exchange(sent: list[list[Tensor]], shapes: list[list[list[int]]], work: Work) -> list[Tensor]:
    """Each rank is sent some [batch, heads, positions, d], which arrive with positions first."""
    pieces = [[_flat(each) for each in message] for message in sent]
    numels = [[b * h * s * d for b, h, s, d in each] for each in shapes]
    arrived = send_pieces(pieces, numels, work.group_name)
    listed = [shape for each in shapes for shape in each]
    return [x.view(b, s, h, d) for x, (b, h, s, d) in zip(arrived, listed, strict=True)]


def collect(shards: list[Tensor], are_queries: list[bool], work: Work) -> list[Tensor]:
    """This rank's queries of its heads, or those heads' whole keys or values."""
    ranks = range(work.num_ranks)
    sent: list[list[Tensor]] = [[] for _ in ranks]
    shapes: list[list[list[int]]] = [[] for _ in ranks]
    for shard, is_query in zip(shards, are_queries, strict=True):
        count = sum(work.heads) if is_query else sum(work.key_heads) // work.copies
        rows = _num_rows(work, work.rank) if is_query else shard.size(2)
        by_part = [shard] * work.num_parts
        if is_query:
            pieces = shard.split(work.lengths_of_pieces(), 2)
            by_part = [
                torch.cat([x for at, x in enumerate(pieces) if work.part_of(at) == part], 2)
                for part in range(work.num_parts)
            ]
        own, needed = _held(count, work, work.rank), _needed(work, work.rank, is_query)
        for rank in ranks:
            source = by_part[rank // work.num_columns]
            sent[rank].append(_part_of(source, own, _needed(work, rank, is_query)))
            heads = _common(_held(count, work, rank), needed)
            shapes[rank].append([shard.size(0), heads, rows, shard.size(3)])
    arrived, results = _exchange(sent, shapes, work), []
    for at, is_query in enumerate(are_queries):
        joined = torch.cat(arrived[at :: len(shards)], 2)
        if not is_query and work.copies > 1:
            first, count = work.column * work.key_heads[0], work.key_heads[0]
            joined = joined.repeat_interleave(work.copies, 2).narrow(2, first % work.copies, count)
        results.append(joined.transpose(1, 2))
    return results


def hand_back(result: Tensor, work: Work) -> Tensor:
    """From this rank's queries of its column's heads, all queries of the heads that it holds."""
    ranks, count = range(work.num_ranks), sum(work.heads)
    own, held = _needed(work, work.rank, True), _held(count, work, work.rank)
    sent = [[_part_of(result, own, _held(count, work, rank))] for rank in ranks]
    heads = [_common(_needed(work, rank, True), held) for rank in ranks]
    shapes = [[[result.size(0), heads[x], _num_rows(work, x), result.size(3)]] for x in ranks]
    arrived, pieces = _exchange(sent, shapes, work), []
    for part in range(work.num_parts):
        joined = torch.cat(arrived[part * work.num_columns : (part + 1) * work.num_columns], 2)
        pieces.append(joined.split([length for _, length in work.pieces_of(part)], 1))
    in_order = [pieces[work.part_of(at)][at // work.num_parts] for at in range(work.num_pieces)]
    return torch.cat(in_order, 1).transpose(1, 2)
