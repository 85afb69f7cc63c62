"""The on-disk compile cache, for a plan's graphs."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close

import fused_gather
from tests.support.world import on_ranks


@pytest.mark.core
@on_ranks(2, paths=("staged",))
def test_it_serves_the_same_plan_and_no_other(world):
    mesh = world.mesh

    def is_hit(op, dim):
        def function(x):
            summed = DTensor.from_local(x, mesh, [Partial(op)])
            return summed.redistribute(placements=[Shard(dim)]).to_local() + 12

        torch.compiler.reset()
        before, x = counters["aot_autograd"]["autograd_cache_hit"], world.data(6, 6)
        expected = world.shard(x * (2 if op == "sum" else 1), dim) + 12
        assert_close(torch.compile(function, fullgraph=True)(x), expected)
        return counters["aot_autograd"]["autograd_cache_hit"] > before

    if torch.__version__ < "2.12":
        assert [is_hit("sum", 0), is_hit("sum", 0)] == [False, False]  # stock torch
    fused_gather.enable()
    calls = [("sum", 0), ("sum", 0), ("sum", 1), ("max", 0), ("max", 0)]
    assert [is_hit(*call) for call in calls] == [False, True, False, False, True]


@pytest.mark.core
@on_ranks(2, paths=("staged",))
def test_it_serves_new_weights_of_the_same_shape(world):
    def is_hit(width):
        linear, x = torch.nn.Linear(4, width), world.data(5, 4)
        expected = world.shard(linear(x), 1)
        parallelize_module(linear, world.mesh, ColwiseParallel())
        torch.compiler.reset()
        before = counters["aot_autograd"]["autograd_cache_hit"]
        with torch.no_grad():
            assert_close(torch.compile(linear, fullgraph=True, dynamic=True)(x), expected)
        return counters["aot_autograd"]["autograd_cache_hit"] > before

    fused_gather.enable()
    # The first rank's shard is the same at both widths.
    assert [is_hit(width) for width in (6, 6, 5)] == [False, True, False]


@pytest.mark.slow
@on_ranks(4, paths=("staged",))
def test_a_mesh_that_comes_from_the_context(world):
    fused_gather.enable()
    for name, peers in [("dp", [0, 2, 0, 2]), ("tp", [0, 0, 4, 4])]:
        torch.compiler.reset()
        with world.mesh_2d[name]:
            total = torch.compile(
                lambda x: DTensor.from_local(x, placements=[Partial()]).full_tensor()
            )
            result = total(torch.full([3], float(world.rank)))
        assert result.tolist() == [peers[world.rank] + (2 if name == "dp" else 1)] * 3
