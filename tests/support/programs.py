"""Runs other programs."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).resolve().parents[2]


def torchrun(num_ranks):
    options = "--standalone", f"--nproc-per-node={num_ranks}", "--local-addr=127.0.0.1"
    return [sys.executable, "-m", "torch.distributed.run", *options]


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def saved_program(function, *inputs, lowered):
    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    program, saved = torch.export.export(Module(), inputs), io.BytesIO()
    torch.export.save(program.run_decompositions() if lowered else program, saved)
    return saved.getvalue()


def peers_program(function, *inputs, lowered):
    """What the next rank exported."""
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, saved_program(function, *inputs, lowered=lowered))
    return torch.export.load(io.BytesIO(everyone[(dist.get_rank() + 1) % len(everyone)])).module()


def commit_a_copy(folder):
    """A git repository of the tree as it is now."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        output_of("git", *command, cwd=folder)
    return folder


def build_and_run(folder, sanitizers, *sources):
    program = folder / "program"
    flags = f"-std=c++20 -O1 -g -Wall -Wextra -Werror -pthread -Icsrc -fsanitize={sanitizers}"
    compiler = os.environ.get("CXX", "c++")
    output_of(
        compiler, *flags.split(), "-fno-sanitize-recover=all", *sources, "-o", program, cwd=ROOT
    )
    # Older sanitizer runtimes crash at random under a newer kernel's address randomisation.
    can_fix_addresses = subprocess.run(["setarch", "-R", "true"]).returncode == 0
    return output_of(*(["setarch", "-R"] if can_fix_addresses else []), program)


def seed_of_the_commit():
    """For a slice of many cases, which so moves on with each commit."""
    return os.environ.get("SWEEP_SEED") or output_of("git", "rev-parse", "HEAD:", cwd=ROOT)[:12]
