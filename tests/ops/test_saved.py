"""What users store: exported programs, and results."""

import io
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import fused_gather
from tests.support.errors import assert_says, error_of
from tests.support.world import on_ranks

SAVED = Path(__file__).parent / "saved"


@pytest.mark.core
@pytest.mark.parametrize("kind", ["plain", "lowered-direct", "lowered-staged"])
@on_ranks(2, paths=("direct", "staged"))
def test_programs_of_format_1(world, kind):
    """saved/save.py has their source."""
    module = torch.export.load(SAVED / "format-1" / f"{kind}-{world.rank}.pt2").module()
    ragged = world.data(7, 3)
    for size in (9, 12):
        x = world.data(2, size, 4)
        expected = (
            *(x * 2, x[:1], world.shard(x * 3, 1), world.shard(torch.maximum(x, x * 2), 1)),
            *((x * 2).split([1, 3], 2)[world.rank], ragged, ragged),
        )
        assert_close(module(x, ragged.split([2, 5])[world.rank]), expected)


@on_ranks(2)
def test_a_program_from_another_rank_is_refused(world):
    class Module(torch.nn.Module):
        def forward(self, x):
            return fused_gather.reduce_scatter_unpad(x, 0)

    x, saved = world.data(7, 4), io.BytesIO()
    torch.export.save(torch.export.export(Module(), (x,)).run_decompositions(), saved)
    everyone = [None, None]
    torch.distributed.all_gather_object(everyone, saved.getvalue())
    peers = torch.export.load(io.BytesIO(everyone[1 - world.rank])).module()
    assert_says(error_of(peers, x), "rank 1 expects 4 rows" if world.rank else "expects 3 rows")


@pytest.mark.core
@on_ranks(2, paths=("staged", "cuda"))
def test_saving_a_result_that_was_never_waited_for(world):
    fused_gather.enable()
    full = world.data(2, 7, 5)
    shard, sharded = world.shard(full, 1), world.distribute(full, Shard(1))
    saved = io.BytesIO()
    results = [
        fused_gather.gather_unpad(shard, 1, 7, async_op=True),
        fused_gather.all_to_all_unpad(shard, 1, 7, 2, async_op=True),
        sharded.redistribute(placements=[Replicate()], async_op=True).to_local(),
    ]
    torch.save(results, saved)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    assert_close([result * 1 for result in loaded], [full, world.shard(full, 2), full])
