"""python -m tests.gpu [JOB ...]: builds, then runs the GPU tests and the benchmarks.

It needs no network and stops after 8 minutes. Each job's verdict is printed as it ends, its log
grows in build/gpu as it runs, and a failure stops no other job.
"""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
OUT = ROOT / "build" / "gpu"
DEADLINE = time.monotonic() + 470
# So that tests which hang leave time for the benchmarks.
TEST_SECONDS = 230
# Each job's paths and its one size of group: starting NCCL ranks takes longer than most tests.
# What has never run on a GPU goes first.
TESTS = {
    "async-tp": ("matmul/test_async_tp.py", 2),
    "matmul-2": ("matmul", 2),
    "matmul-3": ("matmul", 3),
    "short-lengths": ("patches/test_short_lengths.py", 4),
    "passes": ("patches/test_passes.py", 2),
    "examples": ("examples", 3),
    "collectives-2": ("collectives transport", 2),
    "collectives-3": ("collectives transport ops", 3),
    "ops-2": ("ops", 2),
    "dtensor-2": ("patches", 2),
    "dtensor-3": ("patches", 3),
    "ranks-4": (".", 4),
    "others": (".", None),
}
# These need the GPU to themselves.
BENCHMARKS = {"one-rank": ("bench.one_rank", "--device=cuda"), "kernel": ("bench.kernel",)}


def run(name, *arguments, seconds=float("inf")):
    """Returns whether it passed."""
    start, log = time.monotonic(), OUT / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(max(0, min(seconds, DEADLINE - start))) else "ok"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its ranks
    last_line = (log.read_text().splitlines() or [""])[-1][:70]
    print(f"{name:<16}{verdict:<13}{time.monotonic() - start:4.0f} s  {last_line}", flush=True)
    return verdict == "ok"


def run_tests(job):
    """Those that no earlier job has."""

    def selection(paths, size):
        files = " or ".join(Path(path).name or "test" for path in paths.split())
        return f"(({files}) and cuda{size or ''})"

    earlier = list(TESTS.values())[: list(TESTS).index(job)]
    chosen = [f"not {selection(*each)}" for each in earlier]
    chosen += [] if TESTS[job][1] is None else [selection(*TESTS[job])]
    options = "-v", "--tb=short", "-m", "gpu", "-k", " and ".join(chosen), "-p", "no:cacheprovider"
    return run(job, "-m", "pytest", *options, seconds=TEST_SECONDS)


def main():
    if not torch.cuda.is_available():
        sys.exit("there is no CUDA device; `make test` runs everything that needs none")
    jobs = sys.argv[1:] or [*TESTS, *BENCHMARKS]
    OUT.mkdir(parents=True, exist_ok=True)
    passed = [run("build", "-m", "fused_gather", "info")]
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) * 3 // 4)) as pool:
        passed += pool.map(run_tests, [job for job in jobs if job in TESTS])
    for job in (job for job in jobs if job not in TESTS):
        passed.append(run(job, "-m", *BENCHMARKS[job], "--out", OUT))
    print(f"Logs and figures are in {OUT}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
