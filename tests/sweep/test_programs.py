"""A seeded slice of the random programs of programs.py."""

import pytest

from tests.support.world import on_ranks
from tests.sweep.programs import check_seeds


@pytest.mark.core
@on_ranks(2, slow=(3, 4), paths=("staged",))
def test_eager(world):
    check_seeds(range(100 * world.size, 100 * world.size + 120 // world.size), compiled=False)


@pytest.mark.slow
@on_ranks(2, 3, 4, paths=("staged",))
def test_compiled(world):
    seeds = range(100 * world.size, 100 * world.size + {2: 3, 3: 2, 4: 2}[world.size])
    assert check_seeds(seeds, compiled=True) == len(seeds)
