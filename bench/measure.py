"""Starting ranks, and measuring time and memory on them."""

import contextlib
import ctypes
import itertools
import os
import re
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from bench.report import Result, hardware, progress


def _rank_main(rank: int, size: int, store: str, device: str, main: Callable[[], None]) -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)))
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", store, rank=rank, world_size=size
    )
    main()
    dist.barrier()  # gloo can abort if Python exits while it still holds a tensor
    dist.destroy_process_group()


def under_mpirun() -> bool:
    return "OMPI_COMM_WORLD_RANK" in os.environ


def launch(main: Callable[[], None], num_ranks: int, device: str) -> None:
    """Runs `main` on the ranks of torchrun or mpirun, or else on ranks of its own."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if "RANK" in os.environ:
        _rank_main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://", device, main)
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        if under_mpirun():
            from mpi4py.MPI import COMM_WORLD as world

            _rank_main(world.rank, world.size, world.bcast(store), device, main)
            world.barrier()
        else:
            spawn(_rank_main, (num_ranks, store, device, main), num_ranks)


def join_fake_group(num_ranks: int, rank: int = 0) -> None:
    """This process is that rank, and its collectives return at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=num_ranks)


def describe_ranks(device: str) -> str:
    return f"{dist.get_world_size()} ranks on {dist.get_backend()}, {hardware(device)}"


def worst(value: float) -> float:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return max(values)


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def seconds(run: Callable[[], object], device: str) -> float:
    """On the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    run()
    synchronize(device)
    return worst(time.perf_counter() - start)


def beside(times: list[float], ours: list[float]) -> list[str]:
    """The median time, and the median and the quartiles of each round's ratio to ours."""
    low, middle, high = statistics.quantiles(x / y for x, y in zip(times, ours, strict=True))
    return [f"{statistics.median(times) * 1e3:.1f} ms", f"{middle:.2f}x ({low:.2f} to {high:.2f})"]


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def peak_tensor_bytes(run: Callable[[], object]) -> int:
    """What torch's allocators held at once. It misses what another thread frees, as gloo's do."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate(change for _, change in changes), default=0)


def peak_bytes(run: Callable[[], object], device: str) -> int:
    """On the CPU this is resident memory, so it includes the backend's own buffers."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    run()
    return _status_bytes("VmHWM") - before


@contextlib.contextmanager
def staged() -> Iterator[None]:
    before = os.environ.get("FUSED_GATHER_TRANSPORT", "auto")
    os.environ["FUSED_GATHER_TRANSPORT"] = "staged"
    try:
        yield
    finally:
        os.environ["FUSED_GATHER_TRANSPORT"] = before


@dataclass
class Contender:
    run: Callable[[], torch.Tensor]
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    # For a contender whose result is not the case's.
    expected: torch.Tensor | None = None


def _seconds_per_call(contender: Contender, calls: int, device: str) -> float:
    with contender.setting():
        dist.barrier()
        # Ranks leave gloo's barrier far apart. A collective that is not timed lines them up.
        contender.run()
        synchronize(device)
        if device == "cpu":
            # The median, because one call in many waits tens of milliseconds for fresh pages.
            return worst(statistics.median(timeit.repeat(contender.run, number=1, repeat=calls)))
        start = time.perf_counter()
        for _ in range(calls):
            contender.run()
        synchronize(device)
        return worst(time.perf_counter() - start) / calls


def compare(
    case: str, contenders: dict[str, Contender], expected: torch.Tensor, rounds: int
) -> list[Result]:
    """The median over rounds of the slowest rank's time. Contenders take turns in each round."""
    if dist.get_rank() == 0:
        progress(case)
    device = expected.device.type
    output_bytes = int(worst(expected.nbytes))
    results, calls = {}, {}
    for name, contender in contenders.items():
        with contender.setting():
            wanted = expected if contender.expected is None else contender.expected
            correct = not worst(not torch.equal(contender.run(), wanted))
            # Below this the allocator's own granularity hides it.
            measurable = output_bytes >= 4 * 2**20
            peak = int(worst(peak_bytes(contender.run, device))) if measurable else None
        results[name] = Result(case, name, 0, correct, output_bytes, peak)
        calls[name] = max(3, int(0.15 / _seconds_per_call(contender, 3, device)))
    times = [
        {name: _seconds_per_call(each, calls[name], device) for name, each in contenders.items()}
        for _ in range(rounds)
    ]
    for name, result in results.items():
        result.seconds = statistics.median(round_[name] for round_ in times)
    return list(results.values())
