"""A view that merges a sharded dim into an earlier one, which newer torch keeps in pieces."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import fused_gather
from tests.support.models import whole
from tests.support.world import on_ranks


@on_ranks(3, paths=("staged",))
def test_reductions_with_an_empty_rank(world):
    fused_gather.enable()
    full = world.data(3, 7, 2)
    flat = world.distribute(full, Shard(2)).view(-1)
    for reduce in (torch.max, torch.amin, torch.argmax, torch.mean, torch.var, torch.norm):
        assert_close(whole(reduce(flat)), reduce(full))


@on_ranks(2, paths=("staged",))
def test_ops_that_split_the_dim_again(world):
    fused_gather.enable()
    for shape, dtype, function in [
        ((6, 2, 2), torch.cfloat, torch.view_as_real),
        ((2, 2, 3, 4, 4), torch.float32, lambda x: F.channel_shuffle(x, 3)),
        ((2, 2, 4, 4, 4), torch.float32, lambda x: F.channel_shuffle(x, 4)),
    ]:
        full = world.data(*shape, dtype=dtype)
        merged = world.distribute(full, Shard(2)).flatten(1, 2)
        assert_close(whole(function(merged)), function(full.flatten(1, 2)))


@pytest.mark.slow
@on_ranks(2, 3, paths=("staged",))
def test_every_view_of_it(world):
    fused_gather.enable()
    for shape in [(2, 2, 1), (2, 3, 2), (3, 2, 2), (2, 4, 3), (2, 6, 1), (3, 5, 2), (4, 1, 3)]:
        full, numel = world.data(*shape), math.prod(shape)
        divisors = [each for each in range(1, numel + 1) if numel % each == 0]
        pairs = [x for x in itertools.product(divisors, repeat=2) if numel % math.prod(x) == 0]
        for dim, merged in itertools.product((1, 2), [(-1,), (-1, shape[2])]):
            x = world.distribute(full, Shard(dim)).view(merged)
            for pair in pairs:
                what = f"{shape} along {dim} as {merged} as {pair}"
                assert_close(whole(x.view(*pair, -1)), full.view(*pair, -1), msg=what)
