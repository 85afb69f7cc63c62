"""Ordinary ops on a sharded sequence or vocabulary, against the unsharded result."""

import copy
import functools
import random

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import local_map
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close

import fused_gather
from tests.support.compiling import one_graph_after
from tests.support.errors import assert_says, error_of
from tests.support.models import assert_same_gradients, whole
from tests.support.world import on_ranks

ONE_PATH = ("staged", "cuda")
# Made before enable(), as a decorator would.
local_sin = local_map(torch.sin, [Shard(1)], ([Shard(1)],))


def check(world, function, reference, shape, *placements):
    full = world.data(*shape, seed=shape[1]).requires_grad_()
    sharded = world.distribute(full.detach(), *placements).requires_grad_()
    actual, expected = whole(function(sharded)), reference(full)
    assert_close(actual, expected)
    if expected.requires_grad:
        grad = world.data(*expected.shape)
        actual.backward(grad)
        expected.backward(grad)
        assert_close(whole(sharded.grad), full.grad, atol=1e-4, rtol=1e-4)


def check_one_graph(world, function, reference, *placements, lengths=(23, 22, 24, 39), **options):
    torch.compiler.reset()
    options = {"backend": "aot_eager"} | options
    compiled = torch.compile(function, dynamic=True, fullgraph=True, **options)
    for step, length in enumerate(lengths):
        with one_graph_after(step):
            check(world, compiled, reference, (3, length, 4), *(placements or [Shard(1)]))


@pytest.mark.slow
@pytest.mark.core
@on_ranks(2, paths=ONE_PATH)
def test_a_derivative_that_makes_a_size_constant(world):
    fused_gather.enable()
    for function in (torch.sgn, functools.partial(torch.cumprod, dim=2)):
        compiled = torch.compile(function, dynamic=True, fullgraph=True, backend="aot_eager")
        check(world, compiled, function, (3, 7, 4), Shard(1))
    check_one_graph(world, torch.abs, torch.abs)  # its derivative calls sgn


@pytest.mark.core
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@on_ranks(2, paths=ONE_PATH)
def test_a_replicated_weight(world, backend):
    fused_gather.enable()
    unsharded = nn.Sequential(nn.Linear(4, 6), nn.Linear(5, 6, bias=False)).to(world.device)
    sharded = distribute_module(copy.deepcopy(unsharded), world.mesh)

    def function(model, x):
        return model[0](x) @ model[1].weight

    functions = (functools.partial(function, model) for model in (sharded, unsharded))
    check_one_graph(world, *functions, backend=backend)
    assert_same_gradients(sharded, unsharded)


@pytest.mark.core
@on_ranks(4, paths=ONE_PATH)
def test_means(world):
    fused_gather.enable()
    check_one_graph(world, lambda x: x.mean(1), lambda x: x.mean(1))
    check_one_graph(world, lambda x: x.mean(), torch.mean, Shard(1), Shard(1))


@pytest.mark.core
@on_ranks(4, paths=ONE_PATH)
def test_a_norm_of_fewer_tokens_than_ranks_sends_nothing(world):
    def norm(x):
        return x * x.pow(2).mean(-1, keepdim=True).rsqrt()

    fused_gather.enable()
    for length in (1, 2, 3):
        x = world.data(2, length, 8).requires_grad_()
        sharded = distribute_tensor(x.detach(), world.mesh, [Shard(1)]).requires_grad_()
        with CommDebugMode() as mode:
            result = norm(sharded)
        assert mode.get_total_counts() == 0 and result.placements == (Shard(1),)
        assert_close(result.full_tensor(), norm(x))
        result.full_tensor().sum().backward()
        norm(x).sum().backward()
        assert_close(sharded.grad.full_tensor(), x.grad)


@pytest.mark.core
@on_ranks(2, paths=ONE_PATH)
def test_greedy_decoding(world):
    fused_gather.enable()
    head = nn.Linear(4, 23).to(world.device)
    sharded = parallelize_module(
        copy.deepcopy(head), world.mesh, ColwiseParallel(use_local_output=False)
    )
    check_one_graph(
        world, lambda x: sharded(x).argmax(-1), lambda x: head(x).argmax(-1), Replicate()
    )


REDUCTIONS = {
    "argmax": lambda x: x.argmax(1),
    "argmin": lambda x: x.argmin(),
    "max": lambda x: x.max(-2).indices,
    "min": lambda x: x.detach().min(),
    "amax": lambda x: x.amax((0, 1)),
    "amin": lambda x: x.amin(1, keepdim=True),
    "norm": lambda x: torch.linalg.vector_norm(x.detach(), torch.inf, 1),
    "sum": lambda x: x.sum(1),
    "mean": lambda x: x.mean(1),
    "var": lambda x: x.var(),
    "logsumexp": lambda x: x.logsumexp(1),
}


@pytest.mark.core
@on_ranks(4, paths=ONE_PATH)
def test_reductions_with_an_empty_shard(world):
    fused_gather.enable()
    for function in REDUCTIONS.values():
        for length in (1, 5):
            check(world, function, function, (3, length, 4), Shard(1))
        check(world, function, function, (3, 3, 4), Shard(1), Shard(1))


# Of 3 rows the ranks hold 2 and 1.
MISPLANNED = {
    "sum of all dims": lambda x: x.sum([], True) * x,
    "amax of all dims": lambda x: x.amax([], True),
    "divide by a partial sum": lambda x: x.amax() / x.square().sum(1),
    "select from the end": lambda x: x.select(-1, 2) * 2,
    "squeeze": lambda x: x.squeeze(),
    "squeeze the shard's dim": lambda x: x.squeeze(1),
    "squeeze two dims": lambda x: x.squeeze((0, 1)),
    "squeeze in place": lambda x: x.detach().clone().squeeze_(),
    "write to a squeezed view": lambda x: ((y := x.detach().clone()).squeeze().mul_(2), y)[1],
    "a norm's sharded weight": lambda x: nn.functional.layer_norm(x, [3, 4], x[0], x[0]),
    "logsumexp that keeps dims": lambda x: x.logsumexp((0, -1), True) * x.logsumexp(0, True),
    "argmax of all": lambda x: x.argmax() * x,
    "two paddings": lambda x: nn.functional.pad(x, (1, 0)) * nn.functional.pad(x, (1, 1))[..., 1:],
}


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("name", MISPLANNED)
@on_ranks(2, paths=ONE_PATH)
def test_what_older_torch_plans_wrongly(world, name):
    fused_gather.enable()
    function = MISPLANNED[name]
    for run in (function, torch.compile(function, dynamic=True, backend="aot_eager")):
        check(world, run, function, (1, 3, 4), Shard(1))


@pytest.mark.core
@on_ranks(2, paths=ONE_PATH)
def test_linear_algebra_that_checks_its_result(world):
    fused_gather.enable()

    def inverse(x):
        return torch.linalg.inv(x.mT @ x)

    check_one_graph(world, inverse, inverse)
    last_is_singular = torch.stack([torch.eye(2), torch.eye(2), torch.zeros(2, 2)])
    sharded = world.distribute(last_is_singular.to(world.device), Shard(0))
    message = error_of(torch.linalg.inv, sharded, kind=torch.linalg.LinAlgError)
    assert_says(message, "element 2", "singular")


@pytest.mark.core
@pytest.mark.parametrize("exchange_sizes", [False, True])
@on_ranks(2, paths=ONE_PATH)
def test_local_map_keeps_a_length(world, exchange_sizes):
    fused_gather.enable(exchange_sizes=exchange_sizes)
    functions = (lambda x: local_sin(x).mean()), (lambda x: x.sin().mean())
    for length in (1, 5, 6):
        check(world, *functions, (3, length, 4), Shard(1))
    check_one_graph(world, *functions)
    moved = local_map(lambda x: x.transpose(0, 1), [Shard(0)], ([Shard(1)],))
    check(world, moved, lambda x: x.transpose(0, 1), (3, 5, 4), Shard(1))


@on_ranks(2, paths=ONE_PATH)
def test_local_map_refuses_to_guess(world):
    fused_gather.enable()
    doubled = local_map(lambda x: x.repeat_interleave(2, 1), [Shard(1)], ([Shard(1)],))
    check(world, doubled, lambda x: x.repeat_interleave(2, 1), (3, 6, 4), Shard(1))
    message = error_of(doubled, world.distribute(world.data(3, 7), Shard(1)))
    assert_says(message, "length of dim 1", "of [7]", "DTensor.from_local with a shape")


@pytest.mark.core
@on_ranks(2, paths=ONE_PATH)
def test_local_map_to_one_row_from_each_rank(world):
    """Of 3 rows the last rank holds 1, so it alone could take its result for its input's length."""
    fused_gather.enable()
    total = local_map(lambda x: x.sum().reshape(1), [Shard(0)], ([Shard(0)],))

    def run(function, length):
        full = world.data(length)
        expected = torch.stack([each.sum() for each in full.chunk(2)])
        assert_close(function(world.distribute(full, Shard(0))).full_tensor(), expected)

    run(total, 3)
    compiled = torch.compile(total, backend="aot_eager", dynamic=True, fullgraph=True)
    run(compiled, 9)
    assert_says(error_of(run, compiled, 3, kind=RuntimeError), "DTensor.from_local with a shape")


def to(placement):
    return lambda x, _: x.redistribute(placements=[placement]) if isinstance(x, DTensor) else x


STEPS = [
    *(to(placement) for placement in (Shard(1), Shard(2), Replicate())),
    lambda x, weight: x @ weight,
    lambda x, weight: nn.functional.linear(x, weight, weight[0]),
    lambda x, _: x.tanh() + x,
    lambda x, _: x - x.mean(1, keepdim=True),
    lambda x, _: x / (1 + x.detach().abs().amax(1, keepdim=True)),
    lambda x, _: x.softmax(1),
    lambda x, _: nn.functional.layer_norm(x, [4]),
    lambda x, _: x + x.argmax(1, keepdim=True),
]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 6))]
)
@on_ranks(2, paths=("staged",))
def test_random_chains(world, seed):
    fused_gather.enable()
    choose = random.Random(seed)
    steps, weight = choose.choices(STEPS, k=5), nn.Parameter(world.data(4, 4))

    def chain(weight, x):
        for step in steps:
            x = step(x, weight)
        return x

    replicated = nn.Parameter(world.distribute(weight.detach(), Replicate()))
    functions = [functools.partial(chain, each) for each in (replicated, weight)]
    check_one_graph(world, *functions, lengths=[21, *choose.sample(range(5, 60), 4)])
