"""Builds driver.cpp, and makes the environment in which a new process finds it as its GPU."""

import functools
import os
import re
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

from fused_gather._native import build

SOURCE = Path(__file__).with_name("driver.cpp")
# cuDNN's own library can tell its version and its errors without a GPU.
_CALL = r"\b(?:__cuda|cuda|cu|cublas|cudnn(?!Get\w*(?:Version|String)))[A-Z]\w*"


def can_build() -> bool:
    return build.find_nvcc() is not None


def _calls() -> set[str]:
    """The functions of NVIDIA's libraries that torch and Triton call."""
    import triton

    libraries = Path(torch.__file__).with_name("lib").glob("*.so")
    text = subprocess.check_output(["nm", "-Du", *libraries], text=True)
    for path in Path(triton.__file__).with_name("backends").glob("nvidia/driver.*"):
        text += " ".join(re.findall(r"\bcu[A-Z]\w*", path.read_text()))
    return set(re.findall(_CALL, text))


def _build(library: Path) -> None:
    rest, partial = library.with_name("rest.c"), library.with_name("partial.so")
    rest.write_text("".join(f"__attribute__((weak)) int {n}() {{ return 0; }}\n" for n in _calls()))
    options = "-shared -cudart=none -O2 -Xcompiler=-fPIC,-Wall,-Wextra,-Werror -ldl"
    command = [str(build.find_nvcc()), *options.split(), f"-Xlinker=-soname={library.name}"]
    subprocess.run([*command, SOURCE, rest, "-o", partial], check=True)
    library.with_name("libcuda.so").symlink_to(library.name)
    partial.rename(library)


@functools.cache
def environment() -> dict[str, str]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    key = build.digest(SOURCE.read_bytes(), Path(__file__).read_bytes(), torch.__version__)
    folder = cache / "fused_gather" / f"stand-in-{key}"
    library = folder / "libcuda.so.1"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not library.exists():
            _build(library)
    return {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        # Our extension holds a runtime of its own. This links one that calls the stand-in instead.
        "LDFLAGS": f"-Wl,--no-as-needed {library}",
        "XDG_CACHE_HOME": str(folder),
    }
