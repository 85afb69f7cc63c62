"""python -m tests.gpu: builds, runs the microbenchmarks and the GPU tests, and prints a table.

It needs no network and stops after 8 minutes. Logs and figures go to build/gpu.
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
# Starting NCCL ranks takes longer than most tests, so each job needs one size of group only.
JOBS = {
    f"{name}-{size}-ranks": f"cuda{size} and ({files})"
    for name, files in [
        ("training", "test_training"),
        ("compile", "_compile.py"),
        ("ops", "not test_training and not _compile.py"),
    ]
    for size in (4, 3, 2)
    if (name, size) != ("compile", 4)
}
JOBS["others"] = " and ".join(f"not ({selection})" for selection in JOBS.values())


def run(name, *arguments):
    """Returns whether it passed, and a row for the table."""
    start, log = time.monotonic(), OUT / f"{name}.log"
    print(f"  {name}", flush=True)
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            verdict = "ok" if process.wait(max(0, DEADLINE - start)) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its ranks
    last_line = (log.read_text().splitlines() or [""])[-1][:70]
    return verdict == "ok", f"{name:<24}{verdict:<13}{time.monotonic() - start:4.0f} s  {last_line}"


def run_tests(job):
    return run(job, "-m", "pytest", "-q", "-m", "gpu", "-k", JOBS[job], "-p", "no:cacheprovider")


def main():
    if not torch.cuda.is_available():
        sys.exit("there is no CUDA device; `make test` runs everything that needs none")
    OUT.mkdir(parents=True, exist_ok=True)
    rows = [run("build", "-m", "fused_gather", "info")]
    # Alone, and first, so that the figures exist whatever the tests do.
    rows.append(run("benchmark", "-m", "bench.kernel", "--out", OUT))
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as pool:
        rows += pool.map(run_tests, JOBS)
    print((OUT / "benchmark.log").read_text().rpartition("\n\n")[2])
    print(*(row for _, row in rows), f"Logs and figures are in {OUT}", sep="\n")
    sys.exit(not all(passed for passed, _ in rows))


if __name__ == "__main__":
    main()
