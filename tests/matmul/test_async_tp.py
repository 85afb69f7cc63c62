"""Inductor's `_micro_pipeline_tp`, at uneven and dynamic lengths."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fused_gather
from examples import llama
from fused_gather import gather_unpad, reduce_scatter_unpad
from tests.support import pipelines
from tests.support.compiling import calls, last_graph, one_graph_after, stop_at
from tests.support.models import whole
from tests.support.pipelines import ASYNC_TP, count_pipelines, sent_by
from tests.support.world import on_ranks

slow = pytest.mark.slow


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_near(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        scale = theirs.abs().max().item() if theirs.numel() else 0
        assert_close(whole(ours), theirs, atol=tolerance * scale, rtol=0)


def feed_forward(shard, size, gate, up, down, bias):
    x = gather_unpad(shard, shard.dim() - 2, size)
    hidden = nn.functional.linear(x, gate, bias).tanh() * (x @ up.T)
    return reduce_scatter_unpad(hidden @ down.T, shard.dim() - 2)


def train_feed_forward(world, compiled, leading, size, width=16, tolerance=1e-4):
    dims = len(leading), 0, 0, 1, 0
    shapes = (*leading, size, width), (24, width), (24, width), (width, 24), (24,)
    fulls = [world.data(*shape, seed=i).requires_grad_() for i, shape in enumerate(shapes)]
    mine = [
        world.shard(x.detach(), dim).clone(memory_format=torch.contiguous_format).requires_grad_()
        for x, dim in zip(fulls, dims, strict=True)
    ]
    x, gate, up, down, bias = fulls
    expected = (nn.functional.linear(x, gate, bias).tanh() * (x @ up.T)) @ down.T
    actual, grad = compiled(mine[0], size, *mine[1:]), world.data(*expected.shape, seed=9)
    wanted = expected, *torch.autograd.grad(expected, fulls, grad)
    assert_near(
        [actual, *torch.autograd.grad(actual, mine, world.shard(grad, dims[0]).contiguous())],
        [world.shard(each, dim) for each, dim in zip(wanted, (dims[0], *dims), strict=True)],
        tolerance,
    )


@pytest.mark.parametrize(
    "leading",
    [
        pytest.param((3,), marks=pytest.mark.core),
        *(pytest.param(x, marks=slow) for x in [(1,), ()]),
    ],
    ids=str,
)
@on_ranks(2, paths=("staged", "cuda"))
def test_the_plain_functions(world, leading):
    compiled = torch.compile(feed_forward, dynamic=True, fullgraph=True, options=ASYNC_TP)
    with pipelines.running_on(world):
        for step, size in enumerate((21, 30, 7)):
            with one_graph_after(step):
                run = functools.partial(train_feed_forward, world, compiled, leading, size)
                assert count_pipelines(run) == (2, 2)


@slow
@on_ranks(3, paths=("staged", "cuda"))
def test_all_ranks_fuse_the_same_calls(world):
    """They compile at different calls, and the first graph is static."""
    compiled = torch.compile(feed_forward, fullgraph=True, options=ASYNC_TP)
    with pipelines.running_on(world):
        for size in (6, 2, 6, 4, 20, 6):
            sent = sent_by(functools.partial(train_feed_forward, world, compiled, (2,), size, 6))
            assert everyones(sent) == [sent] * world.size
            assert len(sent) == 4 and all(name.startswith("pipeline") for name in sent)


save_matmuls = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


def count_in_a_block(world, kind, batch, lengths):
    unsharded = llama.Block(32, head_dim=8).to(world.device)
    block = parallelize_module(copy.deepcopy(unsharded), world.mesh, llama.block_plan())

    def run(model, x):
        with torch.autocast(world.device, torch.bfloat16, enabled=kind == "autocast"):
            if kind == "selective":
                return checkpoint(model, x, use_reentrant=False, context_fn=save_matmuls)
            return checkpoint(model, x, use_reentrant=False) if kind == "checkpoint" else model(x)

    compiled = torch.compile(run, dynamic=True, fullgraph=True, options=ASYNC_TP)

    def step(length):
        full, grad = (
            world.data(batch, length, 32).requires_grad_(),
            world.data(batch, length, 32, seed=1),
        )
        x = world.distribute(full.detach(), Shard(1)).requires_grad_()
        actual, expected = compiled(block, x), run(unsharded, full)
        found = torch.autograd.grad(
            actual, [x, *block.parameters()], world.distribute(grad, Shard(1))
        )
        wanted = torch.autograd.grad(expected, [full, *unsharded.parameters()], grad)
        assert_near([actual, *found], [expected, *wanted], 0.05 if kind == "autocast" else 1e-4)

    counts = set()
    for index, length in enumerate(lengths):
        with one_graph_after(index):
            counts.add(count_pipelines(functools.partial(step, length)))
    (count,) = counts
    return count


@slow
@pytest.mark.parametrize(
    ("kind", "batch", "count"),
    [
        ("autocast", 1, (2, 2)),  # the others have a cast between them and their matmuls
        ("checkpoint", 3, (6, 5)),
        pytest.param("selective", 3, (4, 4), marks=pytest.mark.variant),
    ],
)
@on_ranks(2, paths=("staged", "cuda"))
def test_a_block_under_enable(world, kind, batch, count):
    fused_gather.enable()
    with pipelines.running_on(world):
        found = count_in_a_block(world, kind, batch, [21, 30])
    assert found == count, found


@on_ranks(2, paths=("staged", "cuda"))
def test_one_graph_for_small_calls_and_large_ones(world):
    compiled = torch.compile(feed_forward, dynamic=True, fullgraph=True, options=ASYNC_TP)
    with pipelines.running_on(world, fewest_rows=33):
        for step, (size, count) in enumerate([(21, 2), (20, 0), (7, 0), (30, 2)]):
            with one_graph_after(step):
                run = functools.partial(train_feed_forward, world, compiled, (3,), size)
                assert count_pipelines(run) == (count, count)


@on_ranks(2, paths=("staged", "cuda"))
def test_a_weight_that_comes_from_the_gather_itself(world):
    def function(shard, weight):
        x = gather_unpad(shard, 0, 7)
        first = x @ weight
        return first, x @ (weight * first.sum()), x @ weight.sin()

    full, weight = world.data(7, 8), world.data(8, 4)
    run = torch.compile(function, fullgraph=True, options=ASYNC_TP)
    inputs = world.shard(full, 0), weight
    with pipelines.running_on(world):
        assert count_pipelines(lambda: run(*inputs)) == (1, 0)
        assert_near(run(*inputs), function(*inputs))


@pytest.mark.core
@on_ranks(2, paths=("staged", "cuda"))
def test_what_cannot_be_fused_talks_to_an_eager_peer(world):
    def function(shard, weight, bias):
        x = gather_unpad(shard, 1, 7).sin()
        return reduce_scatter_unpad(nn.functional.linear(x, weight, bias), 1)

    full, weight, bias = world.data(2, 7, 8), world.data(64, 8), world.data(64)
    run = torch.compile(function, fullgraph=True, options=ASYNC_TP) if world.rank else function
    with pipelines.running_on(world):
        actual = run(world.shard(full, 1).contiguous(), weight, bias)
    assert_near([actual], [world.shard(2 * nn.functional.linear(full.sin(), weight, bias), 1)])


@slow
@pytest.mark.parametrize("by_row", [False, True])
@on_ranks(2, paths=("staged",))
def test_a_float8_matmul(world, by_row):
    def product(x, weight, scales):
        x = x.flatten(0, 1).to(torch.float8_e4m3fn)
        return torch._scaled_mm(x, weight, *scales, out_dtype=torch.bfloat16).view(2, 7, 16)

    weight = world.data(16, 16).to(torch.float8_e4m3fn).T
    shapes = [(14, 1), (1, 16)] if by_row else [(), ()]
    inputs = world.data(2, 7, 16), weight, [world.data(*shape, seed=3).abs() for shape in shapes]
    function = lambda *inputs: reduce_scatter_unpad(product(*inputs), 1)  # noqa: E731
    with pipelines.running_on(world):
        graph = last_graph(function, *inputs, options=ASYNC_TP)
        assert len(calls(graph, "_pipelined_matmul_reduce_scatter")) == 1
    if by_row and torch.__version__ < "2.16":
        return  # the CPU's kernel has no scales by row
    for fewest_rows, count in [(1, 1), (99, 0)]:
        with pipelines.running_on(world, fewest_rows):
            compiled = torch.compile(function, fullgraph=True, options=ASYNC_TP)
            assert count_pipelines(functools.partial(compiled, *inputs)) == (0, count)
            assert_near([compiled(*inputs)], [world.shard(2 * product(*inputs), 1)], 0.02)


@pytest.mark.core
@pytest.mark.parametrize("dynamic", [False, True])
@on_ranks(2, paths=("staged",))
def test_cuda_graphs_are_for_static_sizes(world, dynamic):
    def refusal(nodes):
        return torch._inductor.virtualized.V.graph.disable_cudagraphs_reason

    shard, options = world.shard(world.data(3, 7, 4), 1).contiguous(), {"triton.cudagraphs": True}
    reason = stop_at(
        "_pre_fusion_custom_pass",
        gather_unpad,
        shard,
        1,
        7,
        options=options,
        dynamic=dynamic,
        read=refusal,
    )
    assert ("compile with dynamic=False" in (reason or "")) == dynamic
