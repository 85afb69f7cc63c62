"""pip installs, used outside the checkout beside the torch that runs these tests."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from fused_gather._native import load
from tests.support.programs import commit_a_copy, output_of

pytestmark = pytest.mark.slow
USE = """
import torch, torch.distributed as dist, fused_gather
assert "site" in fused_gather.__file__
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(fused_gather.gather_unpad(torch.arange(3), 0, 3).tolist())
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return commit_a_copy(tmp_path_factory.mktemp("source") / "checkout")


@pytest.fixture(scope="module")
def distributions(source, tmp_path_factory):
    """An sdist, and a wheel built from it in isolation, so without torch."""
    folder = tmp_path_factory.mktemp("dist")
    output_of(sys.executable, "-m", "build", "--outdir", folder, source, env=clean_environment())
    return {path.suffix: path for path in folder.iterdir()}


def clean_environment(**extra):
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | extra


class Installation:
    def __init__(self, folder, requirement, *options, **environment):
        self.folder = folder
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "site"]
        output_of(*pip, *options, requirement, env=clean_environment(**environment))

    def start(self, *arguments, **environment):
        paths = {
            "PYTHONPATH": str(self.folder / "site"),
            "XDG_CACHE_HOME": str(self.folder / "cache"),
        }
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=clean_environment(**paths | environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def output(self, *arguments, **environment):
        return self.start(*arguments, **environment).communicate()[0]


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a torch that would use nvcc")
def test_a_wheel_builds_on_first_import(distributions, tmp_path):
    assert distributions[".whl"].name.endswith("py3-none-any.whl")
    installed = Installation(tmp_path, distributions[".whl"])
    assert (tmp_path / "site/fused_gather/py.typed").exists()
    failure = installed.output("-c", USE, CXX="no-such-c++")
    assert "needs a C++20 compiler to build, but found no no-such-c++" in failure

    nvcc = tmp_path / "nvcc"  # it fails, and so the library is built without the kernel
    version = f"release {torch.version.cuda}"
    nvcc.write_text(f'#!/bin/sh\necho "$1" >>{nvcc}.calls\necho {version}\n[ "$1" = --version ]')
    nvcc.chmod(0o755)
    interrupted = installed.start("-c", USE, CUDACXX=str(nvcc))
    while not list(tmp_path.glob("cache/*/*/build-*/build.ninja")):
        assert interrupted.poll() is None, interrupted.stdout.read()
        time.sleep(0.1)
    os.killpg(interrupted.pid, signal.SIGKILL)
    assert f"building once for torch {torch.__version__}" in interrupted.communicate()[0]

    ranks = [installed.start("-c", USE, CUDACXX=str(nvcc)) for _ in range(3)]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert all(output.endswith("[0, 1, 2]\n") for output in outputs), outputs
    assert sum("building once" in output for output in outputs) == 1
    assert not list(tmp_path.glob("cache/*/*/build-*"))

    nvcc.with_suffix(".calls").unlink()
    info = installed.output("-m", "fused_gather", "info", CUDACXX=str(nvcc))
    assert f"none ({nvcc} could not build it" in info and "building" not in info
    assert set(nvcc.with_suffix(".calls").read_text().split()) == {"--version"}


@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_an_sdist_and_a_git_url_ship_the_same_sources(kind, source, distributions, tmp_path):
    requirement = f"git+file://{source}" if kind == "git" else distributions[".gz"]
    installed = Installation(tmp_path, requirement)
    # The cache is keyed on the sources, so it serves this copy only if that is whole.
    cache = str(load.path.parents[2])
    assert installed.output("-c", USE, XDG_CACHE_HOME=cache).endswith("[0, 1, 2]\n")
    assert str(load.path) in installed.output("-m", "fused_gather", "info", XDG_CACHE_HOME=cache)


def test_a_library_built_ahead_serves_its_own_torch_only(distributions, tmp_path):
    installed = Installation(
        tmp_path, distributions[".gz"], "--no-build-isolation", TORCH_CUDA_ARCH_LIST="8.6;Hopper"
    )
    assert list(Path(tmp_path, "site/fused_gather/_prebuilt").glob("*/*.so"))
    assert installed.output("-c", USE, CXX="no-such-c++", TORCH_CUDA_ARCH_LIST="").endswith(
        "[0, 1, 2]\n"
    )
    expected = "8.6 9.0+PTX" if load.native.cuda_architectures else "none"
    info = installed.output("-m", "fused_gather", "info", TORCH_CUDA_ARCH_LIST="")
    assert f"CUDA architectures: {expected}" in info
    other_torch = "import torch; torch.version.git_version = 'other'; import fused_gather"
    assert "building once" in installed.output("-c", other_torch, CXX="no-such-c++")
