"""The mixture of experts against an unsharded model, compiled with Inductor on one graph."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from examples import experts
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
def test_as_a_program():
    eager = os.environ | {"TORCHDYNAMO_DISABLE": "1"}  # the test above compiles it
    output = output_of(*torchrun(2), "-m", "examples.experts", cwd=ROOT, env=eager)
    assert output.endswith("[100, 16]\n")
