"""What the suites share."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from bench import measure
from bench.measure import Contender

# Each case's name, its contenders and their result.
Cases = Iterator[tuple[str, dict[str, Contender], Tensor]]


def small_integers(shape: list[int], device: str) -> Tensor:
    """The same on every rank, and exact in bf16 even when summed."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(-15, 16, shape, generator=generator, dtype=torch.int8)
    return values.to(device, torch.bfloat16)


def chunk_sizes(size: int) -> list[int]:
    n = dist.get_world_size()
    rows = math.ceil(size / n)
    return [max(0, min(rows, size - rank * rows)) for rank in range(n)]


def redistribute(tensor: DTensor, placement: Replicate | Shard) -> Tensor:
    return tensor.redistribute(placements=[placement]).to_local().contiguous()


def ours(run: Callable[[], Tensor], device: str) -> dict[str, Contender]:
    return {"op": Contender(run)} | (
        {"op, staged": Contender(run, measure.staged)} if device == "cpu" else {}
    )


def as_bytes(tensor: Tensor) -> object:
    """For MPI, which has no bf16."""
    return tensor.view(torch.uint8).numpy()
