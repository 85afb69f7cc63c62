"""The row-copy kernels on one GPU, beside a plain copy and the other ways to pack and unpack."""

import argparse
import functools
import itertools
import statistics
import sys
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from bench.report import Result, add_output_option, hardware, progress, report
from fused_gather._chunk import chunk_rows, shape_with, shard_extent
from fused_gather._native import native

# Split along dim 1.
SHAPES = [
    *("8,2047,4096", "2048,50257"),  # activations and logits
    *("16384,31,128", "116508,9,64"),  # an all-to-all's heads
    *("16384,4099", "65536,1001", "4194304,15", "8388608,7"),  # short and misaligned runs
    *("8,15,4096", "8,50257"),  # decode steps
]
DIM = 1
# In the order of csrc/row_copy/choice.h, each with the longest line that it serves, in bytes.
KERNELS = {"long runs": sys.maxsize, "short runs": sys.maxsize, "short lines": 16 << 10}
ops = torch.ops.fused_gather
# Each contender, and how to tell that its result is right.
Contenders = dict[str, tuple[Callable[[], Tensor], Tensor]]


def stock_unpack(stacked: Tensor, num_ranks: int, size: int) -> Tensor:
    return torch.cat(stacked.chunk(num_ranks), DIM).narrow(DIM, 0, size).contiguous()


def stock_pack(full: Tensor, num_ranks: int) -> Tensor:
    rows = chunk_rows(full.size(DIM), num_ranks)
    padding = [0, 0] * (full.dim() - 1 - DIM) + [0, rows * num_ranks - full.size(DIM)]
    padded = torch.nn.functional.pad(full, padding)
    return torch.cat([padded.narrow(DIM, rank * rows, rows) for rank in range(num_ranks)])


def forced(kind: int, run: Callable[[], Tensor]) -> Tensor:
    native.force_kernel(kind)
    try:
        return run()
    finally:
        native.force_kernel(None)


def contenders_of(full: Tensor, num_ranks: int, direction: str) -> Contenders:
    shape, size = list(full.shape), full.size(DIM)
    sizes = [shard_extent(size, num_ranks, rank)[0] for rank in range(num_ranks)]
    slot_numel = native.Staging(shape, DIM, full.itemsize, num_ranks).slot_numel

    def slots_of(staging: Tensor) -> list[Tensor]:
        shapes = (torch.Size(shape_with(shape, DIM, rows)) for rows in sizes)
        slots = staging.view(num_ranks, -1)
        return [slot[: each.numel()].view(each) for slot, each in zip(slots, shapes, strict=True)]

    staging, stacked = full.new_zeros(num_ranks * slot_numel), stock_pack(full, num_ranks)
    for slot, shard in zip(slots_of(staging), full.split(sizes, DIM), strict=True):
        slot.copy_(shard)
    reused = torch.zeros_like(staging)
    reused_slots, slots = slots_of(reused), slots_of(staging)

    def split_copy() -> Tensor:
        torch.split_with_sizes_copy(full, sizes, DIM, out=reused_slots)
        return reused

    stock: functools.partial[Tensor]
    if direction == "pack":
        kernel = functools.partial(ops._pack, full, DIM, num_ranks, slot_numel), staging
        stock, stock_result = functools.partial(stock_pack, full, num_ranks), stacked
        best_eager: Contenders = {"split_with_sizes_copy": (split_copy, staging)}
        if full.is_cuda and len(full) > 2**16:  # torch may then fail to launch its kernel
            best_eager = {}
    else:
        kernel = functools.partial(ops._unpack, staging, shape, DIM, num_ranks), full
        stock, stock_result = functools.partial(stock_unpack, stacked, num_ranks, size), full
        best_eager = {"one cat": (functools.partial(torch.cat, slots, DIM), full)}

    def inductor(dynamic: bool) -> tuple[Callable[[], Tensor], Tensor]:
        """At dynamic shapes, only the split dim is."""
        tensor, _, *length = stock.args
        tensor = tensor.detach()
        if dynamic:
            torch._dynamo.maybe_mark_dynamic(tensor, DIM)
        like = [tensor.new_empty(0, *length)] if length else []
        if dynamic and like:
            torch._dynamo.maybe_mark_dynamic(like[0], 1)

        def function(x: Tensor, *like: Tensor) -> Tensor:
            return stock.func(x, num_ranks, *[each.size(1) for each in like])

        compiled = torch.compile(function, dynamic=None if dynamic else False, fullgraph=True)
        return functools.partial(compiled, tensor, *like), stock_result

    # A device copy of an odd number of bytes is slower, which would flatter the others.
    aligned = full.view(-1)[: full.numel() // 16 * 16]
    kinds = [
        (name, kind)
        for kind, (name, longest) in enumerate(KERNELS.items())
        if full.is_cuda and full[0].nbytes <= longest
    ]
    return {
        "copy": (aligned.clone, aligned),
        "kernel": kernel,
        **{name: (functools.partial(forced, kind, kernel[0]), kernel[1]) for name, kind in kinds},
        "stock": (stock, stock_result),
        **best_eager,
        "Inductor": inductor(dynamic=False),
        "Inductor, dynamic": inductor(dynamic=True),
    }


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


def compare(shape: list[int], num_ranks: int, direction: str, device: str) -> list[Result]:
    case = f"{shape} / {num_ranks}"
    full = torch.randn(shape, dtype=torch.bfloat16, device=device)
    results = []
    for name, (run, expected) in contenders_of(full, num_ranks, direction).items():
        torch.compiler.reset()
        correct = torch.equal(run().flatten(), expected.flatten())
        seconds = time_on_gpu(run) if device == "cuda" else time_on_cpu(run)
        results.append(Result(case, name, seconds, correct, full.nbytes))
    ratios = (f"{each.contender} {results[0].seconds / each.seconds:.2f}" for each in results[1:])
    progress(f"{direction} {case}: copy {results[0].seconds * 1e6:.1f} us, {', '.join(ratios)}")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="split along dim 1")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 8])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    add_output_option(parser)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("there is no CUDA device; pass --device cpu to measure the CPU copy")
    for direction in ("unpack", "pack"):
        results = []
        for shape, num_ranks in itertools.product(args.shapes, args.ranks):
            lengths = [int(length) for length in shape.split(",")]
            results += compare(lengths, num_ranks, direction, args.device)
        report(args.out / direction, f"{hardware(args.device)}, bf16", results)


if __name__ == "__main__":
    main()
