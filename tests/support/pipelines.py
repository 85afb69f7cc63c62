"""Ways to run and to count the pipelines that overlap a collective with its matmuls."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from fused_gather._collectives.matmul import pipelined
from fused_gather._torch import symmetric_memory
from tests import stand_in
from tests.stand_in.symmetric_memory import Workspace, faked

ASYNC_TP = {"_micro_pipeline_tp": True}
_KINDS = "gather_and_consume", "produce_and_exchange"


class SharedWorkspace(Workspace):
    """Memory that CPU ranks really share."""

    @classmethod
    def empty_strided_p2p(cls, size, stride, dtype, device, name):
        descriptor, paths = os.memfd_create("workspace"), [None] * dist.get_world_size()
        os.ftruncate(descriptor, size[0])
        dist.all_gather_object(paths, f"/proc/{os.getpid()}/fd/{descriptor}")
        buffers = [torch.from_file(path, True, size[0], dtype=dtype) for path in paths]
        dist.barrier()
        os.close(descriptor)
        buffers[dist.get_rank()].peers = buffers
        return buffers[dist.get_rank()]

    def __init__(self, tensor):
        super().__init__(tensor)
        self.buffers = tensor.peers

    def barrier(self, channel=0):
        dist.barrier()


@contextlib.contextmanager
def _on_the_cpu():
    """Torch's own pipelines, with their streams run in turn."""
    stream = mock.MagicMock(**{"is_capturing.return_value": False, "__exit__.return_value": False})
    with (
        faked(SharedWorkspace),
        mock.patch.object(symmetric_memory, "exists_on", lambda _: True),
        mock.patch.object(_symmetric_memory, "_get_backend_stream", lambda: stream),
        mock.patch.multiple(
            torch.cuda,
            current_stream=lambda: stream,
            current_device=int,
            is_current_stream_capturing=bool,
            _sleep=id,
        ),
        mock.patch.multiple(torch.accelerator, current_stream=lambda: stream),
        mock.patch.object(_symmetric_memory, "torch", _TorchWithADevice()),
    ):
        yield


class _TorchWithADevice:
    def __getattr__(self, name):
        if name == "accelerator":
            return mock.Mock(wraps=torch.accelerator, current_device_index=lambda: "cpu")
        return getattr(torch, name)


def _recorded(kind):
    function = getattr(symmetric_memory, kind)

    def record(*args):
        with torch.profiler.record_function(f"pipeline::{kind}"):
            function(*args)

    return record


@contextlib.contextmanager
def running_on(world, fewest_rows=1):
    """On GPUs, which the ranks may share, they run over real symmetric memory."""
    with contextlib.ExitStack() as stack:
        if world.device == "cpu":
            stack.enter_context(_on_the_cpu())
        elif stand_in.is_active():
            stack.enter_context(faked())
        for patch in (
            mock.patch.dict(
                os.environ,
                TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1",
                TORCH_SYMM_MEM_DISABLE_MULTICAST="1",
            ),
            mock.patch.dict(symmetric_memory._connected, clear=True),
            mock.patch.object(pipelined, "FEWEST_ROWS_OF_A_RANK", fewest_rows),
            mock.patch.multiple(symmetric_memory, **{kind: _recorded(kind) for kind in _KINDS}),
        ):
            stack.enter_context(patch)
        yield


def sent_by(function):
    """The pipelines, ours and torch's, and the plain collectives that it runs, in order."""
    function()  # the profiler would also see the calls that compiling makes
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()

    def is_sending(event):
        return event is not None and event.name.startswith(("pipeline::", "symm_mem::f", "c10d::"))

    def is_inner(event):
        return (parent := event.cpu_parent) is not None and (is_sending(parent) or is_inner(parent))

    return [event.name for event in profile.events() if is_sending(event) and not is_inner(event)]


def count_pipelines(function):
    """How many of ours gather, and how many reduce-scatter."""
    names = sent_by(function)
    assert not [name for name in names if name.startswith("symm_mem")], names
    return tuple(names.count(f"pipeline::{kind}") for kind in _KINDS)
