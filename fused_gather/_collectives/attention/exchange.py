"""The two all-to-alls. Tensors travel as [positions, batch, heads, d], so that what arrives from
the ranks in turn is the sequence in order."""

import torch
from torch import Tensor

from fused_gather._collectives.all_to_all import all_to_all_ragged
from fused_gather._collectives.attention.work import Work


def _positions_first(tensor: Tensor) -> Tensor:
    return tensor.permute(2, 0, 1, 3)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.permute(1, 2, 0, 3)


def collect(
    query: Tensor, key: Tensor, value: Tensor, work: Work, has_one_split: bool
) -> list[Tensor]:
    """This rank's queries of its heads, and those heads' whole keys and values."""
    if work.copies > 1:
        key, value = key.repeat_interleave(work.copies, 1), value.repeat_interleave(work.copies, 1)
    if has_one_split and work.num_parts == 1 and work.is_even and key.size(3) == value.size(3):
        return _collect_as_one([query, key, value], work)

    ranks, shares = range(work.num_ranks), work.shares(work.rank)
    by_part = dict(zip(shares, query.split(list(shares.values()), 2), strict=True))
    queries = {part: _by_column(rows, work.heads) for part, rows in by_part.items()}
    keys, values = _by_column(key, work.key_heads), _by_column(value, work.key_heads)
    messages = []
    for rank in ranks:
        part, column = rank // work.num_columns, rank % work.num_columns
        own = [queries[part][column]] if part in queries else []
        messages.append([*own, keys[column], values[column]])

    batch, key_heads = query.size(0), work.key_heads[work.column]
    heads = [work.heads[work.column], key_heads, key_heads]
    widths = [each.size(3) for each in (query, key, value)]
    rows = [work.own_rows(), work.key_sizes, work.key_sizes]
    numels = [[rows[i][rank] * batch * heads[i] * widths[i] for i in range(3)] for rank in ranks]
    arrived = send_pieces(messages, numels, work.group_name)
    return [
        _heads_first(torch.cat(arrived[i::3]).view(sum(rows[i]), batch, heads[i], widths[i]))
        for i in range(3)
    ]


def send_pieces(messages: list[list[Tensor]], numels: list[list[int]], name: str) -> list[Tensor]:
    """One all-to-all of a list of columns for each rank. `numels` counts what arrives."""
    arrived = all_to_all_ragged(
        torch.cat([piece for message in messages for piece in message]),
        0,
        0,
        [sum([piece.size(0) for piece in message]) for message in messages],
        [sum(each) for each in numels],
        name,
    )
    return list(arrived.split([numel for each in numels for numel in each]))


def _by_column(tensor: Tensor, heads: list[int]) -> list[Tensor]:
    """As column vectors, since `cat` cuts an empty 1-D tensor off from second derivatives."""
    return [each.reshape(each.numel(), 1) for each in _positions_first(tensor).split(heads, 2)]


def _collect_as_one(tensors: list[Tensor], work: Work) -> list[Tensor]:
    """Where all three go the same way, one copy packs them, and the kernel reads what arrives."""
    n, heads = work.num_ranks, [work.heads[0], work.key_heads[0], work.key_heads[0]]
    by_rank = [
        tensor.unflatten(1, (n, count)).permute(1, 3, 0, 2, 4)
        for tensor, count in zip(tensors, heads, strict=True)
    ]
    sent, rows = torch.cat(by_rank, 3).flatten(0, 1), work.sizes[work.rank]
    arrived = all_to_all_ragged(sent, 0, 0, [rows] * n, work.sizes, work.group_name)
    return [_heads_first(each) for each in arrived.split(heads, 2)]


def hand_back(result: Tensor, work: Work) -> Tensor:
    """From this rank's queries of its heads, all heads of its own positions."""
    if work.num_columns == 1 and work.num_pieces == work.num_parts:
        return result  # its queries never left
    (batch, own_heads, _, width), shares = result.shape, work.shares(work.rank)
    places = [(rank // work.num_columns, rank % work.num_columns) for rank in range(work.num_ranks)]
    numels = [shares.get(part, 0) * batch * work.heads[column] * width for part, column in places]
    sent = [rows * batch * own_heads * width for rows in work.own_rows()]
    flat = _positions_first(result).flatten()
    arrived = all_to_all_ragged(flat, 0, 0, sent, numels, work.group_name)
    if work.num_parts == 1 and work.is_even and not torch.compiler.is_compiling():
        # One copy in place of a view for each rank, which a compiler would fuse.
        by_rank = arrived.view(work.num_ranks, shares[0], batch, own_heads, width)
        return by_rank.permute(2, 1, 0, 3, 4).flatten(2, 3).contiguous().transpose(1, 2)
    arrived, blocks = arrived.split(numels), []
    for part, rows in shares.items():
        of_columns = [
            arrived[part * work.num_columns + column]
            .view(rows, batch, heads, width)
            .transpose(0, 1)
            for column, heads in enumerate(work.heads)
        ]
        blocks.append(torch.cat(of_columns, 2))
    # In the memory order that a model's next reshape wants.
    return (torch.cat(blocks, 1) if len(blocks) > 1 else blocks[0]).transpose(1, 2)
