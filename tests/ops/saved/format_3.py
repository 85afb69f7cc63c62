"""The source of format-3: a matmul that writes equal slots, and sizes that are exchanged."""

import torch
import torch.distributed as dist

import fused_gather as fg

SHAPES = [{1: torch.export.Dim("length", min=5, max=999)}, None, None, None]


def inputs(rank):
    return torch.zeros(2, 9, 4), torch.zeros([2, 5][rank], 3), torch.zeros(4, 6), torch.zeros(6, 4)


class Program(torch.nn.Module):
    def forward(self, x, ragged, up, down):
        shard, size, term = fg.take_shard(x, 1), x.size(1), x * (1 + dist.get_rank())
        sent = [[1, 1], [3, 2]][dist.get_rank()]
        results = [
            fg.gather_unpad(shard, 1, size),
            fg.reduce_scatter_unpad(term, 1),
            fg.all_to_all_unpad(shard, 1, size, 2),
            fg.gather_ragged(ragged, 0),
            fg.all_to_all_ragged(ragged, 0, 0, sent),
        ]
        for overlap in (False, True):
            (hidden,) = fg.gather_matmul(shard, 1, size, [up], overlap=overlap)
            results += [hidden, fg.matmul_reduce_scatter(hidden, down, 1, overlap=overlap)]
        # What Dynamo and Inductor put into their graphs.
        ops, name = torch.ops.fused_gather, dist.group.WORLD.group_name
        ops._check_shard(shard.shape, 1, size, shard.device, name)
        (hidden,) = ops._run_gather_matmul(shard[:, :, None], size, name, False, [up])
        reduced = ops._run_matmul_reduce_scatter(hidden, down, name, "sum", False)
        return *results, hidden[:, :, 0], reduced[:, :, 0]
