"""The CPU's share of a call, and of tracing one, on the fake process group."""

import argparse
import functools
import os
import time
import timeit
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fused_gather
from bench import measure
from bench.report import Result, add_output_option, hardware, print_table, report
from fused_gather import _groups
from tests.stand_in import symmetric_memory


def _fastest(contenders: Mapping[str, Callable[[], object]], calls: int) -> dict[str, float]:
    rounds = [
        {name: timeit.timeit(run, number=calls) / calls for name, run in contenders.items()}
        for _ in range(30)
    ]
    return {name: min(each[name] for each in rounds) for name in contenders}


def calls(num_ranks: int = 8) -> list[Result]:
    measure.join_fake_group(num_ranks, num_ranks - 1)  # whose shard is short at an uneven size
    shard, output = torch.ones(2, 1, 8), torch.empty(2 * num_ranks, 1, 8)
    leaf, mesh = shard.clone().requires_grad_(), init_device_mesh("cpu", (num_ranks,))
    contenders: dict[str, Callable[[], Any]] = {
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(output, shard),
        "gather_unpad": lambda: fused_gather.gather_unpad(shard, 1, num_ranks),
        "with a gradient": lambda: fused_gather.gather_unpad(leaf, 1, num_ranks),
        "uneven": lambda: fused_gather.gather_unpad(shard, 1, 2 * num_ranks - 1),
        "uneven, on a mesh": lambda: fused_gather.gather_unpad(shard, 1, 2 * num_ranks - 1, mesh),
    }
    times = _fastest(contenders, calls=1000)
    is_right = contenders["with a gradient"]().shape == (2, num_ranks, 8)
    dist.destroy_process_group()
    return [
        Result("[2, 1, 8]", name, each, is_right, output.nbytes) for name, each in times.items()
    ]


def pipelines(num_ranks: int = 8) -> list[Result]:
    """A gather with its matmul and a matmul with its reduce-scatter, with no peer to wait for."""
    measure.join_fake_group(num_ranks)
    name, empty = _groups.name_of(None), functools.partial(torch.empty, device="cuda")
    shard, up, down = empty(600, 64), empty(64, 32), empty(32, 64)
    shard_4d, ours = shard[None, :, None], torch.ops.fused_gather

    def torchs() -> torch.Tensor:
        _, (hidden,) = torch.ops.symm_mem.fused_all_gather_matmul(shard, [up], 0, name)
        return torch.ops.symm_mem.fused_matmul_reduce_scatter(hidden, down, "sum", 0, name)

    def our_own() -> torch.Tensor:
        _, hidden = ours._pipelined_gather_matmul(shard_4d, 600 * num_ranks, [up], name)
        return ours._pipelined_matmul_reduce_scatter([hidden], [down], 600, "sum", name)

    contenders = {"torch's pipelines": torchs, "ours": our_own}
    with symmetric_memory.faked():
        is_right = torchs().numel() == our_own().numel()
        times = _fastest(contenders, calls=10)
    dist.destroy_process_group()
    return [Result("[600, 64]", name, each, is_right, shard.nbytes) for name, each in times.items()]


def seconds_to_trace(num_ranks: int) -> float:
    measure.join_fake_group(num_ranks)
    torch.compiler.reset()
    gather = torch.compile(
        fused_gather.gather_ragged, backend="aot_eager", fullgraph=True, dynamic=True
    )
    start = time.perf_counter()
    gather(torch.ones(2, 8), 0, list(range(2, num_ranks + 2)))
    seconds = time.perf_counter() - start
    dist.destroy_process_group()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--ranks", nargs="+", type=int, default=[64, 256, 1024], help="to trace for"
    )
    add_output_option(parser)
    args = parser.parse_args()
    os.environ["FUSED_GATHER_TRANSPORT"] = "staged"
    torch.set_num_threads(1)
    report(args.out / "host", hardware("cpu"), calls())
    if torch.cuda.is_available():
        report(args.out / "host_pipelines", hardware("cuda"), pipelines())
    seconds_to_trace(2)  # the compiler's one-time set-up
    rows = [[str(n), f"{seconds_to_trace(n):.2f}"] for n in args.ranks]
    print_table(["ranks", "seconds to trace gather_ragged"], rows)


if __name__ == "__main__":
    main()
