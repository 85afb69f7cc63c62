"""The source of format-1: the gathers and reduce-scatters."""

import torch
import torch.distributed as dist

import fused_gather as fg

SHAPES = [{1: torch.export.Dim.DYNAMIC}, None]


def inputs(rank):
    return torch.zeros(2, 9, 4), torch.zeros([2, 5][rank], 3)


class Program(torch.nn.Module):
    def forward(self, x, ragged):
        gathered = fg.gather_unpad(fg.take_shard(x, 1) * 2, 1, x.size(1))
        sliced = fg.gather_unpad(fg.take_shard(x[:1], 1), 1, x.size(1), grad="slice")
        return (
            gathered,
            sliced,
            fg.reduce_scatter_unpad(x * (1 + dist.get_rank()), 1),
            fg.reduce_scatter_unpad(x * (1 + dist.get_rank()), 1, op="max"),
            fg.reduce_scatter_ragged(x, 2, [1, 3]),
            fg.gather_ragged(ragged, 0, [2, 5]),
            fg.gather_ragged(ragged, 0),
        )
