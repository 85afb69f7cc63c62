"""The README's install in an empty venv, on a machine whose own nvcc is hidden."""

import os
import subprocess
import sys

import pytest

from tests.support.programs import commit_a_copy, output_of

pytestmark = pytest.mark.slow


class Venv:
    def __init__(self, folder):
        self.folder, self.url = folder, f"git+file://{commit_a_copy(folder / 'checkout')}"
        output_of(sys.executable, "-m", "venv", folder / "venv")
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTHONPATH", "CUDA", "TORCH_CUDA"))
        }
        self.environment = inherited | {
            "PATH": f"{folder}/venv/bin:/usr/bin:/bin",
            "XDG_CACHE_HOME": str(folder / "cache"),
        }

    def run(self, *command, **environment):
        return output_of(*command, cwd=self.folder, env=self.environment | environment)

    def info(self, **environment):
        lines = self.run("python", "-m", "fused_gather", "info", **environment).splitlines()
        return {name: value.strip() for name, _, value in (x.partition(":") for x in lines)}


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    venv = Venv(tmp_path_factory.mktemp("plain"))
    venv.run("pip", "install", "--no-compile", "torch==2.13.0")
    venv.run("pip", "install", venv.url)
    yield venv
    subprocess.run(["rm", "-r", venv.folder], check=True)  # gigabytes


def test_the_demo_runs(venv):
    assert "[batch, 4, s, 8]" in venv.run("python", "-m", "fused_gather", "demo")


def test_an_nvcc_that_fails_is_tried_once_and_named(venv):
    nvcc = venv.folder / "nvcc"
    nvcc.write_text(f'#!/bin/sh\necho "$1" >>{nvcc}.calls\necho release 13.0\n[ "$1" = --version ]')
    nvcc.chmod(0o755)
    assert f"none ({nvcc} could not build it" in venv.info(CUDACXX=nvcc)["CUDA architectures"]
    nvcc.with_suffix(".calls").unlink()
    venv.info(CUDACXX=nvcc)
    assert set(nvcc.with_suffix(".calls").read_text().split()) == {"--version"}


def test_the_extra_brings_an_nvcc_that_builds_the_kernel(venv):
    venv.run("pip", "install", f"fused-gather[nvcc] @ {venv.url}")
    info = venv.info(TORCH_CUDA_ARCH_LIST="native")
    assert info["nvcc"].startswith(str(venv.folder / "venv"))
    assert {"8.0", "9.0", "10.0"} < set(info["CUDA architectures"].split())
