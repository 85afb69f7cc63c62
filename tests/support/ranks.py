"""Real rank processes that run test functions, and stay up between them."""

import contextlib
import datetime
import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import signal
import tempfile
import time
import traceback
from unittest import mock

import pytest
import torch
import torch._inductor.config
import torch.distributed as dist

import fused_gather
from tests import stand_in
from tests.stand_in import library

# CPU ranks fork from a server that has imported all this once. CUDA does not survive a fork.
PRELOADED = [
    *("tests.support.warm_up", "fused_gather", "pytest", "torch.distributed.fsdp"),
    *("transformers.models.llama.modeling_llama", "diffusers.models.transformers.transformer_flux"),
    "trl.trainer.sft_trainer",
]
multiprocessing.set_forkserver_preload(PRELOADED)
TIMEOUT_SECONDS = 600


class Skipped(str):
    """The result of a test that skipped itself, with the reason."""


def _share_one_gpu(rank):
    """NCCL refuses two ranks on one GPU, unless it takes them for separate hosts."""
    os.environ.update(
        NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1", NCCL_MNNVL_ENABLE="0"
    )


def _serve(pipe, rank, num_ranks, device, folder):
    faulthandler.register(signal.SIGUSR1, os.open(f"{folder}/{rank}", os.O_WRONLY | os.O_CREAT))
    if device == "cuda":
        if torch.cuda.device_count() < num_ranks:
            _share_one_gpu(rank)
        torch.cuda.set_device(rank % torch.cuda.device_count())
    is_alone = (device, num_ranks) == ("stand-in", 1)
    if not is_alone:
        dist.init_process_group(
            "gloo" if device == "cpu" else "cuda:gloo" if stand_in.is_active() else "nccl",
            f"file://{folder}/store",
            datetime.timedelta(seconds=TIMEOUT_SECONDS),
            num_ranks,
            rank,
        )
    # Scalar C++ compiles a third faster. Tests that need the default use vectorized().
    torch._inductor.config.cpp.simdlen = 1
    # Tracing allocates fast, and the default has the collector walk all of torch's objects.
    gc.freeze()
    gc.set_threshold(50_000)
    with contextlib.suppress(EOFError):
        while True:
            function, kwargs, environment = pipe.recv()
            before = dict(os.environ)
            os.environ.update(environment)
            torch.manual_seed(0)
            try:
                pipe.send((True, function(**kwargs)))
            except pytest.skip.Exception as skip:
                pipe.send((True, Skipped(skip.msg)))
            except BaseException:
                pipe.send((False, traceback.format_exc()))
            os.environ.clear()
            os.environ.update(before)
            fused_gather.disable()
            torch.compiler.reset()
            if is_alone and dist.is_initialized():
                dist.destroy_process_group()


# Python maps and unmaps a piece of its stack whenever a call crosses into a new one, which takes
# a sixth of the time of tracing. A huge frame gets a piece with room for all calls below it.
_serve.__code__ = _serve.__code__.replace(co_stacksize=2**17)


class Ranks:
    def __init__(self, num_ranks, device="cpu"):
        self._folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
        self._pipes, self.processes = [], []
        for rank in range(num_ranks):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, num_ranks, device, self._folder.name)
            self.processes.append(context.Process(target=_serve, args=arguments))
            with mock.patch.dict(os.environ, library.environment() if device == "stand-in" else {}):
                self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def run(self, function, kwargs=None, environment=None, dying=()):
        """Each rank's result. Fails if any rank raises or hangs, or dies unless it is `dying`."""
        for pipe, process in zip(self._pipes, self.processes, strict=True):
            if process.is_alive():
                pipe.send((function, kwargs or {}, environment or {}))
        results, failures = {}, {}
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in dying}
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while ready := waiting and multiprocessing.connection.wait(
            waiting, max(0, deadline - time.monotonic())
        ):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    succeeded, value = pipe.recv()
                except (EOFError, ConnectionError):
                    self.processes[rank].join(5)
                    succeeded, value = False, f"died with exit code {self.processes[rank].exitcode}"
                (results if succeeded else failures)[rank] = value
                if not succeeded:  # its peers may now wait for ever
                    deadline = min(deadline, time.monotonic() + 3)
        failures |= {rank: f"did not finish\n{self._stacks(rank)}" for rank in waiting.values()}
        if failures:
            raise AssertionError("".join(f"\nrank {rank}: {why}" for rank, why in failures.items()))
        return [results.get(rank) for rank in range(len(self._pipes))]

    def _stacks(self, rank):
        path = pathlib.Path(self._folder.name, str(rank))
        if not (path.exists() and self.processes[rank].is_alive()):
            return ""
        os.kill(self.processes[rank].pid, signal.SIGUSR1)
        time.sleep(0.5)
        return path.read_text()

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
