"""Losses and convolutions on uneven shards, against the unsharded result."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.testing import assert_close

import fused_gather
from tests.support.compiling import one_graph_after
from tests.support.models import whole
from tests.support.world import on_ranks, placed

pytestmark = pytest.mark.core
ONE_PATH = ("staged", "cuda")


def check(world, function, fulls, placements, reference=None):
    fulls = [x.detach().requires_grad_(x.is_floating_point()) for x in fulls]
    ours = [
        world.distribute(x.detach(), placement).requires_grad_(x.requires_grad)
        for x, placement in zip(fulls, placements, strict=True)
    ]
    results = whole(function(*ours)), (reference or function)(*fulls)
    assert_close(*results)
    grad = world.data(*results[1].shape, seed=5)
    found, wanted = (
        torch.autograd.grad(result, [x for x in inputs if x.requires_grad], grad)
        for result, inputs in zip(results, (ours, fulls), strict=True)
    )
    assert_close(list(map(whole, found)), wanted, atol=1e-4, rtol=1e-4)


def signs(x, y, **options):
    return F.soft_margin_loss(x * y, (y - 0.5).sign().detach(), **options)


LOSSES = F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy
LOSSES += F.binary_cross_entropy_with_logits, signs


@pytest.mark.slow
@on_ranks(3, paths=ONE_PATH)
def test_losses_of_elements(world):
    fused_gather.enable()
    for loss, rows in itertools.product(LOSSES, (5, 6, 4)):
        pair = [world.data(rows, 2, seed=seed).sigmoid() for seed in (0, 1)]
        for reduction in ("sum", "mean") if rows == 5 else ("mean",):
            check(world, functools.partial(loss, reduction=reduction), pair, [Shard(0)] * 2)


@on_ranks(3, paths=ONE_PATH)
def test_cross_entropy_counts_the_targets_of_all_ranks(world):
    fused_gather.enable()
    for rows, extra in itertools.product((5, 6, 4), ([], [2, 3])):
        logits = world.data(rows, 7, *extra)
        targets = world.data(rows, *extra, dtype=torch.int64) % 7
        targets[0] = -100
        check(world, F.cross_entropy, [logits, targets], [Shard(0)] * 2)


@on_ranks(2, paths=ONE_PATH)
def test_a_compiled_loss_takes_one_graph(world):
    fused_gather.enable()
    compiled = torch.compile(F.mse_loss, backend="aot_eager", dynamic=True, fullgraph=True)
    for step, rows in enumerate((5, 6, 11)):
        pair = [world.data(rows, 4, seed=seed) for seed in (0, 1)]
        with one_graph_after(step):
            check(world, compiled, pair, [Shard(0)] * 2, F.mse_loss)


@on_ranks(2, paths=ONE_PATH)
def test_convolutions(world):
    fused_gather.enable()
    weight, bias = world.data(4, 3, 3, 3), world.data(4)
    settings = {"padding": 1}, {}, {"stride": 3}, {"padding": 2, "dilation": 2}
    for shape, dim, options in itertools.product([(3, 3, 7, 7), (1, 3, 6, 12)], range(4), settings):
        fulls = world.data(*shape), weight, bias
        check(
            world, functools.partial(F.conv2d, **options), fulls, [Shard(dim), *[Replicate()] * 2]
        )
    fulls = world.data(2, 3, 7), world.data(3, 5, 2)
    check(world, F.conv_transpose1d, fulls, [Shard(2), Shard(1)])


@on_ranks(2, paths=ONE_PATH)
def test_in_place_ops(world):
    fused_gather.enable()
    assert_close(
        placed(world, world.data(3), Partial()).fill_(7).full_tensor(), world.data(3).fill_(7)
    )
    assert world.distribute(world.data(5, 1), Shard(0)).squeeze_(1).shape == (5,)
    world.distribute(world.data(2, 10), Replicate()).add_(1)  # torch now has a plan for it
    x = world.distribute(world.data(5, 4), Shard(0))
    for view in (x.view(2, 10), x.view(2, 1, 10).view(2, 10)):
        view.add_(1)
    assert_close(x.full_tensor(), world.data(5, 4) + 2)
