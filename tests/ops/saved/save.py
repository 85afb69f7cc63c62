"""Saves the programs that a release must keep loading. Run it with that release, on torch 2.11:

torchrun --nproc-per-node=2 tests/ops/saved/save.py FOLDER
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import fused_gather as fg


class Everything(torch.nn.Module):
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


def save(program, path):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of whoever saved it
        node.meta.pop("from_node", None)
    torch.export.save(program, path)


def main(folder):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    inputs = torch.zeros(2, 9, 4), torch.zeros([2, 5][rank], 3)
    shapes = [{1: torch.export.Dim.DYNAMIC}, None]
    for transport in ("direct", "staged"):
        os.environ["FUSED_GATHER_TRANSPORT"] = transport
        program = torch.export.export(Everything(), inputs, dynamic_shapes=shapes)
        save(program.run_decompositions(), folder / f"lowered-{transport}-{rank}.pt2")
    save(program, folder / f"plain-{rank}.pt2")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
