"""Calls that Dynamo hides from the scope, or shows it otherwise than eager mode does."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.models.families import Block, assert_near, both, each_call, plan_for
from tests.support import inside
from tests.support.world import on_ranks


class Round(torch.autograd.Function):
    """Hands its gradient on as it came."""

    @staticmethod
    def forward(ctx, x, _):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Accumulate(torch.autograd.Function):
    """Both passes gather."""

    @staticmethod
    def forward(ctx, x, _):
        return x.cumsum(1)

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(1).cumsum(1).flip(1), None


class Ignore(torch.autograd.Function):
    """Makes a whole gradient of its own."""

    @staticmethod
    def forward(ctx, x, _):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return torch.ones(grad.shape, device=grad.device), None


class Multiply(torch.autograd.Function):
    """Both passes compute on shards, and split a whole input."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return F.linear(grad, weight.T), torch.einsum("bso,bsi->oi", grad, x)


class Total(torch.autograd.Function):
    """Its input is split, and its output is whole."""

    @staticmethod
    def forward(ctx, x, _):
        ctx.shape = x.shape
        return x.sum(1, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape), None


class WithOwnFunction(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(4, 4))
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        def apply(x):
            return self.function.apply(x, self.weight)

        x = self.blocks[0](x + apply(x))
        x = self.blocks[1](x + apply(apply(x)))
        # A sum's gradient is not split.
        return apply(x).sum(1) + x.sum(1)


@pytest.mark.core
@pytest.mark.slow
@each_call
@pytest.mark.parametrize(
    ("function", "backend"),
    [(Round, "eager"), *[(each, "aot_eager") for each in (Accumulate, Ignore, Multiply, Total)]],
)
@on_ranks(2, paths=("staged", "cuda"))
def test_gradients_are_the_unsplit_models(world, call, function, backend):
    model, unsharded = both(world, call, WithOwnFunction(function), *plan_for(call, "blocks.*"))
    inputs = [world.data(2, 17, 4).requires_grad_() for _ in range(2)]
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for each, x in zip((compiled, unsharded), inputs, strict=True):
        each(x).mul(0.01).sin().sum().backward()
    assert_near(inputs[0].grad, inputs[1].grad)
    for (name, ours), theirs in zip(model.named_parameters(), unsharded.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, name)


@torch.compiler.allow_in_graph
def weigh(x, weight):
    return (x * weight).sum(1)


CALLS = {
    "allowed in graphs": weigh,
    "with no fixed plan": lambda x, _: F.logsigmoid(x),
    "with zeros for a derivative": lambda x, weight: torch.copysign(x, weight) + x.sgn(),
}


@pytest.mark.core
@pytest.mark.parametrize("name", CALLS)
@on_ranks(2, paths=("staged",))
def test_a_function(world, name):
    def line(x, weight):
        return CALLS[name](inside.split_along(x, (1,)), weight).cumsum(-1)

    model = torch.compile(inside.model_of(world), backend="aot_eager", dynamic=True, fullgraph=True)
    outcomes = []
    for run in (lambda *x: CALLS[name](*x).cumsum(-1), functools.partial(model, line)):
        inputs = world.data(3, 5).requires_grad_(), world.data(5).requires_grad_()
        result = run(*inputs)
        result.sin().sum().backward()
        outcomes.append([result, *[each.grad for each in inputs]])
    torch.testing.assert_close(*outcomes)


def along(x, dim):
    index = torch.arange(5).flip(0)
    picked = x.index_select(dim, index) + x.gather(dim, index.expand(3, 5))
    moved = x.flip(dim) + x.roll(2, dim) + x.cumsum(dim) + x.softmax(dim) + x.sum(dim, True)
    pooled = F.avg_pool1d(F.pad(x, (1, 1), "reflect"), 2, -2 * dim, ceil_mode=True)
    return torch.cat([picked, moved, pooled], dim), torch.stack([x, x * 2], dim)


@pytest.mark.core
@on_ranks(2, paths=("staged",))
def test_a_dim_that_is_a_symbol(world):
    """Under `dynamic=True` any integer among a model's arguments is."""
    model = torch.compile(inside.model_of(world), backend="aot_eager", dynamic=True, fullgraph=True)
    x = world.data(3, 5)
    found = model(lambda x, dim: along(inside.split_along(x, (1,)), dim), x, -1)
    torch.testing.assert_close(found, along(x, -1))
