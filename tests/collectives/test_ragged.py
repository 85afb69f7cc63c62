"""Collectives with any length per rank."""

import functools
import itertools
import random

import pytest
import torch
from torch.testing import assert_close

from fused_gather import gather_ragged, reduce_scatter_ragged
from tests.support.compiling import Recorder, calls, one_graph_after
from tests.support.errors import assert_group_works, assert_says, common_error
from tests.support.transports import allocated_bytes
from tests.support.world import assert_same_bytes, on_ranks, terms


def check_both_directions(world, shape, dim, sizes, dtype=torch.float32):
    shape = list(shape)
    shape[dim] = sum(sizes)
    full = world.data(*shape, dtype=dtype)
    shard = full.split(sizes, dim)[world.rank]
    for result in (gather_ragged(shard, dim, sizes), gather_ragged(shard.contiguous(), dim)):
        assert_same_bytes(result, full)
        assert result.is_contiguous()
    inputs = terms(world, *shape, dtype=dtype)
    result = reduce_scatter_ragged(inputs[world.rank], dim, sizes)
    assert_close(result, sum(inputs).split(sizes, dim)[world.rank], atol=0, rtol=0)
    assert result.is_contiguous()


@pytest.mark.core
@on_ranks(1, 2, 3)
def test_small_sizes_with_zeros(world):
    for sizes, dim in itertools.product(
        itertools.product([0, 2, 3], repeat=world.size), (0, 1, -1)
    ):
        check_both_directions(world, (2, 3, 4), dim, list(sizes))


@on_ranks(3)
def test_skewed_sizes(world):
    splits = [[0, 1501, 0], [1501, 0, 0], [3, 0, 1200], [1, 1301, 90], [500, 520, 480]]
    for sizes, (shape, dim) in itertools.product(
        splits, [((0, 256), 0), ((3, 0, 67), 1), ((0, 251), 0)]
    ):
        for dtype in (torch.bfloat16, torch.complex64):
            check_both_directions(world, shape, dim, sizes, dtype)


@on_ranks(4)
def test_random_sizes(world):
    generator = random.Random(0)
    for _ in range(40):
        shape = generator.choices([1, 2, 7, 16], k=3)
        sizes = generator.choices([0, 1, 5, 64, 900], k=4)
        check_both_directions(world, shape, generator.randrange(3), sizes, torch.int32)


@on_ranks(4)
def test_skew_does_not_multiply_memory(world):
    full = world.data(2, 4096, 64)
    for sizes, outputs in [([0, 0, 4096, 0], 1), ([10, 0, 4000, 86], 2)]:
        shard = full.split(sizes, 1)[world.rank].contiguous()
        gather_ragged(shard, 1, sizes)
        allocated = allocated_bytes(functools.partial(gather_ragged, shard, 1, sizes))
        assert full.nbytes <= allocated < (outputs + 0.01) * full.nbytes, allocated


@pytest.mark.slow
@on_ranks(3)
def test_new_sizes_do_not_recompile(world):
    def function(shard, sizes):
        return reduce_scatter_ragged(gather_ragged(shard, 1, sizes).sin(), 1, sizes)

    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    # The first sizes are equal on purpose: that must not become a guard.
    for step, sizes in enumerate([[5, 5, 5], [2, 9, 3], [4, 4, 4], [70000, 2, 2], [3, 2, 7]]):
        full = world.data(2, sum(sizes), 3)
        shard = full.split(sizes, 1)[world.rank].contiguous().requires_grad_()
        with one_graph_after(step):
            result = compiled(shard, sizes)
        assert_close(result, 3 * shard.sin())
        assert_close(torch.autograd.grad(result.sum(), shard)[0], 3 * shard.cos())
    for sizes in ([0, 4, 1], [1, 0, 0]):
        shard = world.data(2, sum(sizes), 3).split(sizes, 1)[world.rank].contiguous()
        assert_close(compiled(shard, sizes), 3 * shard.sin())


@on_ranks(2)
def test_the_traced_length_is_the_sum_of_sizes(world):
    recorder = Recorder()
    compiled = torch.compile(gather_ragged, backend=recorder, dynamic=True, fullgraph=True)
    compiled(world.data([5, 9][world.rank], 3), 0, [5, 9])
    (node,) = calls(recorder.dynamo[0], "fused_gather")
    first, second = (size.meta["example_value"] for size in node.args[3])
    assert node.meta["example_value"].size(0).node.expr == (first + second).node.expr


@on_ranks(2)
def test_exchanged_sizes_are_unbacked_under_compile(world):
    compiled = torch.compile(lambda x: gather_ragged(x, 0) * 2, dynamic=True, fullgraph=True)
    for step, sizes in enumerate([[5, 2], [5, 9], [2, 2]]):
        full = world.data(sum(sizes), 3)
        shard = full.split(sizes)[world.rank].clone().requires_grad_()
        with one_graph_after(step):
            result = compiled(shard)
        assert_close(result, full * 2)
        assert_close(torch.autograd.grad(result, shard, full)[0], shard * 4)


@pytest.mark.core
@on_ranks(2)
def test_the_size_exchange_compares_all_but_the_length(world):
    x = world.data(2, 3)
    for calls_, expected in [
        ([(torch.tensor([1, 2]), "sum"), (torch.tensor([]), "sum")], ["int64[2]", "float32[0]"]),
        ([(x, "sum"), (world.data(2, 4), "sum")], ["float32[2, 3]", "float32[2, 4]"]),
        ([(x, "sum"), (x, "slice")], ["rank 1: gather", "grad='slice'"]),
    ]:
        shard, grad = calls_[world.rank]
        message = common_error(gather_ragged, shard.to(world.device), 0, grad=grad)
        assert_says(message, *expected, "Only the length along dim may differ")
        assert_group_works(world)
