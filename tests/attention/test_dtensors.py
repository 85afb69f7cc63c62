"""`scaled_dot_product_attention` on DTensors that are sharded along the sequence."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import fused_gather
from tests.models.families import collectives_of
from tests.support.compiling import one_graph_after
from tests.support.world import on_ranks

pytestmark = pytest.mark.core
SEQUENCE = (Shard(2),)
attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)


def check(world, function, length, placements=SEQUENCE, mask=None, **options):
    wholes = [
        world.data(2, heads, length, 8, seed=i).requires_grad_()
        for i, heads in enumerate((6, 3, 3))
    ]
    shards = [world.distribute(x.detach(), *placements).requires_grad_() for x in wholes]
    masks = (None, None) if mask is None else (world.distribute(mask, Replicate()), mask)
    actual, expected = function(*shards, masks[0], **options), attend(*wholes, masks[1], **options)
    assert actual.placements == placements
    ours = actual, *torch.autograd.grad(actual.sin().sum(), shards)
    theirs = expected, *torch.autograd.grad(expected.sin().sum(), wholes)
    assert_close([x.full_tensor() for x in ours], theirs, atol=1e-4, rtol=1e-4)
    return shards, expected


@on_ranks(4, paths=("staged", "cuda"))
def test_it_gathers_nothing(world):
    fused_gather.enable()
    check(world, attend, 11, mask=world.data(11, 11))
    check(world, attend, 11, (Shard(0), Shard(2)), is_causal=True)
    shards, expected = check(world, attend, 5)
    assert +collectives_of(lambda: attend(*shards)) == {"all_to_all": 2}
    with torch.inference_mode():
        result = attend(*shards)
        assert result.placements == (Shard(2),)
        assert_close(result.full_tensor(), expected)


@pytest.mark.slow
@on_ranks(2, paths=("staged", "cuda"))
def test_one_graph(world):
    fused_gather.enable()
    compiled = torch.compile(attend, backend="aot_eager", dynamic=True, fullgraph=True)
    for step, length in enumerate((37, 50)):
        with one_graph_after(step):
            check(world, compiled, length, is_causal=True)


@on_ranks(1, paths=("staged",))
def test_traced_attention_has_its_gradient_after_disable(world):
    x = world.data(1, 2, 3, 8).requires_grad_()
    expected = torch.autograd.grad(attend(x, x, x).sum() + x.sum(), x)
    for switch in (fused_gather.enable, fused_gather.disable):
        switch()
        compiled = torch.compile(lambda x: attend(x, x, x).sum() + x.sum(), backend="aot_eager")
        assert_close(torch.autograd.grad(compiled(x), x), expected)
