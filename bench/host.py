"""The CPU's share of a call, and of tracing one, on the fake process group."""

import argparse
import os
import time
import timeit

import torch
import torch.distributed as dist

import fused_gather
from bench import measure
from bench.report import Result, add_output_option, hardware, print_table, report


def calls(num_ranks: int = 8) -> list[Result]:
    measure.join_fake_group(num_ranks)
    shard, output = torch.ones(2, 1, 8), torch.empty(2 * num_ranks, 1, 8)
    leaf = shard.clone().requires_grad_()
    contenders = {
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(output, shard),
        "gather_unpad": lambda: fused_gather.gather_unpad(shard, 1, num_ranks),
        "with a gradient": lambda: fused_gather.gather_unpad(leaf, 1, num_ranks),
    }
    rounds = [
        {name: timeit.timeit(run, number=1000) / 1000 for name, run in contenders.items()}
        for _ in range(30)
    ]
    is_right = contenders["with a gradient"]().shape == (2, num_ranks, 8)
    dist.destroy_process_group()
    times = {name: min(each[name] for each in rounds) for name in contenders}
    return [
        Result("[2, 1, 8]", name, each, is_right, output.nbytes) for name, each in times.items()
    ]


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
    seconds_to_trace(2)  # the compiler's one-time set-up
    rows = [[str(n), f"{seconds_to_trace(n):.2f}"] for n in args.ranks]
    print_table(["ranks", "seconds to trace gather_ragged"], rows)


if __name__ == "__main__":
    main()
