"""A build cache that is damaged, or that several hosts share."""

import os
import subprocess
import sys

import pytest

from fused_gather._native import build, load
from tests.support.programs import ROOT


def test_a_truncated_library_is_built_again(tmp_path):
    copy = tmp_path / load.path.relative_to(load.path.parents[2])
    copy.parent.mkdir(parents=True)
    copy.write_bytes(load.path.read_bytes()[:100000])
    done = subprocess.run(
        [sys.executable, "-c", "import fused_gather"],
        cwd=ROOT,
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": "no-such-c++"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "building once" in done.stderr, done


def test_another_hosts_live_build_is_left_alone(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another host")
        live, stale = (tmp_path / (build._folder_prefix() + name) for name in ("live", "stale"))
    for folder in (live, stale, tmp_path / (build._folder_prefix() + "ours")):
        folder.mkdir()
    os.utime(stale, (0, 0))
    build.remove_interrupted_builds(tmp_path)
    assert list(tmp_path.iterdir()) == [live]
