"""`attention` beside Ulysses on torch's all-to-all, which pads the length and the heads.

A step is a forward and a backward pass on the staged transport. Contenders take turns.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import Tensor

import fused_gather
from bench import measure
from bench.report import print_table

# Heads, and the length.
CASES = [(3, 4099), (4, 4096), (4, 256)]


def ulysses(query: Tensor, key: Tensor, value: Tensor, size: int) -> Tensor:
    n, (_, heads, own, _) = dist.get_world_size(), query.shape
    rows = -(-size // n)

    def trade(tensor: Tensor, split: int, join: int) -> Tensor:
        sent = torch.stack(tensor.chunk(n, split))
        arrived = funcol.all_to_all_single_autograd(sent, None, None, dist.group.WORLD)  # type: ignore[arg-type]
        return torch.cat(arrived.unbind(), join)

    def pad(tensor: Tensor, more_rows: int, more_heads: int = 0) -> Tensor:
        is_even = more_rows == more_heads == 0
        return tensor if is_even else F.pad(tensor, (0, 0, 0, more_rows, 0, more_heads))

    wholes = [trade(pad(x, rows - own, -heads % n), 1, 2)[:, :, :size] for x in (query, key, value)]
    result = F.scaled_dot_product_attention(wholes[0], wholes[1], wholes[2])
    return trade(pad(result, rows * n - size), 2, 1)[:, :heads, :own]


def compare(heads: int, size: int, args: argparse.Namespace) -> list[str]:
    torch.manual_seed(0)
    wholes = [torch.randn(1, heads, size, 64, device=args.device) for _ in range(4)]
    *inputs, grad = (fused_gather.take_shard(each, 2).requires_grad_() for each in wholes)

    def step(attend: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        result = attend(*inputs, size)
        return result, *torch.autograd.grad(result, inputs, grad)

    def seconds(attend: Callable[..., Tensor]) -> float:
        dist.barrier()
        start = time.perf_counter()
        step(attend)
        measure.synchronize(args.device)
        return measure.worst(time.perf_counter() - start)

    torch.testing.assert_close(step(fused_gather.attention), step(ulysses), atol=1e-4, rtol=1e-4)
    rounds = [(seconds(ulysses), seconds(fused_gather.attention)) for _ in range(args.rounds)]
    low, middle, high = statistics.quantiles(theirs / ours for theirs, ours in rounds)
    times = (f"{statistics.median(each) * 1e3:.1f} ms" for each in zip(*rounds, strict=True))
    return [str(heads), str(size), *times, f"{middle:.2f}x ({low:.2f} to {high:.2f})"]


def run(args: argparse.Namespace) -> None:
    with measure.staged():
        rows = [compare(heads, size, args) for heads, size in CASES]
    if dist.get_rank() == 0:
        print(f"\nattention: torch {torch.__version__}, {measure.describe_ranks(args.device)}")
        print_table(["heads", "length", "Ulysses", "ours", "speed, and its quartiles"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    measure.launch(functools.partial(run, args), args.ranks, args.device)


if __name__ == "__main__":
    main()
