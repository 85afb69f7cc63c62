"""Inductor's GPU code generation takes our symbolic sizes. It differs from the CPU's."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close
from torch.utils._triton import has_triton_package

import fused_gather
from tests.support.gpu_codegen import compile_as_on_a_gpu
from tests.support.models import check_reference_step, reference_models
from tests.support.world import on_ranks

pytestmark = [
    pytest.mark.core,
    pytest.mark.skipif(not has_triton_package(), reason="needs triton"),
]


@pytest.mark.slow
@on_ranks(2, paths=("staged",))
def test_the_reference_model(world):
    fused_gather.enable()
    sharded, unsharded = reference_models(world)
    check_reference_step(world, compile_as_on_a_gpu(sharded), unsharded, batch=2, length=101)


def normalize(x):
    return torch.nn.functional.rms_norm(x, [64])


@on_ranks(2, paths=("staged",))
def test_a_length_that_is_a_difference_or_a_sum_without_the_switch(world):
    full = world.data(3, 11, 64).requires_grad_()
    shard = full.detach().split([4, 7], 1)[world.rank].clone().requires_grad_()
    taken = compile_as_on_a_gpu(lambda x: normalize(fused_gather.take_shard(x, 1)))
    assert_close(taken(full), world.shard(normalize(full), 1))
    gathered = compile_as_on_a_gpu(lambda x, n: normalize(fused_gather.gather_ragged(x, 1, n)))
    assert_close(gathered(shard, [4, 7]), normalize(full))


@on_ranks(2, paths=("staged",))
def test_a_graph_that_only_slices_a_dtensor(world):
    fused_gather.enable()
    full = world.data(3, 11, 64)
    replicated = world.distribute(full, Replicate()).requires_grad_()
    compiled = compile_as_on_a_gpu(
        lambda x: normalize(x.redistribute(placements=[Shard(1)]).to_local())
    )
    assert_close(compiled(replicated), world.shard(normalize(full), 1))
