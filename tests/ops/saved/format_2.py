"""The source of format-2: the all-to-alls, the matmuls, and the ops that start a collective."""

import torch
import torch.distributed as dist

import fused_gather as fg

SHAPES = [{1: torch.export.Dim.DYNAMIC}, None, None, None]


def inputs(rank):
    return torch.zeros(2, 9, 4), torch.zeros([2, 5][rank], 3), torch.zeros(4, 6), torch.zeros(6, 4)


class Program(torch.nn.Module):
    def forward(self, x, ragged, up, down):
        shard, size, term = fg.take_shard(x, 1), x.size(1), x * (1 + dist.get_rank())
        sent, received = [([1, 1], [1, 3]), ([3, 2], [1, 2])][dist.get_rank()]
        ops, name = torch.ops.fused_gather, dist.group.WORLD.group_name
        results = [
            fg.gather_unpad(shard, 1, size),
            fg.reduce_scatter_unpad(term, 1),
            fg.reduce_scatter_ragged(term, 2, [1, 3], op="avg"),
            fg.gather_ragged(ragged, 0, [2, 5]),
            fg.all_to_all_unpad(shard, 1, size, 2),
            fg.all_to_all_ragged(ragged, 0, 0, sent, received),
            # What `sizes=None` calls. That release could not save the sum of their results.
            ops._all_gather_lengths(ragged, 0, "sum", name),
            ops._all_to_all_lengths(ragged, 0, 0, sent, name),
        ]
        for overlap in (False, True):
            (hidden,) = fg.gather_matmul(shard, 1, size, [up], overlap=overlap)
            results += [hidden, fg.matmul_reduce_scatter(hidden, down, 1, overlap=overlap)]
        return tuple(results)
