"""Runs CMake to build the extension for the torch that is installed.

setup.py runs this file too, so it imports nothing from the package.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import torch

PACKAGE_DIR = Path(__file__).resolve().parents[1]
# A wheel carries the sources inside the package; a checkout has them beside it.
SOURCE_DIR = PACKAGE_DIR / "_src" if (PACKAGE_DIR / "_src").is_dir() else PACKAGE_DIR.parent


class BuildError(ImportError):
    """The extension could not be built."""


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@functools.cache
def build_key() -> str:
    """Names all that a library must match to load: c10d is outside torch's stable ABI."""
    sources = [SOURCE_DIR / "CMakeLists.txt", *sorted((SOURCE_DIR / "csrc").rglob("*"))]
    inputs = digest(
        torch.version.git_version,
        torch.version.cuda,
        torch.compiled_with_cxx11_abi(),
        sysconfig.get_config_var("SOABI"),
        [path.read_bytes() for path in sources if path.suffix in (".txt", ".h", ".cpp", ".cu")],
    )
    return f"torch-{torch.__version__}-{inputs}"


def library_name(cuda: bool) -> str:
    architectures = os.environ.get("TORCH_CUDA_ARCH_LIST")
    if cuda and architectures:
        return f"cuda-{digest(architectures)}.so"
    return "cuda.so" if cuda else "cpu.so"


def find_nvcc() -> str | None:
    """An nvcc of the same major version as torch's CUDA, if there is one."""
    if torch.version.cuda is None:
        return None
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [
        os.environ.get("CUDACXX"),
        *(f"{home}/bin/nvcc" for home in homes if home),
    ]
    major = torch.version.cuda.split(".")[0]
    # NVIDIA's wheels, which the `nvcc` extra brings, share one namespace package.
    wheels = importlib.util.find_spec("nvidia")
    from_wheels = [
        f"{folder}/cu{major}/bin/nvcc"
        for folder in (wheels and wheels.submodule_search_locations) or []
    ]
    for candidate in [*candidates, "nvcc", *from_wheels, "/usr/local/cuda/bin/nvcc"]:
        if nvcc := candidate and shutil.which(candidate):
            version = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
            release = re.search(r"release (\d+)\.", version)
            if release and release[1] == major:
                return nvcc
    return None


def _find_tool(name: str) -> str:
    # pip puts cmake and ninja beside the interpreter, which need not be on PATH.
    tool = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if tool is None:
        raise BuildError(f"fused_gather needs {name} to build; run `pip install {name}`")
    return tool


def _check_compiler() -> None:
    compiler = os.environ.get("CXX")
    candidates = shlex.split(compiler)[:1] if compiler else ["c++", "g++", "clang++"]
    if not any(shutil.which(candidate) for candidate in candidates):
        raise BuildError(
            f"fused_gather needs a C++20 compiler to build, but found no {' or '.join(candidates)}"
            "; install one (such as `apt install g++`) or set CXX to its path"
        )


def _python_include_dirs() -> list[str]:
    folders = [sysconfig.get_path("include")]
    if not Path(folders[0], "Python.h").exists():
        raise BuildError(
            f"fused_gather needs Python.h to build, but {folders[0]} has none; "
            "install Python's headers (such as `apt install python3-dev`)"
        )
    # Only for builds of torch that do not bundle pybind11's headers.
    pybind11 = importlib.util.find_spec("pybind11")
    if pybind11 and pybind11.origin:
        folders.append(str(Path(pybind11.origin).parent / "include"))
    return folders


def is_intact(library: Path) -> bool:
    """Whether the file ends with the digest of the rest. Loading a cut one would end in SIGBUS."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    size = hashlib.sha256().digest_size
    return hashlib.sha256(content[:-size]).digest() == content[-size:]


def _folder_prefix() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"build-{digest(socket.gethostname(), boot.exists() and boot.read_text())}-"


def remove_interrupted_builds(cache: Path) -> None:
    """For the holder of the cache's lock. On a shared file system that may bind this host alone, so
    another host's build counts as interrupted only after a day."""
    for folder in cache.glob("build-*"):
        with contextlib.suppress(OSError):
            is_old = time.time() - folder.stat().st_mtime > 24 * 3600
            if is_old or folder.name.startswith(_folder_prefix()):
                shutil.rmtree(folder)


def build(target: Path, nvcc: str | None) -> None:
    """Builds the library. `target` appears whole or not at all."""
    if sys.platform != "linux":
        raise BuildError(f"fused_gather runs on Linux only, not on {sys.platform}")
    _check_compiler()
    cmake = _find_tool("cmake")
    definitions = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": _find_tool("ninja"),
        "TORCH_DIR": Path(torch.__file__).parent,
        "TORCH_CXX11_ABI": int(torch.compiled_with_cxx11_abi()),
        "PYTHON_INCLUDE_DIRS": ";".join(_python_include_dirs()),
        "FUSED_GATHER_WERROR": os.environ.get("_FUSED_GATHER_WERROR", "OFF"),
    }
    if nvcc:
        definitions |= {
            "FUSED_GATHER_CUDA": "ON",
            "CMAKE_CUDA_COMPILER": nvcc,
            "TORCH_CUDA_ARCH_LIST": os.environ.get("TORCH_CUDA_ARCH_LIST", ""),
        }
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=_folder_prefix(), dir=target.parent, ignore_cleanup_errors=True
    ) as folder:
        configure = [cmake, "-GNinja", f"-S{SOURCE_DIR}", f"-B{folder}"]
        configure += [f"-D{name}={value}" for name, value in definitions.items()]
        for command in (configure, [cmake, "--build", folder]):
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode != 0:
                raise BuildError(
                    f"fused_gather failed to build for torch {torch.__version__}.\n"
                    f"$ {shlex.join(command)}\n{done.stdout}{done.stderr}"
                )
        library = Path(folder, "_C.so")
        content = library.read_bytes()
        library.write_bytes(content + hashlib.sha256(content).digest())  # the loader ignores it
        os.replace(library, target)
