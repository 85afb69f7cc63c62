"""torch.func and forward-mode AD, against the same transform of an unsharded function."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import fused_gather as fg
from tests.support.world import on_ranks

SIZES = [2, 0, 5]


def rows_of(x):
    return x.split(SIZES)[torch.distributed.get_rank()]


# Each takes a [7, 4] that is the same on all ranks, and gives back its sine.
ROUND_TRIPS = {
    "gather": lambda x: fg.gather_unpad(fg.take_shard(x, 0).sin(), 0, 7, grad="slice"),
    "async": lambda x: fg.gather_unpad(
        fg.take_shard(x, 1).sin(), 1, 4, grad="slice", async_op=True
    ),
    "all-to-all": lambda x: fg.gather_unpad(
        fg.all_to_all_unpad(fg.take_shard(x, 0), 0, 7, 1).sin(), 1, 4, grad="slice"
    ),
    "ragged": lambda x: fg.gather_ragged(
        fg.all_to_all_ragged(fg.take_shard(x, 1), 1, 0, SIZES).sin(), 0, grad="slice"
    ),
}


@pytest.mark.core
@on_ranks(3)
def test_every_transform(world):
    x, tangent, batch = world.data(7, 4), world.data(7, 4, seed=1), world.data(7, 2, 4)

    def dual(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent

    def loss(function):
        return lambda x: function(x).cumsum(0).square().sum()

    for transform in [
        dual,
        lambda f: torch.func.jvp(f, (x,), (tangent,)),
        lambda f: torch.func.grad(loss(f))(x),
        lambda f: torch.func.vmap(f, in_dims=1)(batch),
        lambda f: torch.func.vmap(torch.func.grad(loss(f)), in_dims=1)(batch),
        lambda f: torch.func.jacrev(f)(x),
        lambda f: torch.func.hessian(loss(f))(x),
    ]:
        for name, function in ROUND_TRIPS.items():
            assert_close(transform(function), transform(torch.sin), atol=1e-4, rtol=1e-4, msg=name)


@on_ranks(3)
def test_collectives_that_sum(world):
    terms = [world.data(7, 4, seed=rank) for rank in range(3)]
    mine, total = terms[world.rank], sum(terms)
    for function, expected in [
        (lambda x: fg.reduce_scatter_unpad(x, 0), world.shard(total, 0)),
        (lambda x: fg.reduce_scatter_ragged(x, 0, SIZES, op="avg"), rows_of(total) / 3),
    ]:
        assert_close(torch.func.jvp(function, (torch.ones_like(mine),), (mine,))[1], expected)
    grad = torch.func.grad(lambda x: (fg.gather_unpad(x, 0, 7) * mine).sum())
    assert_close(grad(world.shard(mine, 0)), world.shard(total, 0))
    with pytest.raises(NotImplementedError, match="op 'max' has no gradient"):
        torch.func.jvp(lambda x: fg.reduce_scatter_unpad(x, 0, op="max"), (mine,), (mine,))
