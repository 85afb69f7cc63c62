"""Compiled tensor-parallel models against their unsharded selves, at changing lengths."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close

import fused_gather
from examples import llama
from fused_gather._cli.reference_model import VOCABULARY
from tests.support.compiling import Recorder, calls, graphs_so_far, one_graph_after, vectorized
from tests.support.models import (
    assert_same_gradients,
    check_reference_step,
    reference_models,
    whole,
)
from tests.support.world import on_ranks


@pytest.mark.core
@on_ranks(2, paths=("staged", "cuda"))
def test_reference_model_has_the_inputs_own_symbol(world):
    fused_gather.enable()
    sharded, _ = reference_models(world)
    recorder = Recorder()
    with torch.no_grad():
        tokens = torch.randint(VOCABULARY, (3, 101)).to(world.device)
        torch.compile(sharded, backend=recorder, dynamic=True, fullgraph=True)(tokens)
    graph = recorder.dynamo[-1]  # Dynamo may restart its analysis
    inputs = [node.meta["example_value"] for node in graph.find_nodes(op="placeholder")]
    batch, s = next(x.shape for x in inputs if getattr(x, "dtype", None) == torch.int64)
    shape = graph.output_node().args[0][0].meta["example_value"].shape
    assert isinstance(s, torch.SymInt)
    assert list(map(str, shape)) == [str(batch), "4", str(s), "8"]
    assert len(calls(recorder.forward[0], "all_gather")) == 1


def train_reference_model(world, batches):
    fused_gather.enable()
    sharded, unsharded = reference_models(world)
    compiled = torch.compile(sharded, dynamic=True, fullgraph=True)
    shortest = world.size**2 + 1
    for step, length in enumerate([100, 101, 102, 103, *range(shortest, shortest + 20), 1000]):
        with one_graph_after(step):
            check_reference_step(world, compiled, unsharded, batches[step % len(batches)], length)


@pytest.mark.slow
@on_ranks(4, paths=("staged", "cuda"))
def test_reference_model_trains_on_one_graph(world):
    with vectorized():
        train_reference_model(world, batches=[2, 3])


@pytest.mark.slow
@pytest.mark.core
@on_ranks(2, paths=("staged", "cuda"))
def test_reference_model_trains_on_one_graph_with_a_batch_of_one(world):
    train_reference_model(world, batches=[1])


@pytest.mark.slow
@on_ranks(2, paths=("staged", "cuda"))
def test_llama_trains_on_one_graph(world):
    fused_gather.enable(keep_sharded=True)
    unsharded = llama.Llama(num_blocks=1).to(world.device)
    sharded = llama.parallelize(copy.deepcopy(unsharded), world.mesh)
    models = torch.compile(sharded, fullgraph=True), unsharded
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.2) for model in models]
    for step, length in enumerate(random_lengths(world)):
        tokens = torch.randint(256, (2, length + 1)).to(world.device)
        with one_graph_after(step):
            losses = [llama.next_token_loss(model, tokens) for model in models]
        assert_close(*losses, atol=1e-4, rtol=1e-4)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    for ours, theirs in zip(sharded.parameters(), unsharded.parameters(), strict=True):
        assert_close(whole(ours), theirs, atol=1e-4, rtol=1e-4)


def random_lengths(world):
    shortest = world.size**2 + 1
    return [*random.Random(0).sample(range(shortest, 200), 19), shortest]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(24, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
@on_ranks(3, paths=("staged", "cuda"))
def test_block_with_a_dtensor_input_on_three_ranks(world, dynamic):
    fused_gather.enable()
    unsharded = Block().to(world.device)
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "down": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    sharded = parallelize_module(copy.deepcopy(unsharded), world.mesh, plan)
    backend = "inductor" if dynamic is None else "aot_eager"
    compiled = torch.compile(sharded, backend=backend, dynamic=dynamic, fullgraph=True)
    for length in (30, 33, 34, 35, 41, 42, 43, 7, 4, 2):
        x = world.data(2, length, 8, seed=length)
        grad = world.data(2, length, 8, seed=length + 100)
        ours = world.distribute(x, Shard(1)).requires_grad_()
        expected, actual = unsharded(x.requires_grad_()), compiled(ours)
        assert_close(actual.redistribute(placements=[Replicate()]).to_local(), expected)
        expected.backward(grad)
        actual.backward(world.distribute(grad, Shard(1)))
        assert_close(ours.grad.full_tensor(), x.grad)
        assert_same_gradients(sharded, unsharded)


@pytest.mark.slow
@on_ranks(4, paths=("staged",))
def test_llama_block_by_block_takes_a_static_graph_and_one_more(world):
    from tests.support.released_plan import sharded_copy, tiny

    unsharded = tiny(world, "llama", num_hidden_layers=3)
    model, before = sharded_copy(world, unsharded), graphs_so_far()
    for layer in model.model.layers:
        layer.compile(backend="eager", fullgraph=True)
    for length in (33, 32, 19, 22, 41, 20):
        tokens = torch.randint(1, 101, (2, length))
        logits = [each(input_ids=tokens, use_cache=False).logits for each in (model, unsharded)]
        assert_close(*logits, atol=1e-3, rtol=1e-3)
    assert graphs_so_far() - before == 2
