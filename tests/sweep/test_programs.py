"""A seeded slice of the random programs of programs.py."""

import pytest

from tests.support.world import on_ranks
from tests.sweep.programs import check_seeds


@pytest.mark.core
@on_ranks(2, 3, 4, paths=("staged",))
def test_eager(world):
    check_seeds(range(100 * world.size, 100 * world.size + 120 // world.size), compiled=False)


@on_ranks(2, 3, 4, paths=("staged",))
def test_compiled(world):
    check_seeds(range(100 * world.size, 100 * world.size + 8 // world.size), compiled=True)
