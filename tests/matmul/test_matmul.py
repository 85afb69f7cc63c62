import functools
import itertools

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_gather import gather_matmul, gather_unpad, matmul_reduce_scatter
from fused_gather._collectives.matmul import pipelined
from fused_gather._torch import symmetric_memory
from tests.support import pipelines
from tests.support.compiling import Recorder, calls, one_graph_after
from tests.support.errors import assert_group_works, assert_says, common_error, error_of, tell_peers
from tests.support.transports import copied_numels, profiled_names
from tests.support.world import on_ranks


def mlp(shard, dim, size, gate, up, down, op="sum", overlap=False):
    a, b = gather_matmul(shard, dim, size, [gate, up], overlap=overlap)
    return matmul_reduce_scatter(a.tanh() * b, down, dim, op=op, overlap=overlap)


def operands(world, shape, dim, hidden, dtype):
    """The unsharded ones, and this rank's."""
    width, dims = shape[-1], (dim, 1, 1, 0)
    shapes = shape, (width, hidden), (width, hidden), (hidden, width)
    fulls = [world.data(*each, dtype=dtype, seed=seed) / 2 for seed, each in enumerate(shapes)]
    mine = [
        world.shard(full, d).clone(memory_format=torch.contiguous_format).requires_grad_()
        for full, d in zip(fulls, dims, strict=True)
    ]
    return [full.requires_grad_() for full in fulls], mine


def check(world, function, shape, dim, hidden=11, dtype=torch.float64, **options):
    fulls, mine = operands(world, shape, dim, hidden, dtype)
    x, gate, up, down = fulls
    expected = ((x @ gate).tanh() * (x @ up)) @ down
    expected = expected / (world.size if options.get("op") == "avg" else 1)
    actual = function(mine[0], dim, shape[dim], *mine[1:], **options)
    assert actual.is_contiguous()
    assert_close(actual, world.shard(expected, dim))
    grad = world.data(*shape, dtype=dtype, seed=9)
    wanted = torch.autograd.grad(expected, fulls, grad)
    assert_close(
        torch.autograd.grad(actual, mine, world.shard(grad, dim).contiguous()),
        [world.shard(each, d) for each, d in zip(wanted, (dim, 1, 1, 0), strict=True)],
    )


LAYOUTS = [
    *(((7, 8), 0), ((1, 7, 8), 1), ((4, 7, 5), 1), ((3, 1, 8), 1), ((3, 0, 8), 1), ((7, 2, 8), 0)),
    *(((2, 200, 8), -2), ((2, 3, 70, 2, 8), 2), ((3, 7, 8), 2)),
]


@pytest.mark.core
@on_ranks(3)
def test_values_and_gradients(world):
    for shape, dim in LAYOUTS:
        for hidden in (2, 40):  # with 2, one rank has no columns
            check(world, mlp, shape, dim, hidden)
    check(world, mlp, (2, 7, 8), 1, op="avg")
    check(world, mlp, (2, 7, 8), 1, dtype=torch.complex128)


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(2)
def test_one_graph(world, overlap):
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True)
    for step, size in enumerate((13, 20, 131)):
        with one_graph_after(step):
            check(world, compiled, (3, size, 8), 1, overlap=overlap)


@pytest.mark.core
@pytest.mark.parametrize("shape", [(1, 7, 8), (3, 1, 8), (3, 2, 8), (7, 8)], ids=str)
@on_ranks(2, paths=("staged", "cuda"))
def test_compiled_gradients_where_the_result_needs_no_copy(world, shape):
    check(world, torch.compile(mlp, fullgraph=True, backend="aot_eager"), shape, len(shape) - 2)


@on_ranks(2, paths=("direct",))
def test_results_can_be_changed_in_place(world):
    def in_place(shard, dim, size, gate, up, down):
        a, b = gather_matmul(shard, dim, size, [gate, up])
        return matmul_reduce_scatter(a.tanh_() * b, down, dim).mul_(1)

    for batch in (1, 2):
        check(world, in_place, (batch, 7, 8), 1)


@on_ranks(2)
def test_lazy_views_and_zero_tensors(world):
    x, weight = (world.data(*shape, dtype=torch.complex128) for shape in [(2, 7, 4), (4, 3)])

    def zeros(like):
        return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)

    for view, overlap in itertools.product((torch.conj, torch._neg_view, zeros), (False, True)):
        for a, b in [(view(x), weight), (x, view(weight))]:
            expected = a.clone() @ b.clone()
            assert_close(gather_matmul(world.shard(a, 1), 1, 7, [b], overlap=overlap), [expected])
            reduced = matmul_reduce_scatter(a, b, 1, overlap=overlap)
            assert_close(reduced, world.shard(expected * 2, 1))


@on_ranks(2)
def test_autocast(world):
    (x, gate, up, down), mine = operands(world, (2, 7, 8), 1, 6, torch.float32)
    with torch.autocast(world.device, torch.bfloat16):
        actual = mlp(mine[0], 1, 7, *mine[1:])
        expected = ((x @ gate).tanh() * (x @ up)) @ down
    assert_close(actual, world.shard(expected, 1), atol=0.05, rtol=0.05)
    actual.sum().backward()
    expected.sum().backward()
    assert_close(mine[0].grad, world.shard(x.grad, 1), atol=0.05, rtol=0.05)


@on_ranks(2)
def test_under_torch_func(world):
    x, weight = world.data(3, 7, 4), world.data(4, 5)
    result = torch.vmap(lambda shard: gather_matmul(shard, 0, 7, [weight])[0])(world.shard(x, 1))
    assert_close(result, x @ weight)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@on_ranks(2)
def test_no_copy_of_the_whole(world, compiled):
    for shape in [(1, 301, 64), (4, 301, 64), (4, 15, 64)]:
        _, mine = operands(world, shape, 1, 16, torch.float32)
        function = torch.compile(mlp, backend="aot_eager", dynamic=True) if compiled else mlp

        def step():
            result = function(mine[0], 1, shape[1], *mine[1:])  # noqa: B023
            result.backward(result.detach())

        step()
        assert not {"fused_gather::pack", "fused_gather::unpack"} & set(profiled_names(step))
        if world.path != "staged":  # gloo's own collectives copy
            assert max(copied_numels(step), default=0) <= shape[0] * (shape[1] + 1) * 64 // 2


@on_ranks(2)
def test_mistakes(world):
    tell_peers(world)
    x, weight = world.data(2, 4, 8), world.data(8, 3)
    assert_says(error_of(gather_matmul, x, 1, 8, weight, kind=TypeError), "[weight]")
    assert_says(error_of(gather_matmul, x, 1, 8, [weight.T]), "[2, 8, 8]", "[3, 8]", "weight.T")
    assert_says(error_of(matmul_reduce_scatter, x, weight.double(), 1), "float64", "float32")
    assert_says(error_of(matmul_reduce_scatter, x, weight, 3), "dim 3 is out of range")
    assert_says(error_of(matmul_reduce_scatter, x, weight, 1, op="mean"), "op is 'mean'")
    assert_says(common_error(gather_matmul, x, 1, 7, [weight]), "rank 1 of 2 holds 4 rows")
    unlike = x[:, : 3 + world.rank]
    assert_says(common_error(matmul_reduce_scatter, unlike, weight, 1), "[3, 1, 2, 3]", "[4, 1,")
    loss = matmul_reduce_scatter(x, weight.requires_grad_(), 1).sum()
    message = error_of(loss.backward, create_graph=True, kind=NotImplementedError)
    assert_says(message, "no second derivative")
    assert_group_works(world)


def count_pipelines(world, *arguments, **options):
    return sum(
        pipelines.count_pipelines(lambda: check(world, mlp, *arguments, overlap=True, **options))
    )


@on_ranks(2, 3, paths=("staged", "cuda"))
def test_overlap(world):
    limit = pipelined.FEWEST_ROWS_OF_A_RANK
    with pipelines.running_on(world, limit):
        for shape in [(2, 1001, 8), (1, 2105, 8), (1, 3072, 64)]:
            assert count_pipelines(world, shape, 1) == 4
        assert count_pipelines(world, (2, 100, 8), 1) == 0
        # The last rank alone is below the limit, or has no rows.
        assert count_pipelines(world, (1, world.size * (limit - 1) + 1, 8), 1) == 4
        assert count_pipelines(world, (300, world.size - 1, 2, 8), 1, op="avg") == 4
        assert count_pipelines(world, (2, 1001, 8), 1, hidden=1) == 4  # no columns


@on_ranks(2, paths=("staged",))
def test_no_overlap_without_symmetric_memory(world):
    sent = pipelines.sent_by(lambda: check(world, mlp, (2, 1000, 8), 1, overlap=True))
    assert [name.partition("::")[0] for name in sent] == ["c10d"] * 4


@pytest.mark.core
@pytest.mark.parametrize("training", [False, True])
@on_ranks(2, paths=("staged",))
def test_overlap_keeps_its_place_among_plain_collectives(world, training):
    """Its results are needed last, or never."""

    def function(shard, weight):
        (first,) = gather_matmul(shard, 1, 1101, [weight], overlap=True)
        matmul_reduce_scatter(first, weight, 1, overlap=True)
        second = gather_unpad(shard, 1, 1101)
        third = matmul_reduce_scatter(second, weight, 1, overlap=True)
        return gather_unpad(shard + 1, 1, 1101) + first, third

    shard = world.shard(world.data(1, 1101, 8), 1).clone().requires_grad_(training)
    compiled = torch.compile(function, fullgraph=True)
    with pipelines.running_on(world):
        runs = [functools.partial(run, shard, world.data(8, 8)) for run in (compiled, function)]
        assert pipelines.sent_by(runs[0]) == pipelines.sent_by(runs[1])
        assert_close(runs[0](), runs[1]())


@pytest.mark.core
@pytest.mark.parametrize("overlap", [False, True])
@on_ranks(2, paths=("staged",))
def test_compiled_checkpointing_and_autocast(world, overlap):
    def function(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(mlp, *inputs, overlap=overlap, use_reentrant=False)

    recorder, (_, mine) = Recorder(), operands(world, (2, 7, 8), 1, 6, torch.float32)
    result = torch.compile(function, backend=recorder, fullgraph=True)(mine[0], 1, 7, *mine[1:])
    result.sum().backward()
    gathers = calls(recorder.backward[0], "gather_matmul" if overlap else "all_gather")
    assert result.dtype == torch.bfloat16 and len(gathers) == 2


@pytest.mark.core
@on_ranks(2, paths=("staged",))
def test_overlap_is_cached_and_follows_autocast_from_outside(world):
    def is_hit():
        torch.compiler.reset()
        before = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            compiled = torch.compile(matmul_reduce_scatter, fullgraph=True)
            assert (
                compiled(world.data(7, 8), world.data(8, 4), 0, overlap=True).dtype
                == torch.bfloat16
            )
        return torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] > before

    assert [is_hit(), is_hit()] == [False, True]


@on_ranks(2, paths=("cuda",))
def test_the_links_of_a_gpu_can_be_read(world):
    here = torch.empty(0, device="cuda").device
    assert symmetric_memory.linked_gpus(here) <= set(range(torch.cuda.device_count()))


@on_ranks(2, paths=("cuda",))
def test_in_a_cuda_graph(world):
    _, mine = operands(world, (2, 201, 8), 1, 6, torch.float32)
    with torch.no_grad():
        mlp(mine[0], 1, 201, *mine[1:])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = mlp(mine[0], 1, 201, *mine[1:])
        mine[0].mul_(2)
        graph.replay()
        assert_close(result, mlp(mine[0], 1, 201, *mine[1:]))
