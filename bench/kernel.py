"""The unpack kernel on one GPU, beside a plain copy and the other ways to drop padding."""

import argparse
import functools
import statistics
import sys
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from bench.report import Result, add_output_option, hardware, progress, report
from fused_gather._chunk import chunk_rows, shape_with
from fused_gather._native import native

# Split along dim 1.
SHAPES = [
    *("1,8191,8192", "8,2047,4096", "2048,50257"),
    *("65536,1001", "4194304,15"),  # short and very short rows
    *("1,15,8192", "8,15,4096", "8,50257"),  # decode steps
]
DIM = 1
LARGE_BYTES = 64 * 2**20


def stock(stacked: Tensor, num_ranks: int, size: int) -> Tensor:
    return torch.cat(stacked.chunk(num_ranks), DIM).narrow(DIM, 0, size).contiguous()


def one_cat(stacked: Tensor, num_ranks: int, size: int) -> Tensor:
    rows = stacked.size(DIM)
    slots = enumerate(stacked.chunk(num_ranks))
    return torch.cat([x.narrow(DIM, 0, max(0, min(rows, size - r * rows))) for r, x in slots], DIM)


def time_on_gpu(run: Callable[[], Tensor], calls: int = 10) -> float:
    """Replays a CUDA graph, so that small sizes show the GPU's time and not Python's."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            run()
    times = []
    for _ in range(11):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / calls)
    return statistics.median(times)


def time_on_cpu(run: Callable[[], Tensor]) -> float:
    return statistics.median(timeit.repeat(run, number=1, repeat=11))


def compare(shape: list[int], num_ranks: int, device: str) -> list[Result]:
    case = f"{shape} / {num_ranks}"
    progress(case)
    full = torch.randn(shape, dtype=torch.bfloat16, device=device)
    shard_shape = shape_with(shape, DIM, chunk_rows(shape[DIM], num_ranks))
    stacked = full.new_zeros(num_ranks, *shard_shape)
    staging = full.new_zeros(
        num_ranks, native.Staging(shape, DIM, full.itemsize, num_ranks).slot_numel
    )
    for rank, shard in enumerate(full.chunk(num_ranks, DIM)):
        stacked[rank].narrow(DIM, 0, shard.size(DIM)).copy_(shard)
        staging[rank, : shard.numel()] = shard.reshape(-1)
    arguments = stacked.flatten(0, 1), num_ranks, shape[DIM]
    torch.compiler.reset()
    contenders: dict[str, Callable[[], Tensor]] = {
        "copy": full.clone,
        "kernel": functools.partial(torch.ops.fused_gather._unpack, staging, shape, DIM, num_ranks),
        "stock": functools.partial(stock, *arguments),
        "one cat": functools.partial(one_cat, *arguments),
        "Inductor": functools.partial(torch.compile(stock, dynamic=False), *arguments),
    }
    results = []
    for name, run in contenders.items():
        correct = torch.equal(run(), full)
        seconds = time_on_gpu(run) if device == "cuda" else time_on_cpu(run)
        results.append(Result(case, name, seconds, correct, full.nbytes))
    return results


def print_targets(results: list[Result]) -> None:
    seconds = {(result.case, result.contender): result.seconds for result in results}
    print("\nFrom 64 MiB up. Targets: 0.90x the copy, and 1.80x stock where it makes two passes.")
    for result in results:
        if result.contender == "kernel" and result.output_bytes >= LARGE_BYTES:
            copy, stock = (
                seconds[result.case, name] / result.seconds for name in ("copy", "stock")
            )
            rate = 2 * result.output_bytes / result.seconds / 1e9
            print(f"{result.case:<24}{rate:7.0f} GB/s{copy:7.2f}x the copy{stock:7.2f}x stock")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="split along dim 1")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    add_output_option(parser)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("there is no CUDA device; pass --device cpu to measure the CPU copy")
    results = []
    for shape in args.shapes:
        for num_ranks in args.ranks:
            results += compare([int(length) for length in shape.split(",")], num_ranks, args.device)
    report(args.out / "kernel", f"{hardware(args.device)}, bf16", results)
    print_targets(results)


if __name__ == "__main__":
    main()
