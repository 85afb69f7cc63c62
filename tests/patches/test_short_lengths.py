"""Lengths at which some ranks hold one row or none."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import fused_gather
from examples import llama
from tests.support.compiling import one_graph_after
from tests.support.models import assert_same_gradients
from tests.support.world import on_ranks


def guides_model(world):
    plan = {
        "0": ColwiseParallel(),
        "1": RowwiseParallel(output_layouts=Shard(1)),
        "2": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 6)).to(world.device)
    sharded = parallelize_module(copy.deepcopy(model), world.mesh, plan)
    return sharded, model, lambda batch, length: world.data(batch, length, 4)


def small_llama(world):
    model = llama.Llama(num_blocks=1).to(world.device)
    sharded = llama.parallelize(copy.deepcopy(model), world.mesh)
    return sharded, model, lambda *shape: torch.randint(256, shape).to(world.device)


def on_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "backend", "training", "first"),
    [
        pytest.param(guides_model, "aot_eager", True, 37, marks=pytest.mark.core),
        (guides_model, "inductor", True, 1),
        (guides_model, "inductor", False, 9),
        (small_llama, "inductor", True, 1),
    ],
)
@on_ranks(4, paths=("staged", "cuda"))
def test_three_graphs_for_a_batch_size(world, make, backend, training, first):
    fused_gather.enable(keep_sharded=True)
    sharded, model, inputs = make(world)
    compiled = torch.compile(sharded, dynamic=True, fullgraph=True, backend=backend)
    for batch in (2, 1) if make is guides_model else (1,):
        compiled_at = []
        for length in [first, *range(1, 65)]:
            x, before = inputs(batch, length), counters["stats"]["unique_graphs"]
            with torch.set_grad_enabled(training):
                actual, expected = compiled(x), model(x)
            assert_close(actual, expected, atol=1e-4, rtol=1e-4)
            if training:
                for output in (actual, expected):
                    output.square().mean().backward()
                assert_same_gradients(sharded, model)
            compiled_at += [length] * (counters["stats"]["unique_graphs"] - before)
        assert len(compiled_at) <= 3, compiled_at
        assert on_every_rank(compiled_at) == [compiled_at] * world.size


@pytest.mark.core
@on_ranks(4, paths=("staged", "cuda"))
def test_inductor_reshapes_a_short_shard(world):
    fused_gather.enable()

    def function(x):
        shard = fused_gather.reduce_scatter_unpad(x, 1)
        rows = shard.sin().flatten(0, 1).cos()
        return fused_gather.gather_unpad(rows.view(shard.shape) + 1, 1, x.size(1))

    compiled = torch.compile(function, fullgraph=True)
    # It is compiled where two ranks hold one row, and two hold none.
    for step, length in enumerate((2, 3, 5, 7, 13)):
        x = world.data(3, length, 4)
        torch._dynamo.mark_dynamic(x, 1)
        with one_graph_after(step):
            assert_close(compiled(x), (x * 4).sin().cos() + 1, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@on_ranks(3, paths=("staged", "cuda"))
def test_a_reshape_that_copies_is_right_though_torch_guards_on_it(world):
    def heads(x):
        return x.sin().unflatten(2, (2, 4)).transpose(1, 2).softmax(-1).transpose(1, 2).flatten(2)

    def function(x):
        shard = fused_gather.reduce_scatter_unpad(x, 1, op="avg")
        return fused_gather.gather_unpad(heads(shard), 1, x.size(1))

    compiled = torch.compile(function, fullgraph=True)
    for length in (2, 3, 7):
        x = world.data(3, length, 8)
        torch._dynamo.mark_dynamic(x, 1)
        assert_close(compiled(x), heads(x))


@pytest.mark.core
@pytest.mark.parametrize("least", [2, 5])
@on_ranks(4, paths=("direct", "staged"))
def test_an_exported_program_works_over_its_whole_range(world, least):
    class Module(nn.Module):
        def forward(self, x):
            shard = fused_gather.reduce_scatter_unpad(x, 1).sin() + fused_gather.take_shard(x, 1)
            return fused_gather.gather_unpad(shard, 1, x.size(1))

    length = torch.export.Dim("s", min=5, max=999) if least == 5 else torch.export.Dim.DYNAMIC
    program = torch.export.export(Module(), (world.data(2, 37, 4),), dynamic_shapes=[{1: length}])
    assert [int(each.lower) for each in program.range_constraints.values()] == [least]
    for module in (program.module(), program.run_decompositions().module()):
        for size in (*range(least, 18), 999):
            x = world.data(2, size, 4)
            assert_close(module(x), (x * 4).sin() + x)
