"""The op that overlaps a collective with its matmuls, on the stand-in: counts, and no values."""

import functools
import gc
import weakref

import pytest
import torch
from torch.distributed import _symmetric_memory

from bench.lengths import counts_of
from bench.measure import join_fake_group
from fused_gather import gather_matmul, gather_unpad, matmul_reduce_scatter, reduce_scatter_unpad
from tests.support.pipelines import ASYNC_TP, count_pipelines, running_on, sent_by
from tests.support.world import on_the_stand_in

pytestmark = pytest.mark.core
empty = functools.partial(torch.empty, dtype=torch.bfloat16, device="cuda")


def region(size, num_ranks=8):
    """On rank 0."""
    (hidden,) = gather_matmul(
        empty(-(-size // num_ranks), 64), 0, size, [empty(64, 32)], overlap=True
    )
    return matmul_reduce_scatter(hidden, empty(32, 64), 0, overlap=True)


@on_the_stand_in
def test_no_more_launches_than_torchs_own_pipelines(world):
    def torchs():
        ops = torch.ops.symm_mem
        _, (hidden,) = ops.fused_all_gather_matmul(empty(600, 64), [empty(64, 32)], 0, world.name)
        ops.fused_matmul_reduce_scatter(hidden, empty(32, 64), "sum", 0, world.name)

    join_fake_group(8)
    with running_on(world):
        region(4800), torchs()
        ours, stock = counts_of(lambda: region(4800)), counts_of(torchs)
    assert ours["launches"] > 16 and ours <= stock, (ours, stock)


@on_the_stand_in
def test_any_length_compiles_nothing_and_seldom_grows_the_workspace(world):
    """Torch's native kernel, which these would reach, takes only multiples of 128 rows."""
    join_fake_group(8)
    with running_on(world), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_SYMM_MEM_ENABLE_NATIVE_ASYNC_TP", "1")
        assert count_pipelines(lambda: region(2105)) == (1, 1)
        counts = counts_of(lambda: [region(size) for size in range(2105, 8 * 2105, 61)])
    assert counts["modules"] == counts["waits"] == 0 and counts["workspaces"] == 3, counts


@on_the_stand_in
def test_a_cuda_graph_keeps_its_workspace(world):
    def capture(size):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            region(size)

    join_fake_group(8)
    with running_on(world):
        region(1000)
        assert count_pipelines(lambda: capture(1000)) == (1, 1)
        assert count_pipelines(lambda: capture(9000)) == (0, 0)  # it cannot grow there
        first = weakref.ref(_symmetric_memory._group_name_to_workspace_tensor[world.name])
        assert counts_of(lambda: region(9000))["workspaces"] > 0
        gc.collect()
        assert first() is not None


@pytest.mark.slow
@on_the_stand_in
def test_a_padded_matmul_changes_no_collective(world):
    """Inductor pads a matmul where that times faster, which may be on one rank alone."""

    def function(shard, up, down):
        hidden = (gather_unpad(shard, 0, 4097) @ up).sin()
        return reduce_scatter_unpad(hidden @ down, 0), hidden @ down.sin()

    join_fake_group(2)
    inputs, sent = (empty(2049, 1001), empty(1001, 1003), empty(1003, 1001)), []
    with running_on(world):
        for pads in (False, True):
            options = ASYNC_TP | {"shape_padding": pads, "force_shape_pad": pads}
            compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)
            sent.append(sent_by(functools.partial(compiled, *inputs)))
    assert sent[0] == sent[1] == ["pipeline::gather_and_consume", "pipeline::produce_and_exchange"]
