"""A seeded slice of the random programs of programs.py, and the faults that others have shown."""

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import fused_gather
from tests.support.models import whole
from tests.support.world import on_ranks
from tests.sweep.programs import check_seeds


@pytest.mark.core
@on_ranks(2, slow=(3, 4), paths=("staged",))
def test_eager(world):
    check_seeds(range(100 * world.size, 100 * world.size + 120 // world.size), compiled=False)


@pytest.mark.core
@on_ranks(2, paths=("staged",))
def test_programs_that_stock_torch_plans_wrongly(world):
    """In inference mode, where composite ops reach DTensor whole."""
    fused_gather.enable()
    for rows, program in [
        (5, lambda x, y: y.expand_as(x) + 1),
        (5, lambda x, y: x.flatten(0, 1) * 2),
        (5, lambda x, y: y.view(-1).argmax(0)),
        (6, lambda x, y: y.sum().copy_(x.mean())),
        (6, lambda x, y: x.mean().copy_(y.sum()) + y.sum().add_(x.mean()).sub_(x.max())),
        (6, lambda x, y: torch.stack([y.sum(), x.mean(), x.max(), y.sum() + x.mean()])),
        (6, lambda x, y: torch.cat([y.sum(1), x.mean(0), x.amax(0)])),
        (6, lambda x, y: (x.mean() - y.sum()) * (x.max() + y.sum()) * (x.mean() * y.sum())),
    ]:
        with torch.inference_mode():
            inputs = world.data(rows, 3), world.data(rows, 3, seed=1)
            actual = program(*map(world.distribute, inputs, [Shard(0), Shard(1)]))
            assert_close(whole(actual), program(*inputs))


@pytest.mark.slow
@on_ranks(2, 3, 4, paths=("staged",))
def test_compiled(world):
    seeds = range(100 * world.size, 100 * world.size + {2: 3, 3: 2, 4: 2}[world.size])
    assert check_seeds(seeds, compiled=True) == len(seeds)


@pytest.mark.core
@on_ranks(2, 4, slow=(3,), paths=("staged",))
def test_eager_in_a_model(world):
    seeds = range(100 * world.size, 100 * world.size + 60)
    assert check_seeds(seeds, compiled=False, in_a_model=True) > 55


@pytest.mark.slow
@on_ranks(2, 4, paths=("staged",))
def test_compiled_in_a_model(world):
    seeds = range(100 * world.size, 100 * world.size + 2)
    assert check_seeds(seeds, compiled=True, in_a_model=True) == len(seeds)
