"""Builds, then runs the GPU's tests and benchmarks, the most valuable first. It needs no network.

After each job it writes report.md and logs.tar.gz anew, so a run that is cut short loses only the
jobs that were running. A failure stops no other job.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from tests import stand_in

ROOT = Path(__file__).resolve().parents[1]
OUT_OF_TIME = "out of time"


@dataclass
class Job:
    name: str
    arguments: list[str]
    # So that one that hangs leaves time for the others.
    seconds: int


_taken = []


def tests(name, paths, ranks="", seconds=230):
    """Those that no earlier job has. One size of group, as starting NCCL outlasts most tests."""
    files = " or ".join(Path(path).name or "test" for path in paths.split())
    own = f"(({files}) and cuda{ranks})" if ranks else f"({files})"
    chosen = " and ".join([own, *(f"not {each}" for each in _taken)])
    _taken.append(own)
    options = "-v", "--tb=short", "-p", "no:cacheprovider"
    return Job(name, ["pytest", *options, "-m", "gpu", "-k", chosen], seconds)


def benchmark(name, command, seconds):
    return Job(name, [*command.split(), "--out", f"{{logs}}/{name}"], seconds)


_SHAPES = "8,2047,4096 2048,50257 65536,1001 4194304,15 8,15,4096"
# A stage is a list of steps. A step's jobs run at once, and a benchmark has the GPU to itself.
STAGES = {
    "kernel": [
        [tests("kernel-tests", "row_copy", seconds=60)],
        [benchmark("kernel", f"bench.kernel --shapes {_SHAPES}", 120)],
    ],
    "values": [
        [
            tests("gpu-path", "gpu_path", seconds=150),
            tests("context-parallel-2", "context_parallel", 2, 150),
            tests("tensor-parallel-2", "tensor_parallel", 2, 150),
            tests("long", "test_spans.py test_masks.py test_logits.py", seconds=150),
            tests("kinds", "test_attention_kinds.py test_offloading.py", seconds=150),
            tests("odd-heads", "test_odd_heads.py", seconds=150),
            tests("images", "test_windows.py test_images.py", seconds=150),
            tests("scans", "test_scans.py test_finding.py", seconds=150),
            tests("sums", "test_sums.py", seconds=150),
            tests("trainer-2", "test_trainer.py test_accelerate.py", 2, 150),
            tests("calls-2", "test_calls.py", 2, 150),
            tests("gradients-2", "test_gradients.py", 2, 150),
            tests("agreement-2", "test_agreement.py", 2, 150),
            tests("two-dims", "test_two_dims.py", 4, 150),
            tests("parameters-2", "test_parameters.py test_other_libraries.py", 2, 150),
            tests("outputs-2", "test_outputs.py", 2, 150),
            tests("context-parallel-4", "context_parallel", 4, 150),
            tests("tensor-parallel-4", "tensor_parallel", 4, 150),
            tests("attention-2", "test_attention.py", 2, 150),
            tests("trainer-4", "test_trainer.py test_accelerate.py", 4, 150),
            tests("trl-2", "test_trl.py", 2, 150),
            tests("examples", "examples", seconds=150),
        ]
    ],
    "lengths": [[benchmark("lengths", "bench.lengths", 180)]],
    "async-tp": [
        [
            tests("async-tp-2", "test_async_tp.py", 2, 120),
            tests("matmul-2", "matmul", 2, 120),
            tests("matmul-3", "matmul", 3, 120),
        ],
        [benchmark("lengths-async-tp", "bench.lengths --async-tp --lengths 8", 120)],
    ],
    "rest": [
        [
            tests("collectives-2", "collectives transport", 2),
            tests("collectives-3", "collectives transport ops", 3),
            tests("ops-2", "ops", 2),
            tests("passes", "test_passes.py", 2),
            tests("dtensor-2", "patches", 2),
            tests("dtensor-3", "patches", 3),
            tests("models-2", "models", 2),
            tests("short-lengths", "test_short_lengths.py", 4),
            tests("ranks-4", ".", 4),
            tests("others", "."),
        ],
        [benchmark("lengths-batch-4", "bench.lengths --batch 4 --lengths 8", 120)],
        [benchmark("memory", "bench.memory", 90)],
        [benchmark("vae", "bench.vae --memory", 120)],
        [benchmark("one-rank", "bench.one_rank --device=cuda", 200)],
        [benchmark("kernel-all-shapes", "bench.kernel", 300)],
    ],
}
BUILD = Job("build", ["fused_gather", "info"], 240)


class Run:
    def __init__(self, out, logs, seconds, resumes):
        self.out, self.logs, self.deadline = out, logs, time.monotonic() + seconds
        self.verdicts, self._lock = {}, threading.Lock()
        out.mkdir(parents=True, exist_ok=True)
        if resumes:
            with tarfile.open(out / "logs.tar.gz") as archive:
                archive.extractall(logs)  # written by this program
            self.verdicts = json.loads((logs / "verdicts.json").read_text())

    def verdict(self, job):
        return self.verdicts.get(job.name, ["not run"])[0]

    def __call__(self, job):
        start = time.monotonic()
        if start >= self.deadline or (job is not BUILD and self.verdict(job) in ("ok", "FAILED")):
            return
        arguments = [each.replace("{logs}", str(self.logs)) for each in job.arguments]
        with (self.logs / f"{job.name}.log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", *arguments],
                cwd=ROOT,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                verdict = (
                    "FAILED" if process.wait(min(job.seconds, self.deadline - start)) else "ok"
                )
            except subprocess.TimeoutExpired:
                verdict = OUT_OF_TIME
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with its ranks
        with self._lock:
            self.verdicts[job.name] = verdict, round(time.monotonic() - start)
            print(f"{job.name:<20}{verdict:<13}{self.verdicts[job.name][1]:4} s", flush=True)
            self.save()

    def save(self):
        (self.logs / "verdicts.json").write_text(json.dumps(self.verdicts))
        with tarfile.open(self.out / "partial", "w:gz") as archive:
            archive.add(self.logs, ".")
        (self.out / "partial").replace(self.out / "logs.tar.gz")
        (self.out / "report.md").write_text(self.report())

    def report(self):
        lines = [f"# {torch.cuda.get_device_name()}, torch {torch.__version__}", ""]
        if stand_in.is_active():
            lines += [
                "A rehearsal. No kernel ran, so tests of values fail and times mean nothing.",
                "",
            ]
        lines += ["| Job | Verdict | Seconds | Tests |", "|---|---|---|---|"]
        details = []
        for job in [BUILD, *jobs_of(STAGES)]:
            path = self.logs / f"{job.name}.log"
            log = path.read_text(errors="replace") if path.exists() else ""
            outcomes = re.findall(r"^(tests/\S+::.*?) (PASSED|FAILED)\b", log, re.M)
            failed = [f"- `{test}`" for test, outcome in outcomes if outcome == "FAILED"]
            passed = f"{len(outcomes) - len(failed)} of {len(outcomes)} passed" if outcomes else ""
            seconds = self.verdicts.get(job.name, ["", ""])[1]
            lines.append(f"| {job.name} | {self.verdict(job)} | {seconds} | {passed} |")
            if shown := failed or re.findall(r"^(?:\w+: torch .*\n(?:.*\n)?)?\|.*", log, re.M):
                details += ["", f"## {job.name}", "", *shown]
        return "\n".join([*lines, *details, ""])


def jobs_of(stages):
    return [job for stage in stages for step in STAGES[stage] for job in step]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; all by default")
    parser.add_argument("--minutes", type=float, default=9.5, help="after which it stops")
    parser.add_argument("--resume", action="store_true", help="skip the jobs that ended in --out")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)!r}; pick from {', '.join(STAGES)}")
    if args.resume and not (args.out / "logs.tar.gz").exists():
        parser.error(f"{args.out} has no logs.tar.gz to resume from; leave out --resume")
    if not torch.cuda.is_available():
        sys.exit("there is no CUDA device; to rehearse, put `python -m tests.stand_in` in front")
    os.environ.setdefault(
        "TORCH_CUDA_ARCH_LIST", "{}.{}".format(*torch.cuda.get_device_capability())
    )
    stages = args.stages or list(STAGES)
    with tempfile.TemporaryDirectory() as logs:
        run = Run(args.out, Path(logs), args.minutes * 60, args.resume)
        run(BUILD)
        with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) * 3 // 4)) as pool:
            for step in (step for stage in stages for step in STAGES[stage]):
                list(pool.map(run, step))
    verdicts = {run.verdict(job) for job in [BUILD, *jobs_of(stages)]}
    more = "; --resume runs what is left" if verdicts - {"ok", "FAILED"} else ""
    print(f"See {args.out / 'report.md'}{more}")
    sys.exit(verdicts != {"ok"})


if __name__ == "__main__":
    main()
