"""Saves the programs that a release must keep loading. Run it with that release, on torch 2.11:

torchrun --nproc-per-node=2 -m tests.ops.saved.save NUMBER

It writes format_NUMBER.py's program to the folder format-NUMBER.
"""

import importlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def save(program, path):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of whoever saved it
        node.meta.pop("from_node", None)
    torch.export.save(program, path)


def main(number):
    source = importlib.import_module(f"tests.ops.saved.format_{number}")
    folder = Path(__file__).parent / f"format-{number}"
    folder.mkdir(exist_ok=True)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for transport in ("direct", "staged"):
        os.environ["FUSED_GATHER_TRANSPORT"] = transport
        program = torch.export.export(
            source.Program(), source.inputs(rank), dynamic_shapes=source.SHAPES
        )
        save(program.run_decompositions(), folder / f"lowered-{transport}-{rank}.pt2")
        # A matmul's padding depends on the transport even before the lowering.
        save(program, folder / f"plain-{transport}-{rank}.pt2")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
