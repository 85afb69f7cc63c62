"""What may differ between ranks, or between calls, of one compiled function."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from fused_gather import gather_ragged, gather_unpad, reduce_scatter_unpad, take_shard
from tests.support.compiling import one_graph_after
from tests.support.ranks import Ranks
from tests.support.world import on_ranks


@pytest.mark.slow
@pytest.mark.parametrize("grad", ["slice", "sum"])
@on_ranks(3, paths=("staged", "cuda"))
def test_a_contrastive_loss_with_an_empty_rank(world, grad):
    def loss(a, b):
        logits = a @ b.T
        targets = torch.arange(logits.size(0), device=a.device)
        return cross_entropy(logits, targets) + cross_entropy(logits.T, targets)

    def sharded(a, b):
        return loss(gather_ragged(a, 0, grad=grad), gather_ragged(b, 0, grad=grad))

    fulls = [world.data(9, 6, seed=seed).requires_grad_() for seed in (0, 1)]
    mine = [full.detach().split([8, 0, 1])[world.rank].clone().requires_grad_() for full in fulls]
    actual = torch.autograd.grad(torch.compile(sharded, dynamic=True)(*mine), mine)
    expected = torch.autograd.grad(loss(*fulls) * (3 if grad == "sum" else 1), fulls)
    assert_close(actual, [each.split([8, 0, 1])[world.rank] for each in expected])


def _shrink_the_group(folder):
    def function(x, name):
        return gather_unpad(take_shard(x, 0, name), 0, 6, name), reduce_scatter_unpad(x, 0, name)

    compiled, rank = torch.compile(function, fullgraph=True, backend="aot_eager"), dist.get_rank()
    x = torch.arange(6.0)
    assert_close(compiled(x, "0"), (x, x.chunk(3)[rank] * 3))
    dist.barrier()
    dist.destroy_process_group()
    if rank < 2:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        assert_close(compiled(x, "0"), (x, x.chunk(2)[rank] * 2))


def test_a_group_made_again_with_fewer_ranks(tmp_path):
    with Ranks(3) as ranks:
        ranks.run(_shrink_the_group, {"folder": tmp_path}, {"FUSED_GATHER_TRANSPORT": "staged"})


def _trace_for_many_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=40)

    def function(x, sizes):
        return gather_ragged(x, 0, sizes).sin(), gather_ragged(x, 0).sin()

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for step, first in enumerate((3, 50)):
        x, sizes = torch.ones(first, 200, requires_grad=True), list(range(first, first + 40))
        with one_graph_after(step):
            given, exchanged = compiled(x, sizes)
        assert (len(given), len(exchanged)) == (sum(sizes), 40 * first)
        assert torch.autograd.grad(given.sum() + exchanged.sum(), x)[0].shape == x.shape


@pytest.mark.slow
def test_sizes_of_many_ranks():
    with Ranks(1) as ranks:
        ranks.run(_trace_for_many_ranks, environment={"FUSED_GATHER_TRANSPORT": "staged"})
