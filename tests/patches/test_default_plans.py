"""Tensor-parallel plans with use_local_output=True, which drop the global length."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import fused_gather
from tests.support.errors import assert_says, common_error, tell_peers
from tests.support.models import assert_same_gradients
from tests.support.world import on_ranks


def models(world, hidden=6):
    unsharded = nn.Sequential(nn.Linear(4, hidden), nn.Linear(hidden, 4), nn.Linear(4, 6))
    plan = {
        "0": ColwiseParallel(),
        "1": RowwiseParallel(output_layouts=Shard(1)),
        "2": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    unsharded.to(world.device)
    return parallelize_module(copy.deepcopy(unsharded), world.mesh, plan), unsharded


@pytest.mark.slow
@pytest.mark.core
@on_ranks(2, 3)
def test_exchanged_sizes_make_a_default_plan_right(world):
    fused_gather.enable(exchange_sizes=True)
    for hidden in (6, 7):
        sharded, unsharded = models(world, hidden)
        for length in (7, 8, 9, 4, 2, 1):
            x = world.data(2, length, 4).requires_grad_()
            ours = x.detach().requires_grad_()
            actual, expected = sharded(ours), unsharded(x)
            assert_close(actual, expected)
            actual.square().sum().backward()
            expected.square().sum().backward()
            assert_close(ours.grad, x.grad)
            assert_same_gradients(sharded, unsharded)


@pytest.mark.core
@on_ranks(2)
def test_without_them_the_error_names_the_option_that_works(world):
    tell_peers(world)
    fused_gather.enable()
    sharded, unsharded = models(world)
    message = common_error(sharded, world.data(2, 7, 4))
    assert_says(message, "to size 8", "to size 6", "keep_sharded=True")
    assert_close(sharded(world.data(2, 8, 4)), unsharded(world.data(2, 8, 4)))


@pytest.mark.core
@pytest.mark.parametrize("fullgraph", [False, True])
@on_ranks(2, paths=("direct",))
def test_compile_refuses_with_the_remedy(world, fullgraph):
    fused_gather.enable(exchange_sizes=True)
    sharded, _ = models(world)
    with pytest.raises(Exception, match="keep_sharded=True"):
        torch.compile(sharded, backend="aot_eager", fullgraph=fullgraph)(world.data(2, 7, 4))


@on_ranks(4)
def test_from_local_learns_the_shape_on_any_mesh(world):
    fused_gather.enable(exchange_sizes=True)
    full = world.data(7, 5)
    for placements in [
        (Shard(0),),
        (Shard(0), Shard(0)),
        (Shard(1), Shard(0)),
        (Replicate(), Shard(1)),
    ]:
        x = world.distribute(full, *placements)
        wrapped = DTensor.from_local(x.to_local(), x.device_mesh, placements)
        assert wrapped.stride() == full.stride()
        assert_close(wrapped.full_tensor(), full)
    transposed = DTensor.from_local(world.shard(full, 0).t(), world.mesh, [Shard(-1)])
    assert_close(transposed.full_tensor(), full.t())
    message = common_error(DTensor.from_local, full[: world.rank], world.mesh, [Shard(0)])
    assert_says(message, "hold [0, 1, 2, 3] rows", "which is [2, 2, 2, 0]", "gather_ragged")
