"""`attention` beside Ulysses on torch's all-to-all, which pads the length and the heads, and beside
diffusers' `ulysses_anything`, which has no backward pass. They take turns, on the staged transport.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

import fused_gather
from bench import measure
from bench.report import print_table

# The other contender, the heads and the length.
CASES = [
    *(("Ulysses", *each) for each in [(3, 4099), (4, 4096), (4, 256)]),
    *(("diffusers", 4, length) for length in (4099, 259)),
]


def diffusers(device: str) -> Callable[..., Tensor]:
    import diffusers
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    n = dist.get_world_size()
    split = diffusers.ContextParallelConfig(ulysses_degree=n, ulysses_anything=True)
    config: Any = diffusers.ParallelConfig(context_parallel_config=split)
    mesh = init_device_mesh(device, (1, n), mesh_dim_names=("ring", "ulysses"))
    config.setup(dist.get_rank(), n, torch.device(device), mesh=mesh)

    def attend(query: Tensor, key: Tensor, value: Tensor, size: int) -> Tensor:
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        return dispatch_attention_fn(query, key, value, parallel_config=config).transpose(1, 2)

    return attend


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


def compare(other: str, heads: int, size: int, args: argparse.Namespace) -> list[str]:
    torch.manual_seed(0)
    trains = other == "Ulysses"
    # In the memory order of a model's projections.
    wholes = [torch.randn(1, size, heads, 64, device=args.device) for _ in range(4)]
    *inputs, grad = (
        fused_gather.take_shard(each, 1).transpose(1, 2).requires_grad_(trains) for each in wholes
    )

    def step(attend: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        result = attend(*inputs, size)
        return result, *(torch.autograd.grad(result, inputs, grad) if trains else ())

    contenders = ulysses if trains else diffusers(args.device), fused_gather.attention
    steps = [functools.partial(step, each) for each in contenders]
    torch.testing.assert_close(steps[0](), steps[1](), atol=1e-4, rtol=1e-4)
    rounds = [[measure.seconds(each, args.device) for each in steps] for _ in range(args.rounds)]
    theirs, ours = map(list, zip(*rounds, strict=True))
    return [other, str(heads), str(size), *measure.beside(theirs, ours)]


def run(args: argparse.Namespace) -> None:
    # Diffusers asks for the accelerator even on CPU ranks.
    device = mock.patch(
        "torch.accelerator.current_accelerator", lambda *_, **__: torch.device(args.device)
    )
    with measure.staged(), device:
        rows = [compare(*each, args) for each in CASES]
    if dist.get_rank() == 0:
        print(f"\nattention: torch {torch.__version__}, {measure.describe_ranks(args.device)}")
        print_table(
            ["other", "heads", "length", "its time", "beside ours, and its quartiles"], rows
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    measure.launch(functools.partial(run, args), args.ranks, args.device)


if __name__ == "__main__":
    main()
