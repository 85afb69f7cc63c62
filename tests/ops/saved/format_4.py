"""The source of format-4: attention, and lowered programs that hold none of torch's collectives."""

import torch
import torch.distributed as dist

import fused_gather as fg

SHAPES = [{1: torch.export.Dim("length", min=5, max=999)}, None, None, None, None]


def inputs(rank):
    shapes = (2, 9, 4), ([2, 5][rank], 3), (4, 6), (6, 4), (1, 3, 7, 8)
    return tuple(map(torch.zeros, shapes))


class Program(torch.nn.Module):
    def forward(self, x, ragged, up, down, heads):
        shard, size = fg.take_shard(x, 1), x.size(1)
        results = [
            fg.gather_unpad(shard, 1, size),
            fg.reduce_scatter_unpad(x * (1 + dist.get_rank()), 1),
            fg.all_to_all_unpad(shard, 1, size, 2),
            fg.gather_ragged(ragged, 0),
        ]
        for overlap in (False, True):
            (hidden,) = fg.gather_matmul(shard, 1, size, [up], overlap=overlap)
            results += [hidden, fg.matmul_reduce_scatter(hidden, down, 1, overlap=overlap)]
        own = fg.take_shard(heads, 2)
        zeros, ones = torch.zeros_like(own), torch.ones_like(own)
        attended = fg.attention(own, own, own, 7, is_causal=True)
        return *results, attended, fg.attention(zeros, zeros, ones, 7, dropout_p=0.5)
