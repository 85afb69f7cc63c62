"""Gradients against an unsharded reference, and torch's own check of custom ops."""

import contextlib
import itertools

import pytest
import torch
from torch.testing import assert_close

from fused_gather import (
    all_to_all_unpad,
    gather_ragged,
    gather_unpad,
    reduce_scatter_ragged,
    reduce_scatter_unpad,
    take_shard,
)
from tests.support.world import on_ranks

ops = torch.ops.fused_gather


def two_derivatives(loss, x):
    (first,) = torch.autograd.grad(loss, x, create_graph=True)
    return first, torch.autograd.grad(first.square().sum(), x)[0]


@pytest.mark.core
@on_ranks(1, 3)
def test_summed_gradient(world):
    for size, async_op in itertools.product((0, 2, 7), (False, True)):
        full = world.data(2, size, 3).requires_grad_()
        weights = [world.data(2, size, 3, seed=1 + rank) for rank in range(world.size)]
        shard = world.shard(full, 1).detach().requires_grad_()
        gathered = gather_unpad(shard, -2, size, async_op=async_op)
        actual = two_derivatives((gathered.sin() * weights[world.rank]).sum(), shard)
        expected = two_derivatives((full.sin() * sum(weights)).sum(), full)
        assert_close(actual, [world.shard(grad, 1) for grad in expected])


@on_ranks(3)
def test_sliced_gradient_and_take_shard_reproduce_a_replicated_model(world):
    for size, async_op in itertools.product((2, 7), (False, True)):
        x = world.data(2, size, 3).requires_grad_()
        y = gather_unpad(take_shard(x, 1).sin(), 1, size, grad="slice", async_op=async_op)
        expected = two_derivatives(x.sin().cumsum(1).square().sum(), x)
        assert_close(two_derivatives(y.cumsum(1).square().sum(), x), expected)


@on_ranks(3)
def test_reduce_scatter_gradient(world):
    x, grad = world.data(2, 7, seed=world.rank).requires_grad_(), world.data(2, 7, seed=9)
    for (op, scale), async_op in itertools.product([("sum", 1), ("avg", 3)], (False, True)):
        result = reduce_scatter_unpad(x, 1, op=op, async_op=async_op)
        assert_close(torch.autograd.grad(result, x, world.shard(grad, 1))[0], grad / scale)
    with pytest.raises(NotImplementedError, match="op 'max' has no gradient"):
        reduce_scatter_unpad(x, 1, op="max").sum().backward()


@on_ranks(3)
def test_ragged_gradients(world):
    sizes = [1, 0, 5]
    grads = [world.data(2, 6, seed=rank) for rank in range(3)]
    pieces = [grad.split(sizes, 1)[world.rank] for grad in grads]
    shard = pieces[0].clone().requires_grad_()
    for given in (sizes, None):
        summed = gather_ragged(shard, 1, given)
        assert_close(torch.autograd.grad(summed, shard, grads[world.rank])[0], sum(pieces))
        sliced = gather_ragged(shard, 1, given, grad="slice")
        assert_close(torch.autograd.grad(sliced, shard, grads[1])[0], pieces[1])
    full = grads[0].clone().requires_grad_()
    scattered = reduce_scatter_ragged(full, 1, sizes)
    assert_close(torch.autograd.grad(scattered, full, pieces[2])[0], grads[2])


@pytest.mark.core
@on_ranks(2)
def test_opcheck(world):
    for size in (7, 8):
        full = world.data(2, size, 4).requires_grad_()
        shard = world.shard(full, 1).detach().clone().requires_grad_()
        torch.library.opcheck(ops.gather_unpad.default, (shard, 1, size, world.name))
    rows, name = shard.size(1), world.name
    torch.library.opcheck(ops._all_gather.default, (shard, 1, 8, [4, 4], "slice", False, name))
    torch.library.opcheck(ops._reduce_scatter.default, (full, 1, rows, [], "avg", False, name))
    torch.library.opcheck(ops._take_shard.default, (full, 1, rows, [], name))
    torch.library.opcheck(ops._pad_shard.default, (shard.detach(), 1, 8, 40, name))
    torch.library.opcheck(ops._pack.default, (full.detach(), 1, 3, 24))
    torch.library.opcheck(ops._unpack.default, (world.data(72), [2, 8, 4], 1, 3))


class Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


def compiled_autograd():
    return torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    )


@pytest.mark.core
@pytest.mark.parametrize("engine", [contextlib.nullcontext, compiled_autograd])
@on_ranks(2, paths=("staged",))
def test_a_rank_with_no_gradient_takes_part(world, engine):
    shard = world.shard(world.data(2, 5), 1).clone().requires_grad_()
    gathered = gather_unpad(shard, 1, 5)
    loss = (Drop.apply(gathered) if world.rank else gathered * 3).sum()
    with engine():
        loss.backward()
    assert_close(shard.grad, torch.full_like(shard, 3))


@pytest.mark.core
@on_ranks(2, paths=("staged",))
def test_compiled_autograd(world):
    for size in (7, 10, 1):
        full = world.data(2, size, 3).requires_grad_()
        (expected,) = torch.autograd.grad(full.sin().cumsum(1).square().sum(), full)
        columns = all_to_all_unpad(take_shard(full, 1).sin(), 1, size, 2)
        gathered = gather_ragged(columns, 2, [2, 1])
        loss = reduce_scatter_unpad(gathered.cumsum(1), 1, op="avg").square().sum()
        with compiled_autograd():
            loss.backward()
        assert_close(full.grad, expected)


@pytest.mark.core
@on_ranks(1, paths=("staged",))
def test_torch_function_sees_the_op(world):
    class Watched(torch.Tensor):
        pass

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen, shard = [], world.data(3)
    with Watch():
        gather_unpad(shard, 0, 3)
    assert ops.gather_unpad.default in seen
    assert type(gather_unpad(shard.as_subclass(Watched), 0, 3)) is Watched
