"""Ways to run and to count async tensor parallel's pipelines."""

import contextlib
import os
from unittest import mock

import torch
from torch.distributed import _symmetric_memory as symm_mem

ASYNC_TP = {"_micro_pipeline_tp": True}
_OPS = (
    "fused_all_gather_matmul",
    "fused_matmul_reduce_scatter",
    "fused_scaled_matmul_reduce_scatter",
)


@contextlib.contextmanager
def stand_ins():
    """Torch's own fallbacks serve as its pipelines. They send the same rows in the same order."""
    with (
        torch.library._scoped_library("symm_mem", "IMPL") as library,
        symm_mem._test_mode(),
        mock.patch("torch.distributed.is_nccl_available"),  # a CPU build skips the pass
    ):
        for name in _OPS:
            library.impl(name, getattr(symm_mem, f"_{name}_fallback"), "CPU")
        yield


@contextlib.contextmanager
def running_on(world):
    """The real pipelines on GPUs, which the ranks may share."""
    with mock.patch.dict(os.environ, TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1"):
        if world.device == "cuda":
            symm_mem.enable_symm_mem_for_group(world.mesh.get_group().group_name)
            symm_mem.enable_symm_mem_for_group(world.name)
        with stand_ins() if world.device == "cpu" else contextlib.nullcontext():
            yield


def sent_by(function):
    """The pipelines and the plain collectives that it runs, in order."""
    function()  # the profiler would also see the calls that compiling makes
    with torch.profiler.profile(record_shapes=True) as profile:
        function()

    def is_sending(event):
        return event is not None and event.name.startswith(("symm_mem::fused", "c10d::"))

    def is_inner(event):
        return (parent := event.cpu_parent) is not None and (is_sending(parent) or is_inner(parent))

    return [event.name for event in profile.events() if is_sending(event) and not is_inner(event)]


def count_pipelines(function):
    """How many gather, and how many reduce-scatter."""
    names = [name for name in sent_by(function) if name.startswith("symm_mem")]
    return tuple(
        sum(kind in name.partition("::")[2] for name in names)
        for kind in ("gather", "reduce_scatter")
    )
