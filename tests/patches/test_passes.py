"""No compiler pass may merge, fold, move, drop or misread a collective."""

from unittest import mock

import pytest
import torch
import torch.distributed._functional_collectives as funcol
from torch._dispatch.python import no_python_dispatcher
from torch._inductor import config, config_comms
from torch.distributed import all_gather_object
from torch.distributed.tensor import Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fused_gather
from fused_gather import (
    all_to_all_unpad,
    gather_ragged,
    gather_unpad,
    reduce_scatter_unpad,
    take_shard,
)
from tests.support.world import on_ranks


@pytest.mark.core
@on_ranks(2)
def test_lengths_that_are_equal_on_one_rank(world):
    fulls = world.data(6), world.data(7, seed=1)
    a, b = (full.split(4)[world.rank].clone().requires_grad_() for full in fulls)
    compiled = torch.compile(
        lambda a, b: (gather_ragged(a, 0), gather_ragged(b, 0)), fullgraph=True
    )
    results = compiled(a, b)
    assert_close(results, fulls)
    assert_close(torch.autograd.grad(results, (a, b), fulls), (2 * a, 2 * b))


@pytest.mark.parametrize("training", [False, True])
@on_ranks(2)
def test_inputs_that_are_equal_on_one_rank(world, training):
    rank = world.rank

    def function(x):
        a, b = x + 1, x + (1 + rank)
        return gather_unpad(a, 0, 8) * gather_unpad(b, 0, 8)

    full = world.data(8, 4)
    shard = world.shard(full, 0).clone().requires_grad_(training)
    with config.patch(freezing=not training), torch.set_grad_enabled(training):
        result = torch.compile(function, fullgraph=True)(shard)
    assert_close(result, (full + 1) * torch.cat([full[:4] + 1, full[4:] + 2]))


def there_and_back(x):
    return gather_unpad(reduce_scatter_unpad(x, 1).sin(), 1, 1)


ONE_ROW = {
    "no op between": lambda x: gather_unpad(reduce_scatter_unpad(x, 1), 1, 1),
    "an op between": there_and_back,
    "a slice": lambda x: gather_unpad(take_shard(x, 1), 1, 1),
    "an all-to-all": lambda x: all_to_all_unpad(reduce_scatter_unpad(x, 1), 1, 1, 2),
    "a checkpoint": lambda x: checkpoint(there_and_back, x, use_reentrant=False),
    "a split": lambda x: gather_unpad(reduce_scatter_unpad(x, 1).split(2, 2)[0], 1, 1),
}


@pytest.mark.core
@pytest.mark.parametrize("case", ONE_ROW)
@on_ranks(2)
def test_an_empty_rank_splits_its_graph_as_its_peers_do(world, case):
    function = ONE_ROW[case]
    compiled = torch.compile(function, backend="aot_eager_decomp_partition", fullgraph=True)
    x = world.data(3, 1, 4, seed=world.rank).requires_grad_()
    results = [run(x) for run in (compiled, function)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in results))


@pytest.mark.core
@on_ranks(2)
def test_an_empty_rank_merges_what_its_peers_do(world):
    def function(x):
        return sum(x.redistribute(placements=[Shard(1)]) * k for k in (1, 2)).full_tensor()

    fused_gather.enable()
    whole = world.data(1, 4)
    compiled = torch.compile(function, backend="aot_eager_decomp_partition", fullgraph=True)
    x = world.distribute(whole, Shard(0)).requires_grad_()
    assert_close(compiled(x), whole * 3)
    assert_close(gather_unpad(world.shard(whole, 1), 1, 4), whole)


@pytest.mark.core
@on_ranks(2)
def test_a_constant_on_one_rank(world):
    values, device = [[1.0], [2.0, 3.0]][world.rank], world.device

    def function():
        x = torch.tensor(values, device=device)
        return gather_ragged(x, 0, [1, 2]), gather_ragged(x, 0), gather_unpad(x[:1], 0, 2)

    results = torch.compile(function, fullgraph=True)()
    assert [result.tolist() for result in results] == [[1, 2, 3], [1, 2, 3], [1, 2]]


@on_ranks(2)
def test_freezing_does_not_run_a_collective_of_weights(world):
    """A rank that ran it once, while compiling, would then leave its eager peer waiting."""
    full = world.data(8, 4)

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(world.shard(full, 0).clone())

        def forward(self, x):
            return gather_unpad(self.weight, 0, 8) * x

    module = Module()
    with config.patch(freezing=True), torch.no_grad():
        run = torch.compile(module, fullgraph=True) if world.rank == 0 else module
        for _ in range(2):
            assert_close(run(full), full * full)


_OVERLAP = {"aten_distributed_optimizations.enable_overlap_scheduling": True}
_REORDER = {"reorder_for_compute_comm_overlap": True}
OPTIONS = {
    "bucket reduce-scatters": {"bucket_reduce_scatters_fx": "all"},
    "bucket gathers": {"bucket_all_gathers_fx": "all"},
    "reorder": _REORDER,
    "reorder within memory": _REORDER
    | {
        "reorder_for_compute_comm_overlap_passes": [
            "reorder_communication_preserving_peak_memory",
            "sink_waits_iterative",
        ]
    },
    "NCCL's estimates": _REORDER,
    "overlap": _OVERLAP,
    "overlap, bucketed": _OVERLAP | {"aten_distributed_optimizations.collective_bucketing": True},
    "overlap, measured": _OVERLAP
    | {"aten_distributed_optimizations.collective_estimator": "benchmark"},
    "simple overlap": {"aten_distributed_optimizations.enable_simple_overlap": True},
    "deduplicate": {"dedup_reduce_scatters": True},
    "async TP": {"_micro_pipeline_tp": True},
    "C++ wrapper": {"cpp_wrapper": True},
}


def gather_objects_without_the_gil(*args, **kwargs):
    """The overlap scheduler compares the ranks' estimates under the Python dispatcher. That keeps
    the GIL, and can deadlock with gloo's threads in a program with no op of ours."""
    with no_python_dispatcher():
        all_gather_object(*args, **kwargs)


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("name", OPTIONS)
@on_ranks(2, paths=("staged", "cuda"))
def test_inductors_options_for_collectives(world, name):
    if missing := OPTIONS[name].keys() - config.get_config_copy().keys():
        assert torch.__version__ < "2.16", f"{missing} has gone"
        pytest.skip(f"this torch has no {missing}")

    if name == "overlap, measured" and world.device == "cpu":
        pytest.skip("it measures with CUDA events")

    if name == "C++ wrapper" and world.device == "cpu" and "2.12" <= torch.__version__ < "2.14":
        # There it cannot call torch's own collectives, which our graphs hold.
        stock = torch.compile(funcol.reduce_scatter_tensor, fullgraph=True, options=OPTIONS[name])
        with pytest.raises(Exception, match="arg type Any is not yet supported"):
            stock(world.data(8, 4), "sum", 0, world.mesh)
        return

    def function(a, b):
        x, y = reduce_scatter_unpad(a, 0), reduce_scatter_unpad(b, 0)
        sizes = [4, 3]
        moved = all_to_all_unpad(-x, 0, 7, 1)  # beside an op that Inductor may fuse
        return x, y, gather_unpad(x, 0, 7), gather_unpad(y, 0, 7), gather_ragged(y, 0, sizes), moved

    a, b = world.data(7, 4), world.data(7, 4, seed=1) * 100
    with (
        # Before 2.15 the overlap scheduler asks for a GPU's bandwidth, whatever the device.
        mock.patch("torch.utils._runtime_estimation.get_gpu_dram_gbps", lambda: 1000, create=True),
        mock.patch("torch.distributed.all_gather_object", gather_objects_without_the_gil),
        config_comms.patch(runtime_estimations_use_nccl_lib_estimations=name == "NCCL's estimates"),
    ):
        compiled = torch.compile(function, fullgraph=True, options=OPTIONS[name])
        # Torch runs a graph's first call under a mode, and so through Python.
        results = [compiled(a, b) for _ in range(2)]
    expected = world.shard(a, 0), world.shard(b, 0), a, b, b, world.shard(-a, 1)
    assert_close(results, 2 * [tuple(2 * each for each in expected)])
