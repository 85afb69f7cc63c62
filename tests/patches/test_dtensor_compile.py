"""Compiled functions of DTensor inputs whose length changes."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.testing import assert_close

import fused_gather
from tests.support.compiling import one_graph_after
from tests.support.world import on_ranks, placed


def gather_and_add(x):
    return x.full_tensor() + 1


@pytest.mark.core
@on_ranks(2, paths=("staged", "cuda"))
def test_a_shrinking_length_is_never_stale(world):
    fused_gather.enable()
    compiled = torch.compile(gather_and_add)
    for rows in (8, 7, 8, 6, 5):
        full = world.data(rows, 3)
        assert_close(compiled(world.distribute(full, Shard(0))), full + 1)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["default", "static", "dynamic", "marked", "other dim marked"])
@on_ranks(3, paths=("direct", "cuda"))
def test_one_shard_stays_the_same_while_the_whole_changes(world, style):
    fused_gather.enable()
    dynamic = {"static": False, "dynamic": True}.get(style)
    # The second function has no collective, and shows the length alone.
    for function, reference in [
        (gather_and_add, lambda full: full + 1),
        (lambda x: torch.arange(x.size(0)), lambda full: torch.arange(full.size(0))),
    ]:
        for lengths in [(12, 11, 10), (7, 8, 9), (4, 2, 1, 3), (1, 2, 9, 7)]:
            torch.compiler.reset()
            compiled = torch.compile(function, backend="aot_eager", dynamic=dynamic)
            for rows in lengths:
                full = world.data(rows, 5)
                x = world.distribute(full, Shard(0))
                if "marked" in style:
                    torch._dynamo.maybe_mark_dynamic(x, 0 if style == "marked" else 1)
                assert_close(compiled(x), reference(full))


@pytest.mark.slow
@on_ranks(4, paths=("direct",))
def test_lengths_on_a_mesh_that_shards_one_dim_twice(world):
    fused_gather.enable()
    compiled = torch.compile(gather_and_add, backend="aot_eager")
    for rows in (16, 15, 14, 13, 29, 30, 3):
        full = world.data(rows, 3)
        assert_close(compiled(world.distribute(full, Shard(0), Shard(0))), full + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (Shard(1), Replicate()),
        (Partial(), Shard(1)),
        (Replicate(), Shard(1)),
        (Shard(1), Shard(2)),
        (Shard(2), Shard(1)),
    ],
    ids=str,
)
@on_ranks(3, paths=("staged", "cuda"))
def test_each_redistribution_needs_one_graph(world, source, target):
    fused_gather.enable()

    @torch.compile(dynamic=True, fullgraph=True)
    def compiled(x):
        return x.redistribute(placements=[target]) * 2

    for step, size in enumerate([40, 41, 42, *range(10, 20)]):
        full, grad = world.data(2, size, 23), world.data(2, size, 23, seed=1)
        x = placed(world, full, source).requires_grad_()
        with one_graph_after(step):
            result = compiled(x)
        assert_close(result.to_local(), world.distribute(full * 2, target).to_local())
        result.backward(world.distribute(grad, target))
        assert_close(x.grad.full_tensor(), grad * 2)


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.skipif(
    torch.__version__.startswith(("2.13.", "2.14.")),
    reason="this torch cannot cache graphs of DTensor inputs",
)
@pytest.mark.parametrize("dynamic", [False, True])
@on_ranks(3, paths=("direct",))
def test_ranks_share_a_warm_cache_but_not_each_others_slices(world, dynamic):
    def function(replicated, sharded):
        return replicated * sharded  # slices `replicated` at an offset that depends on the rank

    fused_gather.enable()
    full = world.data(23, 5)
    inputs = world.distribute(full, Replicate()), world.distribute(full, Shard(0))
    for warm in (False, True):
        torch.compiler.reset()
        counters.clear()
        for turn in range(world.size):
            if turn == world.rank:
                result = torch.compile(function, dynamic=dynamic, fullgraph=True)(*inputs)
            torch.distributed.barrier()
        assert_close(result.to_local(), world.shard(full * full, 0))
        assert not warm or counters["inductor"]["fxgraph_cache_hit"] == 1, counters["inductor"]


@on_ranks(2, paths=("direct", "staged"))
def test_redistributing_between_graph_breaks(world):
    """Dynamo then meets DTensor's frames, and ours, one at a time."""
    fused_gather.enable()

    @torch.compiler.disable(recursive=False)
    def eager_part(x):
        return x.redistribute(placements=[Shard(1)]).full_tensor()

    compiled = torch.compile(lambda x: eager_part(x * 2) + 1, backend="aot_eager")
    for rows in (8, 7):
        full = world.data(rows, 3)
        assert_close(compiled(world.distribute(full, Shard(0))), full * 2 + 1)


@on_ranks(2, paths=("staged", "cuda"))
def test_an_unbacked_global_length(world):
    fused_gather.enable()
    compiled = torch.compile(gather_and_add, fullgraph=True)
    for step, rows in enumerate((8, 7, 3, 20)):
        full = world.data(rows, 3)
        x = world.distribute(full, Shard(0))
        torch._dynamo.decorators.mark_unbacked(x, 0)
        with one_graph_after(step):
            assert_close(compiled(x), full + 1)


@pytest.mark.core
@pytest.mark.parametrize("shape", [(None, 3, 4), (1, None, 4), (None, 4)], ids=str)
@on_ranks(2, paths=("direct",))
def test_a_linear_layer_after_a_gather_needs_one_graph_in_any_layout(world, shape):
    fused_gather.enable()
    dim, weight = shape.index(None), world.data(6, 4)
    sharded_weight = world.distribute(weight, Shard(0))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(x):
        return torch.nn.functional.linear(x.redistribute(placements=[Replicate()]), sharded_weight)

    for step, size in enumerate((20, 21, 5, 6)):
        full = world.data(*(length or size for length in shape))
        x = world.distribute(full, Shard(dim))
        torch._dynamo.maybe_mark_dynamic(x, dim)
        with one_graph_after(step):
            result = compiled(x.requires_grad_()).full_tensor()
        assert_close(result, full @ weight.t())
        result.sum().backward()
        assert_close(x.grad.full_tensor(), weight.sum(0).expand_as(full))


@pytest.mark.core
@on_ranks(4, paths=("staged", "cuda"))
def test_a_block_takes_two_graphs_alike_on_all_ranks(world):
    """The first three ranks hold 4 rows at the first three lengths."""
    fused_gather.enable()
    weight = world.distribute(world.data(4), Replicate())

    @torch.compile(backend="aot_eager", fullgraph=True)
    def block(x):
        return x + (x * weight).redistribute(placements=[Replicate()]).cumsum(1)

    for step, length in enumerate((16, 15, 14, 8, 23, 12)):
        full = world.data(2, length, 4)
        with one_graph_after(step > 1):
            result = block(block(world.distribute(full, Shard(1))))
        for _ in range(2):
            full = full + (full * world.data(4)).cumsum(1)
        assert_close(result.full_tensor(), full, atol=1e-4, rtol=1e-4)
