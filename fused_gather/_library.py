"""Finds the extension that fits this torch, builds it if there is none, and loads it."""

import importlib.util
import os
import shutil
import sys
import time
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from fused_gather import _build

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


def _say(message: str) -> None:
    print(f"fused_gather: {message}", file=sys.stderr, flush=True)


def _cache_dir() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "fused_gather", _build.build_key())


def _find_built(cuda: bool) -> Path | None:
    prebuilt = _build.PACKAGE_DIR / "_prebuilt" / _build.build_key()
    name = _build.library_name(cuda)
    candidates = [prebuilt / name, _cache_dir() / name]
    if name == "cuda.so":
        # Whoever installed it chose the architectures, and nobody asks for others now.
        candidates += sorted(prebuilt.glob("cuda-*.so"))
    return next((path for path in candidates if path.exists()), None)


def _build_in_cache(nvcc: str | None) -> Path:
    target = _cache_dir() / _build.library_name(cuda=nvcc is not None)
    lock = FileLock(target.parent / "lock")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        _say(f"waiting for another process to build {target}")
        lock.acquire()
    except OSError as error:
        raise _build.BuildError(
            f"fused_gather cannot write to {target.parent} ({error}); "
            "set XDG_CACHE_HOME to a folder that it can write to"
        ) from None
    try:
        if not target.exists():
            for interrupted in target.parent.glob("build-*"):
                shutil.rmtree(interrupted, ignore_errors=True)
            kind = f"with {nvcc}" if nvcc else "for the CPU only"
            if torch.version.cuda and not nvcc:
                kind += f" (found no nvcc for CUDA {torch.version.cuda})"
            _say(f"building once for torch {torch.__version__}, {kind}, into {target.parent}")
            start = time.monotonic()
            _build.build(target, nvcc)
            _say(f"built in {time.monotonic() - start:.0f} s")
    finally:
        lock.release()
    return target


def _locate() -> Path:
    if TORCH_VERSION < (2, 11) or not dist.is_available():
        raise ImportError(
            "fused_gather needs torch 2.11 or newer, with torch.distributed, "
            f"but found {torch.__version__}; run `pip install --upgrade torch`"
        )
    if path := _find_built(cuda=True):
        return path
    nvcc = _build.find_nvcc()
    return (None if nvcc else _find_built(cuda=False)) or _build_in_cache(nvcc)


def _load(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("fused_gather._C", path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise ImportError(f"{error}; delete {path} and import fused_gather again") from None
    spec.loader.exec_module(module)
    return module


path = _locate()
native = _load(path)
