"""One rank of eight, alone on the fake process group: all of its local work and no communication.

The step trains a Llama block with an 8B model's proportions. Stock torch gets the length padded to
a multiple of the ranks, and a graph for that one shape.
"""

import argparse
import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

import fused_gather
from bench import copies, measure
from bench.report import add_output_option, hardware, print_table, progress, save_json
from examples import llama
from fused_gather._compiler.rewrites import narrow_copies

RANKS = 8
# Whether each is compiled, and whether it is ours.
VARIANTS = {
    "stock, compiled": (True, False),
    "ours, compiled": (True, True),
    "ours, compiled, full-width copies": (True, True),
    "stock, eager": (False, False),
    "ours, eager": (False, True),
}


def make_block(width: int, mesh: DeviceMesh) -> nn.Module:
    linear, hidden = functools.partial(nn.Linear, bias=False), width * 7 // 2
    with torch.device(mesh.device_type):
        block = llama.Block(width, head_dim=width // 32)
        block.attention.key, block.attention.value = (linear(width, width // 4) for _ in range(2))
        block.mlp.gate, block.mlp.up = linear(width, hidden), linear(width, hidden)
        block.mlp.down = linear(hidden, width)
    return parallelize_module(block.bfloat16(), mesh, llama.block_plan(), src_data_rank=None)


@contextlib.contextmanager
def setting(variant: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if "full-width" in variant:
            stack.enter_context(mock.patch.object(narrow_copies, "move_copies_to_narrow_sides"))
        if VARIANTS[variant][1]:
            stack.enter_context(fused_gather.enabled())
        yield


def seconds_of(step: Callable[[], None], device: str) -> tuple[float, float]:
    """The step's time, and on a GPU also that of its kernels alone, for when the host lags."""
    times = []
    for _ in range(15 if device == "cuda" else 5):
        measure.synchronize(device)
        start = time.perf_counter()
        step()
        measure.synchronize(device)
        times.append(time.perf_counter() - start)
    if device == "cpu":
        return (statistics.median(times),) * 2
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(20):
            step()
        measure.synchronize(device)
    busy = sum(event.self_device_time_total for event in profile.key_averages())
    return statistics.median(times), busy / 20 / 1e6


def run(variant: str, batch: int, args: argparse.Namespace, mesh: DeviceMesh) -> dict[str, Any]:
    is_compiled, is_ours = VARIANTS[variant]
    length = args.length if is_ours else -(-args.length // RANKS) * RANKS
    block, kernels = make_block(args.width, mesh), copies.CopyKernels()
    full = torch.randn(batch, length, args.width, dtype=torch.bfloat16, device=args.device)
    x = distribute_tensor(full, mesh, [Shard(1)], src_data_rank=None).requires_grad_()
    grad = x.detach().clone()
    torch.compiler.reset()
    model: Any = torch.compile(block, fullgraph=True, dynamic=is_ours) if is_compiled else block

    def step() -> None:
        torch.autograd.grad(model(x), [x, *block.parameters()], grad)

    options = {"_post_fusion_custom_pass": kernels, "fx_graph_cache": False}
    with setting(variant), torch._inductor.config.patch(options):
        step()
        step()
        seconds, busy = seconds_of(step, args.device)
        return {
            "batch": batch,
            "variant": variant,
            "step ms": seconds * 1e3,
            "busy ms": busy * 1e3,
            "peak MiB": measure.peak_bytes(step, args.device) / 2**20,
            "tensors MiB": measure.peak_tensor_bytes(step) / 2**20,
            "copied MiB": (copies.copied_by_ops(step) + kernels.bytes) / 2**20,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--width", type=int, help="4096 on a GPU, and 512 on the CPU")
    parser.add_argument("--length", type=int, default=1021)
    parser.add_argument("--batches", nargs="+", type=int, default=[4, 1])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    add_output_option(parser)
    args = parser.parse_args()
    args.width = args.width or (4096 if args.device == "cuda" else 512)
    os.environ["FUSED_GATHER_TRANSPORT"] = "staged"
    measure.join_fake_group(RANKS)
    mesh, results = init_device_mesh(args.device, (RANKS,)), []
    setup = f"{hardware(args.device)}, bf16, length {args.length}, width {args.width}"
    for batch in args.batches:
        for variant in args.variants:
            results.append(run(variant, batch, args, mesh))
            progress(str(results[-1]))
            save_json(args.out / "one_rank.json", setup, results)
    print(f"\none rank of {RANKS}: torch {torch.__version__}, {setup}")
    rows = [[f"{x:.2f}" if type(x) is float else str(x) for x in each.values()] for each in results]
    print_table(list(results[0]), rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
