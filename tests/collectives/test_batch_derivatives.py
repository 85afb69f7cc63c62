"""Derivatives through gather_batch, where the ranks' leaves are not all alike."""

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.testing import assert_close

from fused_gather import gather_batch, gather_unpad, reduce_scatter_unpad, take_shard
from tests.collectives.test_batch import padded
from tests.support.errors import assert_group_works, assert_says, common_error
from tests.support.world import on_ranks


@pytest.mark.core
@on_ranks(3)
def test_tangents(world):
    primals = [world.data(2, 3), None, world.data(1, 4, seed=1)]
    tangent = world.data(2, 3, seed=2)
    with forward_ad.dual_level():
        mine = forward_ad.make_dual(primals[0], tangent) if world.rank == 0 else primals[world.rank]
        batch = None if mine is None else {"dual": mine, "plain": world.data(1)}
        for dst in (None, 1):
            result = gather_batch(batch, pad_value=5, dst=dst)
            if dst in (None, world.rank):
                expected = padded(primals[::2], 5), padded([tangent, 0 * primals[2]], 0)
                assert_close(tuple(forward_ad.unpack_dual(result["dual"])), expected)
                assert forward_ad.unpack_dual(result["plain"]).tangent is None


@on_ranks(2)
def test_a_hessian_vector_product_by_forward_over_reverse(world):
    x, v = world.data(5, 2), world.data(5, 2, seed=1)
    with forward_ad.dual_level():
        mine = forward_ad.make_dual(world.shard(x, 0).requires_grad_(), world.shard(v, 0))
        (grad,) = torch.autograd.grad(gather_batch(mine).pow(3).sum(), mine)
        assert_close(forward_ad.unpack_dual(grad).tangent, world.shard(2 * 6 * x * v, 0))


@pytest.mark.core
@on_ranks(2)
def test_torch_func_is_refused_on_all_ranks(world):
    def function(x):
        return gather_batch({"x": x if world.rank else None})["x"].sum()

    x = world.data(2, 3)
    for call in (
        lambda: torch.func.jvp(function, (x,), (x,)),
        lambda: torch.func.grad(function)(x),
        lambda: torch.func.vmap(function)(x),
    ):
        assert_says(common_error(call, kind=TypeError), "rank 1, batch['x']", "gather_ragged")
    assert_group_works(world)


@pytest.mark.core
@on_ranks(2)
def test_passes_for_some_inputs_where_a_rank_is_outside_the_graph(world):
    x, rows = world.data(3, 4), world.data(2, 4, seed=1)
    before, after = (world.data(4, seed=seed).requires_grad_() for seed in (2, 3))

    def loss(gathered, rank):
        return (gathered * after).square().sum() * (rank + 1)

    for other in (None, torch.empty(0), torch.empty(0, requires_grad=True), rows):
        whole = torch.cat([x * before, rows]) if other is rows else x * before
        (wanted,) = torch.autograd.grad(loss(whole, 0) + loss(whole, 1), before)
        expected = None if world.rank else wanted
        (local,) = torch.autograd.grad(loss(whole.detach(), world.rank), after)

        def gathered_loss(other=other):
            return loss(gather_batch(other if world.rank else x * before), world.rank)

        both = torch.autograd.grad(gathered_loss(), [before, after], allow_unused=True)
        assert_close(both, (expected, local))
        assert_close(torch.autograd.grad(gathered_loss(), after), (local,))
        before.grad = None
        gathered_loss().backward(inputs=[before])
        assert_close(before.grad, expected)
        if world.rank:
            gathered_loss().backward()
        else:
            assert_close(torch.autograd.grad(gathered_loss(), before), (wanted,))
    message = common_error(torch.autograd.grad, gathered_loss(), after, create_graph=True)
    assert_says(message, "second derivative", "x[:0]")
    assert_group_works(world)


@on_ranks(2)
def test_a_second_derivative_with_no_rows_on_a_rank(world):
    x = world.data(3, 2)[: [3, 0][world.rank]].requires_grad_()
    (grad,) = torch.autograd.grad(gather_batch(x).pow(3).sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(grad.sum(), x), (2 * 6 * x,))


@on_ranks(2)
def test_which_gradients_are_parts_and_which_are_whole(world):
    """The table in docs/api.md."""
    x, weight = world.data(7), world.data(7, seed=1)
    shard, own_weight, whole = world.shard(x, 0), world.shard(weight, 0), (x * weight).sum()
    losses = {
        "part": [
            lambda s: gather_unpad(s * shard, 0, 7, grad="slice") * weight,
            lambda s: world.shard(s * gather_unpad(shard, 0, 7), 0) * own_weight,
            lambda s: world.shard(s * gather_batch(shard), 0) * own_weight,
            lambda s: world.shard(s * x, 0) * own_weight,
            lambda s: reduce_scatter_unpad(s * x / 2, 0) * own_weight,
        ],
        "whole": [
            lambda s: s * gather_unpad(shard, 0, 7, grad="slice") * weight,
            lambda s: take_shard(s * x, 0) * own_weight,
        ],
    }
    scale = torch.ones((), device=world.device, requires_grad=True)
    for kind, some in losses.items():
        for loss in some:
            (grad,) = torch.autograd.grad(loss(scale).sum(), scale)
            if kind == "part":
                dist.all_reduce(grad)
            assert_close(grad, whole)
