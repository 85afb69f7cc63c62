"""The README's install in an empty venv, on a machine whose own nvcc is hidden."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.programs import commit_a_copy, output_of

pytestmark = pytest.mark.slow


class Venv:
    def __init__(self, folder):
        self.folder, self.checkout = folder, commit_a_copy(folder / "checkout")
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


@pytest.fixture
def venv(tmp_path):
    yield Venv(tmp_path)
    subprocess.run(["rm", "-r", tmp_path], check=True)  # gigabytes


def test_the_demo_runs(venv):
    """On a CPU build, of a version between the two that CI otherwise has."""
    install = "pip install --no-compile torch==2.13.0+cpu"
    venv.run("sh", "-c", f"{install} || {install} --index-url https://download.pytorch.org/whl/cpu")
    venv.run("pip", "install", f"git+file://{venv.checkout}")
    assert "[batch, 4, s, 8]" in venv.run("python", "-m", "fused_gather", "demo")


@pytest.mark.skipif(not str(torch.version.cuda).startswith("13."), reason="needs torch for CUDA 13")
def test_the_extra_brings_an_nvcc_that_builds_the_kernel(venv):
    # uv links this environment's torch from its cache, where pip would copy gigabytes.
    uv = sys.executable, "-m", "uv", "pip", "install", "--python", venv.folder / "venv"
    output_of(*uv, f"torch=={torch.__version__.partition('+')[0]}")
    venv.run("pip", "install", f"{venv.checkout}[nvcc]")
    info = venv.info(TORCH_CUDA_ARCH_LIST="native")
    assert info["nvcc"].startswith(str(venv.folder / "venv"))
    assert {"8.0", "9.0", "10.0"} < set(info["CUDA architectures"].split())
