"""Trains a tensor- and sequence-parallel model at random lengths, on one compiled graph.

torchrun --standalone --nproc-per-node 2 -m examples.train
"""

import argparse
import random
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fused_gather
from examples import llama, ranks


def main(device: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--backend", default="inductor", help="for torch.compile")
    args = parser.parse_args()

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    fused_gather.enable()

    # The ranks of one tensor-parallel group work on the same batch.
    torch.manual_seed(0)
    random.seed(0)
    model = llama.parallelize(llama.Llama().to(device), mesh)
    model.compile(backend=args.backend, fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    for step in range(args.steps):
        length = random.randint(65, 200)
        # The task is to count.
        tokens = (torch.randint(256, (4, 1)) + torch.arange(length + 1)) % 256
        start = time.perf_counter()
        loss = llama.next_token_loss(model, tokens.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        value, seconds = loss.item(), time.perf_counter() - start
        ranks.say(f"step {step:2}  length {length:3}  loss {value:.3f}  {seconds:6.2f} s")


if __name__ == "__main__":
    ranks.run(main)
