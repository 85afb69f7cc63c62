"""The start and the end of a rank under torchrun."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist


def run(main: Callable[[str], None]) -> None:
    """Calls main(device), with "cuda" if each rank can have a GPU of its own."""
    has_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpu else "gloo")
    main("cuda" if has_gpu else "cpu")
    dist.barrier()  # gloo can abort if Python exits while it still holds a tensor
    dist.destroy_process_group()


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
