"""Saves the checkpoints of format-4, after one step. Run it with that release, on torch 2.11:

torchrun --nproc-per-node=2 -m tests.ops.saved.checkpoint_4
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import fused_gather

PLAN = {"0.0": ColwiseParallel(), "0.2": RowwiseParallel()}


def make():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)))
    for index, each in enumerate(model.parameters()):
        each.data = (torch.arange(each.numel()) + index).sin().view_as(each)
    return model


def inputs():
    return torch.arange(56.0).cos().view(2, 7, 4)


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def step(model, optimizer, x):
    model(x).sin().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def main():
    dist.init_process_group("gloo")
    os.chdir(Path(__file__).parent / "format-4")  # a checkpoint holds its path
    for call, *plan in [(fused_gather.context_parallel,), (fused_gather.tensor_parallel, PLAN)]:
        model = call(make(), init_device_mesh("cpu", (2,)), *plan)
        step(model, optimizer := optimizer_of(model), inputs())
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=call.__name__)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
