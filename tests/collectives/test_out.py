"""`out=`, and the ragged calls' other keywords."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

from fused_gather import (
    all_to_all_ragged,
    all_to_all_unpad,
    gather_ragged,
    gather_unpad,
    reduce_scatter_ragged,
    reduce_scatter_unpad,
    take_shard,
)
from tests.support.compiling import one_graph_after
from tests.support.errors import assert_group_works, assert_says, common_error, error_of, tell_peers
from tests.support.transports import allocated_bytes
from tests.support.world import assert_same_bytes, chunks, on_ranks, terms


def buffer_like(tensor, strided):
    out = tensor.new_full((*tensor.shape, 1 + strided), 99)
    return out[..., 0]


@pytest.mark.core
@on_ranks(3)
def test_every_layout(world):
    shapes = [(6, 4), (7, 3), (2, 8), (3, 40000)]
    for shape, dim, strided, async_op in itertools.product(shapes, (0, 1), *[(False, True)] * 2):
        inputs, size = terms(world, *shape), shape[dim]
        full, total, sizes = inputs[0], sum(inputs), [1, 0, size - 1]
        own, summed = (x.split(sizes, dim)[world.rank] for x in (full, total))
        for function, arguments, expected in [
            (gather_unpad, (world.shard(full, dim), dim, size), full),
            (gather_ragged, (own, dim), full),
            (reduce_scatter_unpad, (inputs[world.rank], dim), world.shard(total, dim)),
            (reduce_scatter_ragged, (inputs[world.rank], dim, sizes), summed),
        ]:
            # A peer without a buffer must see the same call.
            out = None if world.rank == 1 else buffer_like(expected, strided)
            result = function(*arguments, out=out, async_op=async_op)
            assert_close(result * 1, expected, rtol=0, atol=0)
            if out is not None:
                assert async_op or result is out
                assert_close(out, expected, rtol=0, atol=0)


def zero_tensor(like):
    return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)


def calls_on(world, full):
    """Each function, its arguments for a `full` of [8, 3] that all ranks hold, and its result."""
    sizes, values = [3, 5], full.clone()
    shard, piece = world.shard(full, 0), full.split(sizes)[world.rank]
    return [
        (gather_unpad, (shard, 0, 8), values),
        (gather_ragged, (piece, 0), values),
        (reduce_scatter_unpad, (full, 0), world.shard(values * 2, 0)),
        (reduce_scatter_ragged, (full, 0, sizes), (values * 2).split(sizes)[world.rank]),
        (all_to_all_unpad, (shard, 0, 8, 1), world.shard(values, 1)),
        (all_to_all_ragged, (piece, 0, 1, [1, 2]), values.split([1, 2], 1)[world.rank]),
    ]


@pytest.mark.core
@on_ranks(2)
def test_lazy_views_as_out_and_as_input(world):
    data, views = (
        world.data(8, 3, dtype=torch.complex64),
        [torch.clone, torch.conj, torch._neg_view],
    )
    for of_input, async_op in itertools.product([*views, zero_tensor], (False, True)):
        full = of_input(data)
        assert_same_bytes(take_shard(full, 0), world.shard(full.clone(), 0))
        for function, arguments, expected in calls_on(world, full):
            assert_close(function(*arguments, async_op=async_op) * 1, expected, rtol=0, atol=0)
            for of_out in [] if "all_to_all" in function.__name__ else views:
                out = of_out(expected.new_full(expected.shape, 99))
                result = function(*arguments, out=out, async_op=async_op)
                assert async_op or result is out
                assert_close((result * 1, out), (expected, expected), rtol=0, atol=0)


@on_ranks(2)
def test_a_lazy_view_in_place_and_compiled(world):
    def function(flat):
        own = world.shard(flat, 0)
        reduce_scatter_unpad(flat, 0, out=own)
        gather_unpad(own, 0, 7, out=flat)

    data = world.data(7, dtype=torch.complex64)
    for run in (function, torch.compile(function, backend="aot_eager", fullgraph=True)):
        flat = data.clone()
        run(flat.conj())
        assert_close(flat, data * 2, rtol=0, atol=0)


@pytest.mark.core
@on_ranks(2)
def test_lazy_views_of_an_async_result(world):
    full = world.data(8, 3, dtype=torch.complex64)
    views = [
        *(torch.conj, torch._neg_view, torch.adjoint, lambda x: x.conj().imag),
        *(lambda x: x.T.conj()[1:], lambda x: torch.view_as_complex(torch.view_as_real(x)).conj()),
    ]
    for view, mode in itertools.product(views, (torch.enable_grad, torch.inference_mode)):
        with mode():
            for function, arguments, expected in calls_on(world, full):
                assert_close(view(function(*arguments, async_op=True)) * 1, view(expected))

    shard = world.shard(full, 0).clone().requires_grad_()
    gather_unpad(shard, 0, 8, async_op=True).conj().backward(full)
    assert_close(shard.grad, world.shard(full.conj() * 2, 0))


@pytest.mark.core
@on_ranks(2)
def test_a_complex_async_result_in_kernels_that_conjugate(world):
    full = world.data(5, 5, dtype=torch.complex64)
    uses = [
        *(torch.linalg.pinv, lambda x: torch.linalg.pinv(x[1:]), lambda x: x.mul_(1j)),
        *(lambda x: torch.linalg.lstsq(x, full).solution, lambda x: pickle.loads(pickle.dumps(x))),
        torch.compile(torch.sin, backend="aot_eager"),
    ]
    for use in uses:
        pending = gather_unpad(world.shard(full, 0), 0, 5, async_op=True)
        assert_close(use(pending) * 1, use(full.clone()), atol=1e-4, rtol=1e-4)
    assert_close(gather_unpad(world.shard(full, 0), 0, 5, async_op=True).wait(), full)

    real = gather_unpad(world.shard(full.real, 0), 0, 5, async_op=True)
    assert_close(torch._neg_view(real) * 1, -full.real)


@on_ranks(2)
def test_in_place_as_a_sharded_optimizer_does_it(world):
    for shape, dim in [((8, 4), 0), ((7,), 0), ((3, 5), 1), ((600_001,), 0)]:
        inputs = terms(world, *shape)
        flat = inputs[world.rank].clone()
        own = world.shard(flat, dim)
        reduce_scatter_unpad(flat, dim, out=own)
        gather_unpad(own, dim, shape[dim], out=flat)
        assert_close(flat, sum(inputs), rtol=0, atol=0)


@on_ranks(2)
def test_nothing_is_allocated_where_the_layout_allows(world):
    full = world.data(64, 4096)
    out, sizes = torch.empty_like(full), [60, 4]
    assert (
        allocated_bytes(lambda: gather_ragged(full.split(sizes)[world.rank], 0, sizes, out=out))
        == 0
    )
    assert_same_bytes(out, full)
    if world.path != "staged":  # gloo's own all-gather allocates
        assert allocated_bytes(lambda: gather_unpad(world.shard(full, 0), 0, 64, out=out)) == 0


@on_ranks(2)
def test_a_wrong_buffer_on_one_rank(world):
    tell_peers(world)
    good = torch.zeros(8, 4, device=world.device)
    shard = world.data(4, 4)
    for mine, out, *parts in [
        (shard, good[:7], "out is float32[7, 4]", "the result is float32[8, 4]"),
        (shard, good.double(), "float64"),
        (shard, good[:1].expand(8, 4), "strides [0, 1]"),
        (shard, torch._neg_view(good[:1].expand(8, 4)), "strides [0, 1]"),
        (shard, zero_tensor(good), "out is a zero tensor", "clone()"),
        (good[1:5], good, "overlaps the input", "from row 4"),
    ]:
        mine, out = (mine, out) if world.rank else (shard, good)
        assert_says(common_error(gather_unpad, mine, 0, 8, out=out), *parts)
        assert not good.any()
    assert_says(error_of(gather_unpad, shard.requires_grad_(), 0, 8, out=good), "no_grad")
    assert_says(error_of(gather_unpad, shard, 0, 8, out=[], kind=TypeError), "got a list")
    assert_group_works(world)


@on_ranks(2)
def test_autograd_and_tools_see_the_write(world):
    out, weight = world.data(8), world.data(8).requires_grad_()
    loss = (out * weight).sum()
    with CommDebugMode() as mode:
        gather_unpad(world.data(4), 0, 8, out=out)
    assert mode.get_total_counts() == 1
    assert_says(error_of(loss.backward, kind=RuntimeError), "modified by an inplace operation")


@on_ranks(2)
def test_compiled(world):
    def function(shard, out):
        gather_unpad(shard, 1, out.size(1), out=out)
        return gather_ragged(shard, 1, return_sizes=True)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, size in enumerate((9, 12)):
        full = world.data(3, size)
        out = torch.zeros_like(full)
        with one_graph_after(step):
            result, sizes = compiled(world.shard(full, 1).contiguous(), out)
        assert_close((out, result), (full, full))
        assert sizes == [piece.size(1) for piece in chunks(full, 2, 1)]


@on_ranks(2, paths=("cuda",))
def test_in_a_cuda_graph(world):
    full = world.data(3, 7, 5)
    shard, out = world.shard(full, 1).clone(), torch.empty_like(full)
    gather_unpad(shard, 1, 7, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gather_unpad(shard, 1, 7, out=out)
    shard *= 2
    graph.replay()
    assert_same_bytes(out, full * 2)


@on_ranks(2)
def test_sizes_of_a_narrow_integer_type(world):
    full, sizes = world.data(400), np.array([200, 200], dtype=np.uint8)
    result, returned = gather_ragged(world.shard(full, 0), 0, sizes, return_sizes=True)
    assert_same_bytes(result, full)
    assert [type(size) for size in returned] == [int, int]
    assert_close(reduce_scatter_ragged(full, 0, sizes), world.shard(full, 0) * 2)
    assert_same_bytes(gather_unpad(world.shard(full[:255], 0), 0, np.uint8(255)), full[:255])
