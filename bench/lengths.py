"""What a new length costs on a GPU, beside stock torch padded to 8 and to 128.

The step trains one block of Llama 3 8B under Inductor, with an embedding and a head, as one rank of
8 on the fake process group. So it does all of its local work, and no communication. Each variant
has a process of its own, and they take turns at each length.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import fused_gather
from bench import baselines, measure
from bench.report import add_output_option, hardware, print_table, progress, save_json
from tests import stand_in
from tests.stand_in import symmetric_memory

RANKS = 8
# The multiple that each pads its length to. The first is the baseline.
VARIANTS = {"padded to 8": 8, "padded to 128": 128, "ours": 1}
FIRST_LENGTHS = 2049, 2200
TURNS = 10
LLAMA_3_8B: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def fresh_lengths(count: int) -> list[int]:
    return random.Random(0).sample(range(512, 8193), count)


def make_step(variant: str, batch: int, async_tp: bool = False) -> Callable[[int], None]:
    """For a process that has joined the fake group."""
    config = LlamaConfig(vocab_size=32768, num_hidden_layers=1, use_cache=False, **LLAMA_3_8B)
    with torch.device("cuda"):
        model: Any = LlamaForCausalLM(config)
    mesh, multiple = init_device_mesh("cuda", (RANKS,)), VARIANTS[variant]
    if variant == "ours":
        fused_gather.tensor_parallel(model.bfloat16(), mesh)
    else:
        baselines.by_sequence_parallelism(model.bfloat16(), mesh)
        if async_tp and torch.__version__ < "2.12":
            torch.distributed._symmetric_memory.enable_symm_mem_for_group(
                mesh.get_group().group_name
            )
    model.compile(fullgraph=True, options={"_micro_pipeline_tp": async_tp})

    def step(length: int) -> None:
        padded = -(-length // multiple) * multiple
        tokens = torch.zeros(batch, padded, dtype=torch.long, device="cuda")
        torch._dynamo.maybe_mark_dynamic(tokens, 1)
        model.zero_grad()
        model(tokens).logits.sum().backward()

    return step


def counts_of(run: Callable[[], object]) -> collections.Counter[str]:
    """Only the stand-in counts more than graphs and workspaces."""

    def so_far() -> collections.Counter[str]:
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        counted = stand_in.counts() if stand_in.is_active() else collections.Counter()
        return counted + symmetric_memory.counts + collections.Counter(graphs=graphs)

    before = so_far()
    run()
    return so_far() - before


def _milliseconds(run: Callable[[], object]) -> tuple[float, float]:
    """Until the host is done, and until the GPU is."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    host = time.perf_counter() - start
    torch.cuda.synchronize()
    return host * 1e3, (time.perf_counter() - start) * 1e3


_worker: dict[str, Any] = {}


def _start(variant: str, args: argparse.Namespace) -> None:
    measure.join_fake_group(RANKS, args.rank)
    _worker["memory"] = memory = contextlib.ExitStack()
    memory.enter_context(symmetric_memory.faked())
    _worker["step"] = make_step(variant, args.batch, args.async_tp)
    for length in FIRST_LENGTHS:
        _worker["step"](length)


def _first_step(length: int) -> dict[str, float]:
    step, found = functools.partial(_worker["step"], length), []
    _, first = _milliseconds(lambda: found.append(counts_of(step)))
    return {"length": length, **found[0], "first ms": first}


def _later_steps(length: int) -> list[tuple[float, float]]:
    return [_milliseconds(functools.partial(_worker["step"], length)) for _ in range(3)]


def measure_length(workers: Mapping[str, Executor], length: int) -> dict[str, dict[str, float]]:
    """A time is the fastest of all turns, which are short because a host's speed wanders."""
    found = {name: each.submit(_first_step, length).result() for name, each in workers.items()}
    times: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
    for _, name in itertools.product(range(TURNS), workers):
        times[name] += workers[name].submit(_later_steps, length).result()
    for name, each in found.items():
        each["host ms"], each["step ms"] = map(min, zip(*times[name], strict=True))
    return found


def summarize(runs: dict[str, list[dict[str, float]]]) -> list[dict[str, Any]]:
    """Sums over the lengths, and each length's ratio to the baseline as a median and quartiles."""
    on_stand_in, baseline = stand_in.is_active(), next(iter(runs.values()))
    summed = ["graphs", "workspaces", *(["waits", "modules", "plans"] if on_stand_in else [])]
    compared = ["host ms", *(["launches", "copies"] if on_stand_in else ["first ms", "step ms"])]

    def ratio(run: list[dict[str, float]], name: str) -> str:
        ratios = [own[name] / base[name] for own, base in zip(run, baseline, strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        median = statistics.median(each[name] for each in run)
        return f"{median:.1f}, {middle:.2f}x ({low:.2f} to {high:.2f})"

    return [
        {"variant": variant}
        | {name: str(sum(each.get(name, 0) for each in run)) for name in summed}
        | {name: ratio(run, name) for name in compared}
        for variant, run in runs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--async-tp", action="store_true", help="with no peer to wait for")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rank", type=int, default=RANKS - 1, help="the last has the short shard")
    parser.add_argument("--lengths", type=int, default=30, help="how many, from 512 to 8,192")
    add_output_option(parser)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("there is no CUDA device; for counts, put `python -m tests.stand_in` in front")
    runs: dict[str, list[dict[str, float]]] = {variant: [] for variant in args.variants}
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in runs}
        for started in [worker.submit(_start, name, args) for name, worker in workers.items()]:
            started.result()
        for length in fresh_lengths(args.lengths):
            for name, found in measure_length(workers, length).items():
                runs[name].append(found)
                progress(f"{name}: {found}")
    name = "lengths_async_tp" if args.async_tp else "lengths"
    setup = f"{hardware('cuda')}, batch {args.batch}, rank {args.rank}, {args.lengths} lengths"
    save_json(args.out / f"{name}.json", setup, [{"variant": v, "runs": runs[v]} for v in runs])
    print(f"\n{name}: torch {torch.__version__}, {setup}")
    rows = summarize(runs)
    print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
