"""The all-to-alls under torch.compile and torch.export."""

import pytest
import torch
from torch.testing import assert_close

from fused_gather import all_to_all_ragged, all_to_all_unpad
from tests.support.compiling import one_graph_after
from tests.support.world import on_ranks, token_exchange


def test_meta_tensors():
    op = torch.ops.fused_gather._all_to_all
    assert op(torch.empty(4, 5, device="meta"), 0, 7, 1, 3, [], [], False, "any").shape == (7, 3)


@on_ranks(2)
def test_opcheck(world):
    op = torch.ops.fused_gather._all_to_all.default
    shard = world.shard(world.data(2, 7, 5), 1).clone().requires_grad_()
    torch.library.opcheck(op, (shard, 1, 7, 2, 3 - world.rank, [], [], False, world.name))
    sent, received, *sizes = token_exchange(world, [[2, 3], [4, 2]], (0, 3))
    rows = len(received)
    torch.library.opcheck(op, (sent.requires_grad_(), 0, rows, 0, rows, *sizes, False, world.name))


@pytest.mark.slow
@pytest.mark.core
@on_ranks(3)
def test_one_graph_for_every_length(world):
    @torch.compile(dynamic=True, fullgraph=True)
    def compiled(shard, size):
        moved = all_to_all_unpad(shard.sin(), 1, size, 2).cumsum(1)
        return all_to_all_unpad(moved, 2, shard.size(2), 1, async_op=True)

    for step, (size, heads) in enumerate([(30, 14), (31, 15), (32, 10), (11, 11), (10, 40)]):
        full = world.data(2, size, heads).requires_grad_()
        shard = world.shard(full, 1).detach().contiguous().requires_grad_()
        with one_graph_after(step):
            actual = compiled(shard, size)
        expected = full.sin().cumsum(1)
        assert_close(actual, world.shard(expected, 1))
        (grad,) = torch.autograd.grad(expected.sum(), full)
        assert_close(torch.autograd.grad(actual.sum(), shard)[0], world.shard(grad, 1))


@pytest.mark.parametrize("given", [pytest.param(False, marks=pytest.mark.core), True])
@on_ranks(2)
def test_one_graph_for_every_routing(world, given):
    @torch.compile(dynamic=True, fullgraph=True)
    def compiled(tokens, send_sizes, recv_sizes):
        routed, sizes = all_to_all_ragged(tokens, 0, 0, send_sizes, recv_sizes, return_sizes=True)
        return routed, all_to_all_ragged(routed.sin(), 0, 0, sizes, send_sizes)

    # Equal sizes first: that must not become a guard.
    for step, counts in enumerate([[[5, 5], [5, 5]], [[2, 9], [4, 3]], [[7, 2], [70000, 2]]]):
        sent, received, send_sizes, recv_sizes = token_exchange(world, counts, (0, 3))
        with one_graph_after(step):
            routed, back = compiled(
                sent.requires_grad_(), send_sizes, recv_sizes if given else None
            )
        assert_close((routed, back), (received, sent.sin()))
        assert_close(torch.autograd.grad(back.sum(), sent)[0], sent.cos())


@pytest.mark.parametrize("strict", [False, True])
@on_ranks(2, paths=("staged", "cuda"))
def test_export_keeps_the_sizes_symbolic(world, strict):
    class Module(torch.nn.Module):
        def forward(self, shard, like, tokens, counts):
            routed = all_to_all_ragged(tokens, 0, 0, counts.tolist())
            return all_to_all_unpad(shard, 0, like.size(0), 1), routed

    def case(size, counts):
        full = world.data(size, 5)
        sent, received, sizes, _ = token_exchange(world, counts, (0, 3))
        inputs = world.shard(full, 0).clone(), full, sent, torch.tensor(sizes)
        return inputs, (world.shard(full, 1), received)

    shapes = [*[{0: torch.export.Dim.DYNAMIC}] * 3, None]
    example, _ = case(9, [[2, 4], [3, 5]])
    program = torch.export.export(Module(), example, dynamic_shapes=shapes, strict=strict)
    for module in (program.module(), program.run_decompositions().module()):
        for inputs, expected in (case(12, [[0, 3], [0, 9]]), case(7, [[6, 1], [2, 0]])):
            assert_close(module(*inputs), expected)
