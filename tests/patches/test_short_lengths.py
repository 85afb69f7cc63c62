"""Lengths at which some ranks hold one row or none."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import fused_gather
from tests.support.compiling import graphs_so_far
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


def graphs_of(step, lengths):
    """The lengths at which it compiled."""
    compiled_at = []
    for length in lengths:
        before = graphs_so_far()
        step(length)
        compiled_at += [length] * (graphs_so_far() - before)
    return compiled_at


@pytest.mark.slow
@on_ranks(4, paths=("staged", "cuda"))
def test_six_graphs_for_a_class_of_batch(world):
    fused_gather.enable(keep_sharded=True)
    sharded, model, inputs = guides_model(world)
    compiled = torch.compile(sharded, dynamic=True, fullgraph=True, backend="aot_eager")

    def step(batch, length):
        x = inputs(batch, length)
        actual, expected = compiled(x), model(x)
        assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        for output in (actual, expected):
            output.square().mean().backward()
        assert_same_gradients(sharded, model)

    for batch in (2, 1):
        compiled_at = graphs_of(functools.partial(step, batch), [37, *range(1, 65)])
        assert len(compiled_at) <= 6, compiled_at
        assert sum(length in (8, 11, 12) or length > 13 for length in compiled_at) == 1, compiled_at


@pytest.mark.core
@on_ranks(4, paths=("staged",))
def test_a_first_short_length_that_comes_again(world):
    """Its static graph must not serve some ranks while a symbolic one serves the others."""
    fused_gather.enable()
    mesh = world.mesh

    @torch.compile(backend="aot_eager", fullgraph=True)
    def mean(x):
        return DTensor.from_local(x, mesh).redistribute(placements=[Shard(0)]).mean(0).full_tensor()

    for length in (4, 2, 4, 7, 4):
        assert_close(mean(world.data(length, 3)), world.data(length, 3).mean(0))


# What each does depends on whether a length is 0 or 1.
ORDINARY = [
    lambda x: x.squeeze(1) * 2,
    lambda x: x.squeeze(),
    lambda x: x[:, 1:],
    lambda x: x[:, -2:].flatten(0, 1),
    lambda x: x.unsqueeze(2) * x.unsqueeze(1),
    lambda x: x + x.new_ones(5, 1) if x.size(1) == 1 else x.roll(1, 1),
    lambda x: x.sin().transpose(1, 2).flatten(1).cumsum(1),
]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@on_ranks(3, paths=("staged", "cuda"))
def test_ordinary_ops_on_a_shard_of_any_length(world, backend):
    def function(x):
        shard = fused_gather.reduce_scatter_unpad(x, 1)
        return [each(shard) for each in ORDINARY]

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for length in (3, 2, 9, 4):
        x = world.data(3, length, 4)
        torch._dynamo.mark_dynamic(x, 1)
        assert_close(compiled(x), function(x))


@pytest.mark.slow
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
    s = program.graph.find_nodes(op="placeholder")[0].meta["val"].size(1)
    assert program.range_constraints[s.node.expr].lower == least
    for module in (program.module(), program.run_decompositions().module()):
        for size in (*range(least, 18), 999):
            x = world.data(2, size, 4)
            assert_close(module(x), (x * 4).sin() + x)


@pytest.mark.core
@pytest.mark.parametrize("strict", [False, True])
@on_ranks(2, paths=("staged",))
def test_an_exported_squeeze_is_right_or_refused(world, strict):
    class Module(nn.Module):
        def forward(self, x):
            return fused_gather.take_shard(x, 1).squeeze(1) * 2

    def export(least):
        shapes = [{1: torch.export.Dim("s", min=least, max=99)}]
        program = torch.export.export(
            Module(), (world.data(2, 9),), dynamic_shapes=shapes, strict=strict
        )
        return program.run_decompositions().module()

    assert_close(export(5)(world.data(2, 5)), world.shard(world.data(2, 5), 1) * 2)
    with pytest.raises(Exception, match=r"cannot squeeze.*`min`"):
        export(2)
