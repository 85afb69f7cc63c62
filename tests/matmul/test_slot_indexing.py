"""A pack or an unpack of long rows, within the kernel beside it. An eager peer checks the wire."""

import contextlib

import pytest
import torch
from torch.nn.functional import silu
from torch.testing import assert_close

from fused_gather import gather_unpad, reduce_scatter_unpad
from tests.support.compiling import one_graph_after, vectorized
from tests.support.world import on_ranks

WIDE, NARROW = 256, 64


def copies_in(function, *arguments):
    with torch.profiler.profile() as profile:
        function(*arguments)
    names = [event.name.removeprefix("fused_gather::") for event in profile.events()]
    return sorted(name for name in names if name.startswith(("_pack", "_unpack")))


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize(
    ("lines", "kernels"), [((3,), vectorized), ((2, 3), contextlib.nullcontext)]
)
@on_ranks(4, paths=("staged", "cuda"))
def test_a_pack(world, lines, kernels):
    def function(x):
        return reduce_scatter_unpad(x.cos(), len(lines))

    compiled = function if world.rank == 1 else torch.compile(function, fullgraph=True)
    # The last shard is short, full and short again; then it is empty, after a short one.
    for step, size in enumerate((15, 16, 30, 5)):
        terms = [world.data(*lines, size, NARROW, seed=rank) for rank in range(4)]
        torch._dynamo.maybe_mark_dynamic(own := terms[world.rank], len(lines))
        with kernels(), one_graph_after(step in (1, 2)):
            result = compiled(own)
        assert_close(result, world.shard(sum(map(torch.cos, terms)), len(lines)))
        assert step > 0 or copies_in(compiled, own) == []


@pytest.mark.slow
@pytest.mark.core
@on_ranks(3, paths=("staged", "cuda"))
def test_a_training_step(world):
    """The backward graph takes no guard, and a rank's own says little of its peers' rows."""
    up, down = (world.data(*shape) / 16 for shape in [(WIDE, NARROW), (NARROW, WIDE)])

    def function(shard, size, up, down):
        return reduce_scatter_unpad(silu(gather_unpad(shard, 1, size) @ up) @ down, 1)

    def step(function, size):
        shard = world.shard(world.data(3, size, WIDE), 1).contiguous().clone()
        torch._dynamo.maybe_mark_dynamic(shard, 1)
        leaves = [each.requires_grad_() for each in (shard, up, down)]
        result = function(shard, size, up, down)
        return result, *torch.autograd.grad(result.square().sum(), leaves)

    compiled = function if world.rank == 1 else torch.compile(function, fullgraph=True)
    for size in (100, 17, 30, 19, 4):
        for ours, theirs in zip(step(compiled, size), step(function, size), strict=True):
            assert_close(ours, theirs, atol=1e-3, rtol=1e-4)
    # The one that is left is kept for the backward pass.
    assert copies_in(step, compiled, 17) == ([] if world.rank == 1 else ["_unpack"])
