"""The all-to-all's examples against unsharded models, compiled with Inductor on one graph."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from examples import experts, ulysses
from tests.support.compiling import one_graph_after
from tests.support.programs import ROOT, output_of, torchrun
from tests.support.world import on_ranks


def gradients(loss, x, *modules, summed=0):
    """The first `summed` modules are replicated, so the ranks' gradients add up."""
    parameters = [list(module.parameters()) for module in modules]
    grads = torch.autograd.grad(loss, [x, *(each for some in parameters for each in some)])
    for grad in grads[1 : 1 + sum(map(len, parameters[:summed]))]:
        dist.all_reduce(grad)
    return grads


def check_attention(world, model, run, length):
    width = model.out.in_features
    x, weight = world.data(2, length, width).requires_grad_(), world.data(2, length, width, seed=1)
    projections = model.query, model.key, model.value
    heads = [each(x).unflatten(2, (-1, model.head_dim)).transpose(1, 2) for each in projections]
    output = nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    expected = model.out(output.transpose(1, 2).flatten(2))
    shard = world.shard(x, 1).detach().contiguous().requires_grad_()
    actual = run(shard, length)
    assert_close(actual, world.shard(expected, 1))
    grad, *rest = gradients((expected * weight).sum(), x, model)
    ours = gradients((actual * world.shard(weight, 1)).sum(), shard, model, summed=1)
    assert_close(ours, (world.shard(grad, 1), *rest), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@on_ranks(3, paths=("staged", "cuda"))
def test_ulysses(world):
    model = ulysses.Attention().to(world.device)
    compiled = torch.compile(model, dynamic=True, fullgraph=True)
    for step, length in enumerate((31, 11, 101, 33, 17)):
        with one_graph_after(step):
            check_attention(world, model, compiled, length)


@on_ranks(2, 3)
def test_ulysses_with_grouped_queries(world):
    # Groups that do not divide; fewer groups than ranks; fewer heads than ranks; no sharing.
    for num_heads, num_kv_heads in [(12, 3), (6, 1), (6, 2), (4, 1), (1, 1), (5, 5)]:
        model = ulysses.Attention(num_heads, num_kv_heads).to(world.device)
        assert model.num_groups >= min(world.size, num_heads)
        for length in (11, 2):
            check_attention(world, model, model, length)


@pytest.mark.slow
@on_ranks(3, paths=("staged", "cuda"))
def test_experts(world):
    router = nn.Linear(16, 3).to(world.device)
    everyone = [experts.make_expert(16).to(world.device) for _ in range(3)]
    model = experts.Experts(router, copy.deepcopy(everyone[world.rank]))
    compiled = torch.compile(model, dynamic=True, fullgraph=True)
    for step, bias in enumerate([[0, 0, 0], [0, -99, 0], [0, 0, 99], [0.2, 0, -0.2]]):
        router.bias.data.copy_(torch.tensor(bias))
        sizes = [20 + step, 7, 5 + 9 * step]
        x = world.data(sum(sizes), 16, seed=step).requires_grad_()
        weights, choices = router(x).softmax(-1).max(-1)
        assert len(choices.unique()) == [3, 2, 1, 3][step]
        expected = sum(f(x) * (weights * (choices == r))[:, None] for r, f in enumerate(everyone))
        tokens = x.split(sizes)[world.rank].detach().clone().requires_grad_()
        with one_graph_after(step):
            actual = compiled(tokens)
        assert_close(actual, expected.split(sizes)[world.rank])
        grad, *rest = gradients(expected.square().sum(), x, router, everyone[world.rank])
        ours = gradients(actual.square().sum(), tokens, router, model.expert, summed=1)
        assert_close(ours, (grad.split(sizes)[world.rank], *rest), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shape"), [("ulysses", [2, 22, 40]), ("experts", [100, 16])])
def test_as_a_program(name, shape):
    assert output_of(*torchrun(3), "-m", f"examples.{name}", cwd=ROOT).endswith(f"{shape}\n")
