"""A seeded slice of `make sweep`, with the ops that were once wrong."""

import random

import pytest

from tests.support.programs import seed_of_the_commit
from tests.sweep.run import sweep

ONCE_WRONG = [
    *("any", "item", "masked.norm"),
    *("nn.functional.conv1d", "nn.functional.cosine_embedding_loss"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiled", "num_ranks", "size", "variant"),
    [
        (False, 4, 20, None),
        (False, 3, 20, "flattened"),
        (True, 2, 8, None),
        (False, 3, 40, "model"),
        (False, 4, 40, "model"),
        pytest.param(True, 2, 6, "model", marks=pytest.mark.core),
    ],
)
def test_each_op_is_right_or_refused(compiled, num_ranks, size, variant, capsys):
    # The commit's content, so that a rebase that changes nothing keeps its slice.
    seed = seed_of_the_commit()
    with capsys.disabled():
        print(f"\nSWEEP_SEED={seed}")

    def choose(names):
        return [*random.Random(f"{seed} {num_ranks}").sample(sorted(names), size), *ONCE_WRONG]

    found = list(sweep(choose, num_ranks, compiled, 1 if compiled else 2, variant))
    assert [each for each in found if each[1] in ("splits", "wrong", "raises")] == []
    assert sum(verdict == "right" for _, verdict, _ in found) > size / 2
