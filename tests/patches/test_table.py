"""Each patch is needed on just the versions that the table names, and documented."""

import contextlib
import os
import re
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import fused_gather
from fused_gather import _patches
from fused_gather._ops import anchors
from fused_gather._patches.changes import SwapCode, Wrap
from tests.patches.scenarios import compiler, dtensor
from tests.patches.scenarios.failures import FAILURES
from tests.support import world as worlds
from tests.support.programs import ROOT
from tests.support.world import World, on_ranks

pytestmark = pytest.mark.core


def scenario_of(patch):
    return getattr(compiler, patch.test, None) or getattr(dtensor, patch.test)


def patches_for(num_ranks):
    return pytest.mark.parametrize(
        "index",
        [
            pytest.param(index, id=patch.test)
            for index, patch in enumerate(_patches.PATCHES)
            if getattr(scenario_of(patch), "num_ranks", None) == num_ranks
        ],
    )


def run(world, patch, left_out=None):
    with (
        mock.patch.object(_patches, "PATCHES", [p for p in _patches.PATCHES if p is not left_out]),
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, world.environment, TORCHINDUCTOR_CACHE_DIR=cache),
    ):
        try:
            if scenario_of(patch) in vars(dtensor).values():
                is_option = patch.feature in ("keep_sharded", "exchange_sizes")
                fused_gather.enable(**{patch.feature: True} if is_option else {})
            scenario_of(patch)(world)
        finally:
            anchors.nodes.clear()
            fused_gather.disable()
            torch.compiler.reset()


def check(world, index):
    patch = _patches.PATCHES[index]
    if patch.is_needed:  # first, in case torch keeps the function that it has once called
        with pytest.raises((Exception, pytest.fail.Exception)) as failure:
            run(world, patch, left_out=patch)
        last = failure.traceback[-1]
        found = f"{failure.typename}: {failure.value}\nat {str(last.statement).strip()}"
        assert re.search(FAILURES[patch.test], found, re.DOTALL), found
    run(world, patch)


@contextlib.contextmanager
def last_fake_rank(num_ranks):
    dist.init_process_group("fake", store=FakeStore(), rank=num_ranks - 1, world_size=num_ranks)
    try:
        yield World(num_ranks, "staged")
    finally:
        worlds._mesh.cache_clear()
        dist.destroy_process_group()


@pytest.mark.slow
@patches_for(None)
def test_it_fails_without_the_patch(index):
    with last_fake_rank(getattr(scenario_of(_patches.PATCHES[index]), "fake_ranks", 2)) as world:
        check(world, index)


@pytest.mark.slow
@patches_for(2)
@on_ranks(2, paths=("staged",))
def test_two_ranks_fail_without_the_patch(world, index):
    check(world, index)


@pytest.mark.slow
@patches_for("2 on the stand-in")
@on_ranks(2, paths=("stand-in",))
def test_a_gpu_fails_without_the_patch(world, index):
    for patch in [each for each in _patches._applied if each.feature == "gpu_call"]:
        _patches._applied.remove(patch)  # disable() keeps these
        patch.change.undo()
    check(world, index)


def test_how_many_there_are():
    """On the newest torch. Older ones have faults of their own."""
    wraps = [p for p in _patches.PATCHES if isinstance(p.change, Wrap) and p.before is None]
    assert sum(patch.feature in ("compile", "freezing") for patch in wraps) <= 7
    assert sum(patch.feature in ("compile", "enable", "keep_sharded") for patch in wraps) <= 24
    assert sum(isinstance(patch.change, SwapCode) for patch in wraps) <= 2
    features = [patch.feature for patch in _patches.PATCHES if patch.before is None]
    assert sum(each in ("compile", "enable", "keep_sharded") for each in features) <= 30
    assert len(features) <= 40


def test_the_manual_lists_each():
    def versions(patch):
        start = "Before" if patch.since == (2, 11) else "From {}.{}, before".format(*patch.since)
        return "All" if patch.before is None else "{} {}.{}".format(start, *patch.before)

    lines = re.findall(
        r"^\| `([^|]+)` \| (\w[^|]*) \| `(\w+)` \|", (ROOT / "docs/patches.md").read_text(), re.M
    )
    rows = [(name, *rest) for names, *rest in lines for name in names.split("`, `")]
    assert rows == [(p.change.name, versions(p), p.test) for p in _patches.PATCHES]
