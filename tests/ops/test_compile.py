"""The ops under torch.compile, without DTensor."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch._dynamo.utils import counters
from torch._inductor.fx_passes import micro_pipeline_tp
from torch._inductor.utils import run_and_get_code
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close

from fused_gather import gather_unpad, reduce_scatter_unpad, take_shard
from tests.support.compiling import Recorder, calls, one_graph_after
from tests.support.ranks import Ranks
from tests.support.world import World, assert_same_bytes, on_ranks

raw_gather = torch.ops.fused_gather.gather_unpad


@pytest.mark.core
def test_the_fake_returns_the_size_itself_and_adds_no_guard():
    shape_env = ShapeEnv()
    mode = FakeTensorMode(shape_env=shape_env)
    shard, full = (mode.from_tensor(torch.zeros(2, rows, 3)) for rows in (4, 7))
    with mode:
        for size in (full.size(1), shape_env.create_unbacked_symint()):
            assert raw_gather(shard, -2, size, "any").size(1).node.expr == size.node.expr
    assert not shape_env.guards


def test_meta_tensors():
    shard = torch.empty(2, 4, device="meta")
    assert raw_gather(shard, 1, 7, "any").shape == (2, 7)
    with pytest.raises(ValueError, match="dim 2 is out of range"):
        raw_gather(shard, 2, 7, "any")
    with pytest.raises(ValueError, match="size is -1"):
        raw_gather(shard, 1, -1, "any")


@on_ranks(3)
def test_one_graph_for_every_length(world):
    mesh = world.mesh

    def function(x):
        gathered = gather_unpad(take_shard(x, 1).sin(), 1, x.size(1), mesh, grad="slice")
        scattered = reduce_scatter_unpad(gathered.cumsum(1), 1, op="avg", async_op=True)
        return gather_unpad(scattered, 1, x.size(1), (mesh, "tp"))

    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    for step, size in enumerate([30, 31, 32, *range(10, 20)]):
        x = world.data(2, size, 3).requires_grad_()
        with one_graph_after(step):
            actual = compiled(x)
        expected = x.sin().cumsum(1)
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x))


@on_ranks(2)
def test_dynamo_sees_one_op_and_inductor_a_collective(world):
    recorder = Recorder()
    compiled = torch.compile(gather_unpad, backend=recorder, dynamic=True, fullgraph=True)
    compiled(world.shard(world.data(2, 7, 3), 1).clone().requires_grad_(), 1, 7).sum().backward()
    (node,) = calls(recorder.dynamo[0], "")
    assert node.target is raw_gather.default
    namespace = "fused_gather._" if world.path == "direct" else "_c10d_functional."
    for graph, name in [
        (recorder.forward[0], "all_gather"),
        (recorder.backward[0], "reduce_scatter"),
    ]:
        (collective,) = calls(graph, namespace + name)
        assert list(collective.users) == calls(graph, "wait_tensor")


@pytest.mark.core
@on_ranks(2)
def test_an_unbacked_length(world):
    @torch.compile(fullgraph=True)
    def compiled(shard, length):
        return gather_unpad(shard, 1, length.item()) * 2

    for step, size in enumerate((7, 8, 3)):
        full = world.data(2, size, 3)
        shard = world.shard(full, 1).contiguous()
        torch._dynamo.decorators.mark_unbacked(shard, 1)
        with one_graph_after(step):
            assert_close(compiled(shard, torch.tensor(size)), full * 2)


@pytest.mark.slow
@on_ranks(2)
def test_eager_static_and_dynamic_ranks_send_the_same_bytes(world):
    def function(shard, size, dim):
        gathered = gather_unpad(shard, dim, size)
        return gathered, reduce_scatter_unpad(gathered, dim)

    cases = [
        ((0, 4), 0),
        ((8, 4), 0),
        ((6, 1), 0),
        ((1, 7, 4), 1),
        ((1, 7, 3), 1),
        ((2, 8, 4), 1),
        ((3, 1), 1),
    ]
    for dynamic in (False, True):
        for (shape, dim), dtype in zip(
            cases * 2, [torch.float32] * 7 + [torch.int64] * 2, strict=False
        ):
            torch.compiler.reset()
            full = world.data(*shape, dtype=dtype)
            compiled = torch.compile(function, dynamic=dynamic, fullgraph=True)
            run = compiled if world.rank == 0 else function
            gathered, scattered = run(world.shard(full, dim).contiguous(), shape[dim], dim)
            assert_same_bytes(gathered, full)
            assert_same_bytes(scattered, world.shard(full * 2, dim))
            assert gathered.is_contiguous() and scattered.is_contiguous()


@pytest.mark.core
@pytest.mark.parametrize("training", [False, True])
@on_ranks(2)
def test_collectives_keep_their_order_when_ranks_use_different_results(world, training):
    name, rank = world.name, world.rank

    def function(a, b, c, weight):
        first = raw_gather(a, 1, 7, name)
        total = funcol.all_reduce(b[:, :1].contiguous(), "sum", name)
        second = raw_gather(b, 1, 7, name)
        scattered = reduce_scatter_unpad(c.new_ones(2, 7), 1)
        third = raw_gather(c, 1, 7, name)
        if rank == 0:
            return third * weight, scattered, second * weight, total + 0, first * weight
        return (third * weight,)

    fulls = [world.data(2, 7, seed=seed) for seed in range(3)]
    weight = torch.ones((), device=world.device, requires_grad=training)
    shards = [world.shard(full, 1).contiguous() for full in fulls]
    results = torch.compile(function, fullgraph=True)(*shards, weight)
    total = fulls[1][:, :1] + fulls[1][:, 4:5]
    expected = fulls[2], torch.full_like(shards[0], 2), fulls[1], total, fulls[0]
    assert_close(results, expected[: len(results)])


@on_ranks(2)
def test_inductor_can_put_compute_between_a_collective_and_its_wait(world):
    def function(shard, weight):
        return gather_unpad(shard, 1, 7) + 1, weight @ weight

    options = {
        "reorder_for_compute_comm_overlap": True,
        "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
        "reorder_for_locality": False,
    }
    full, weight = world.data(2, 7, 3), world.data(64, 64)
    results, (code,) = run_and_get_code(
        torch.compile(function, options=options), world.shard(full, 1).contiguous(), weight
    )
    assert_close(results, (full + 1, weight @ weight))
    lines = [line for line in code[code.index("def call(") :].splitlines() if "#" not in line]
    start, compute, wait = (
        next(i for i, line in enumerate(lines) if text in line)
        for text in ("all_gather", "extern_kernels.mm", "wait_tensor")
    )
    assert start < compute < wait, code


@pytest.mark.core
@pytest.mark.parametrize("dim", [0, 1])
@on_ranks(2, paths=("staged", "cuda"))
def test_async_tp_finds_its_patterns_in_static_even_graphs(world, dim):
    found = []

    def search(graph):
        (gather,) = micro_pipeline_tp.find_all_gather_patterns(graph)
        (scatter,) = micro_pipeline_tp.find_reduce_scatter_patterns(graph)
        matmuls = micro_pipeline_tp._find_consumer_matmuls(gather.res_node)
        found.append((gather.gather_dim, len(matmuls), scatter.scatter_dim))

    def function(shard, up, down):
        return reduce_scatter_unpad((gather_unpad(shard, dim, 8) @ up).relu() @ down, dim)

    full, up, down = world.data(8, 8, 4), world.data(4, 16), world.data(16, 4)
    compiled = torch.compile(function, options={"post_grad_custom_post_pass": search})
    result = compiled(world.shard(full, dim).contiguous(), up, down)
    assert_close(result, world.shard((full @ up).relu() @ down * 2, dim), atol=1e-4, rtol=1e-4)
    assert found == [(dim, 1, dim)]


@pytest.mark.parametrize("strict", [False, True])
@on_ranks(2)
def test_export_keeps_the_symbolic_size(world, strict):
    class Module(torch.nn.Module):
        def forward(self, shard, like):
            return gather_unpad(shard, 1, like.size(1)) + like

    def inputs(size):
        full = world.data(2, size, 3)
        return world.shard(full, 1).contiguous(), full

    shapes = [{1: torch.export.Dim("rows", min=2)}, {1: torch.export.Dim("s", min=3)}]
    program = torch.export.export(Module(), inputs(9), dynamic_shapes=shapes, strict=strict)
    (node,) = calls(program.graph, "gather_unpad")
    s = program.graph.find_nodes(op="placeholder")[1].meta["val"].size(1)
    assert node.meta["val"].size(1).node.expr == s.node.expr
    for module in (program.module(), program.run_decompositions().module()):
        for size in (12, 5):
            assert_close(module(*inputs(size)), inputs(size)[1] * 2)


def gather_and_scatter(shard, size):
    return reduce_scatter_unpad(raw_gather(shard, 1, size, "0") + 1, 1)


def gather_only(shard, size):
    return raw_gather(shard, 1, size, "0") + 1


def run_from_the_shared_cache(transport):
    world = World(dist.get_world_size(), transport)
    os.environ |= world.environment
    full = world.data(2, 23, 5)
    shard = world.shard(full, 1).contiguous()
    counters.clear()
    for function, expected in [
        (gather_only, full + 1),
        (gather_and_scatter, (shard + 1) * world.size),
    ]:
        compiled = torch.compile(function, dynamic=True, fullgraph=True)
        # Rank by rank, against eager peers, so that each finds what the others have cached.
        for turn in range(world.size):
            assert_close((compiled if turn == world.rank else function)(shard, 23), expected)
    return counters["aot_autograd"]["autograd_cache_hit"]


@pytest.mark.slow
def test_a_cache_shared_by_ranks_transports_and_group_sizes():
    for num_ranks in (2, 3):
        with Ranks(num_ranks) as ranks:
            for transport in ("staged", "direct"):
                ranks.run(run_from_the_shared_cache, {"transport": transport})
            assert ranks.run(run_from_the_shared_cache, {"transport": "staged"}) == [2] * num_ranks
