"""Ranks that disagree on the staged transport, with no option set."""

import io
import os
import re
import subprocess
import sys
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import fused_gather
from fused_gather import (
    _groups,
    all_to_all_ragged,
    gather_matmul,
    gather_unpad,
    matmul_reduce_scatter,
    reduce_scatter_unpad,
)
from tests.patches.scenarios.compiler import other_replay
from tests.support.errors import assert_says, common_error, error_of
from tests.support.pipelines import ASYNC_TP, running_on
from tests.support.programs import ROOT, saved_program
from tests.support.world import assert_same_bytes, on_ranks

core = pytest.mark.core
STAGED = ("staged", "cuda")


def agree(world, group, count):
    for length in range(count):
        full = world.data(5 + length % 7)
        assert_same_bytes(gather_unpad(world.shard(full, 0), 0, len(full), group), full)


def other_dtype(world, group):
    dtype = torch.bfloat16 if world.rank == world.size - 1 else torch.float16
    return gather_unpad(world.data(4, dtype=dtype), 0, 4 * world.size, group)


@core
@on_ranks(2, paths=STAGED)
def test_the_first_calls_raise_before_they_send(world):
    fused_gather.enable()
    group, rank = dist.new_group(), world.rank
    guessed = DTensor.from_local(
        world.data(4 - rank), DeviceMesh.from_group(group, world.device), [Shard(0)]
    )
    assert_says(common_error(guessed.full_tensor), "to size 8", "to size 6", "keep_sharded=True")
    message = common_error(gather_unpad, world.data(4 - rank), 0, 8 - rank, group)
    assert_says(message, "rank 0: gather", "to size 8", "rank 1: gather", "to size 7")
    assert_says(common_error(reduce_scatter_unpad, world.data(8 - rank), 0, group), "[8]", "[7]")
    message = common_error(all_to_all_ragged, world.data(2), 0, 0, [1, 1], [1 + rank, 1], group)
    assert_says(message, "recv_sizes")
    agree(world, group, 11)
    assert_says(common_error(other_dtype, world, group), "float16", "bfloat16", "No data was")
    agree(world, group, 300)
    dist.destroy_process_group(group)


@pytest.mark.parametrize("before", [16, 207, 400])
@on_ranks(3, paths=STAGED)
def test_a_later_call_is_found_within_256(world, before):
    group = dist.new_group()
    agree(world, group, before)
    other_dtype(world, group)
    message = common_error(agree, world, group, 255)
    assert_says(message, f"call number {before + 1}:", "ranks 0-1", "rank 2", "bfloat16", "wrong")
    dist.destroy_process_group(group)


COMPILERS = [
    pytest.param({}, id="inductor"),
    pytest.param({"backend": "aot_eager"}, id="aot_eager"),
    pytest.param({"options": {"cpp_wrapper": True}}, id="cpp_wrapper", marks=pytest.mark.slow),
]


@core
@pytest.mark.parametrize("how", COMPILERS)
@on_ranks(2, paths=STAGED)
def test_ranks_that_disagree_in_a_graph(world, how):
    """Rank 0's graph is exactly stock torch's, and rank 1's slot is rounded up to the same size."""
    fused_gather.enable()
    group = dist.new_group()
    mesh = DeviceMesh.from_group(group, world.device)
    guess = torch.compile(lambda x: DTensor.from_local(x, mesh, [Shard(0)]).full_tensor(), **how)
    assert_says(common_error(guess, world.data(4 - world.rank)), "[8]", "[6]", "No data was")
    scatter = torch.compile(lambda x: reduce_scatter_unpad(x, 0, group), dynamic=True, **how)
    scatter(world.data(7))
    assert_says(common_error(scatter, world.data(8 - world.rank)), "[8]", "[7]", "reduce-scatter")
    agree(world, group, 20)
    scatter(world.data(8 - world.rank))
    assert_says(common_error(agree, world, group, 255), "call number 24:", "[8]", "[7]")
    dist.destroy_process_group(group)


@core
@pytest.mark.parametrize("fewest_rows", [1, 4, 512])
@on_ranks(2, paths=STAGED)
def test_ranks_that_disagree_around_a_matmul(world, fewest_rows):
    """Shards of 4 and 3 rows get the same padding, and 8 and 6 lie on either side of a limit."""

    def overlapped(size):
        shard = world.shard(world.data(size, 4), 0)
        return gather_matmul(shard, 0, size, [weight], group, overlap=True)

    def scattered(size):
        return matmul_reduce_scatter(world.data(size, 4), weight, 0, group, overlap=True)

    def fused(size):
        return compiled(world.shard(world.data(size, 4), 0), size)

    def region(shard, size):
        return gather_unpad(shard, 0, size, group) @ weight

    weight, compiled = world.data(4, 8), torch.compile(region, dynamic=False, options=ASYNC_TP)
    with running_on(world, fewest_rows):
        for call, step in [(overlapped, 1), (overlapped, 2), (scattered, 1), (fused, 1)]:
            group = dist.new_group()
            for _ in range(14):
                call(8)
            assert_says(common_error(call, 8 - step * world.rank), "8", f"{8 - step}", "No data")
            dist.destroy_process_group(group)


@on_ranks(2, paths=STAGED)
def test_ranks_that_disagree_in_a_lowered_program(world):
    group = dist.new_group()
    x = world.data(8 - world.rank)
    saved = saved_program(lambda x: reduce_scatter_unpad(x, 0, group), x, lowered=True)
    module = torch.export.load(io.BytesIO(saved)).module()
    assert_says(common_error(module, x), "[8]", "[7]", "No data was")
    dist.destroy_process_group(group)


@core
@pytest.mark.slow
@on_ranks(2, paths=STAGED)
def test_ranks_that_disagree_in_a_package(world):
    """It holds torch's collective, as on a GPU. Older versions of torch only print the message."""

    class Module(torch.nn.Module):
        def forward(self, x):
            return reduce_scatter_unpad(x, 0, group)

    group, shapes = dist.new_group(), [{0: torch.export.Dim("s", min=5, max=99)}]
    program = torch.export.export(Module(), (world.data(9),), dynamic_shapes=shapes)
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/errors", "w+") as errors:
        with mock.patch.object(_groups, "is_plain_collective", return_value=True):
            torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
        model, stderr = torch._inductor.aoti_load_package(f"{folder}/model.pt2"), os.dup(2)
        os.dup2(errors.fileno(), 2)
        try:
            message = error_of(model, world.data(8 - world.rank), kind=RuntimeError)
        finally:
            os.dup2(stderr, 2)
        errors.seek(0)
        assert_says(message + errors.read(), "compiled reduce-scatter", "[8]", "[7]", "No data was")
    dist.destroy_process_group(group)


@on_ranks(2, paths=("cuda",))
def test_ranks_that_replay_different_cuda_graphs(world):
    """tests/patches/test_table.py runs it on the stand-in."""
    other_replay(world)


@core
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@on_ranks(2, paths=("staged",))
def test_a_peer_whose_graph_holds_torchs_collective(world, backend):
    """It notes that call in another form, which is no disagreement."""
    group = dist.new_group()
    agree(world, group, 20)
    compiled = torch.compile(gather_unpad, backend=backend, fullgraph=True)
    (compiled if world.rank else gather_unpad)(world.data(4), 0, 8, group)
    agree(world, group, 500)
    dist.destroy_process_group(group)


PROGRAM = """
import os, sys, torch, torch.distributed as dist, fused_gather
store, ending, is_wrong = sys.argv[1:]
peer = os.fork()
rank = int(peer == 0)
dist.init_process_group("gloo", store, rank=rank, world_size=2)
for call in range(30):
    size = 8 - (rank and call == 25 and is_wrong == "True")
    fused_gather.gather_unpad(torch.ones(size - 4 if rank else 4), 0, size)
if ending == "destroy":
    dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "is_wrong"), [("destroy", True), ("exit", True), ("exit", False)]
)
def test_the_last_calls_are_compared_at_the_groups_end(tmp_path, monkeypatch, ending, is_wrong):
    monkeypatch.setenv("FUSED_GATHER_TRANSPORT", "staged")
    command = [sys.executable, "-c", PROGRAM, f"file://{tmp_path}/store", ending, str(is_wrong)]
    job = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=ROOT)
    assert job.returncode == is_wrong, job.stderr
    pattern = r"call number 26:\n  rank 0: .* to size 8\n  rank 1: .* to size 7"
    assert bool(re.search(pattern, job.stderr)) == is_wrong, job.stderr
