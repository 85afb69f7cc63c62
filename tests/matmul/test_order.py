"""No pass of ours changes the order on the wire: a compiled rank beside an eager one."""

import random

import pytest
import torch
from torch.testing import assert_close

from fused_gather import gather_unpad, reduce_scatter_unpad
from tests.support.world import on_ranks


def compare(world, function, inputs):
    def outcome(run):
        results = run(*inputs)
        loss = sum((result * result.detach().sin()).sum() for result in results)
        wanted = [x for x in inputs if x.requires_grad]
        return results, wanted and torch.autograd.grad(
            loss, wanted, allow_unused=True, materialize_grads=True
        )

    actual = outcome(function if world.rank else torch.compile(function, fullgraph=True))
    assert_close(actual, outcome(function))


@pytest.mark.core
@on_ranks(2, paths=("staged", "cuda"))
def test_a_weights_gradient_before_the_pack_that_it_shares(world):
    def function(shard, y, z, down):
        p = gather_unpad(shard, 1, 201).flatten(0, 1).T @ y.flatten(0, 1)
        return gather_unpad(p, 0, 512), gather_unpad(z, 0, 512), reduce_scatter_unpad(y @ down, 1)

    shapes = (2, 101 - world.rank, 256), (2, 201, 8), (256, 8), (8, 256)
    compare(world, function, [world.data(*s, dtype=torch.float64, seed=world.rank) for s in shapes])


def random_program(seed):
    """Over shards [2, rows, 64], narrow wholes [2, 41, 4] and small matrices [64, 4]."""
    choose = random.Random(seed)
    steps = [(choose.randrange(5), choose.randrange(99), choose.randrange(99)) for _ in range(8)]

    def program(shard, narrow, small):
        shards, narrows, smalls = [shard], [narrow], [small]
        for kind, first, second in steps:
            x, y, w = (
                shards[first % len(shards)],
                narrows[second % len(narrows)],
                smalls[second % len(smalls)],
            )
            if kind == 0:
                narrows.append(gather_unpad(x, 1, 41) @ w / 8)
            elif kind == 1:
                shards.append(reduce_scatter_unpad(y @ w.T, 1))
            elif kind == 2:
                smalls.append(gather_unpad(x, 1, 41).flatten(0, 1).T @ y.flatten(0, 1) / 9)
            elif kind == 3:
                smalls.append(gather_unpad(w, 0, 128)[::2])
            else:
                smalls.append(reduce_scatter_unpad(torch.cat([w, smalls[0]]), 0))
        return *shards[1:], *narrows[1:], *smalls[1:]

    return program


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@on_ranks(2, paths=("staged", "cuda"))
def test_random_programs(world, seed):
    shapes = (2, 21 - world.rank, 64), (2, 41, 4), (64, 4)
    inputs = [world.data(*s, dtype=torch.float64, seed=world.rank).requires_grad_() for s in shapes]
    compare(world, random_program(seed), inputs)
