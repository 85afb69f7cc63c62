"""Finds the extension that fits this torch, builds it if there is none, and loads it."""

import contextlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from fused_gather._native import build
from fused_gather._torch import TORCH_VERSION


def _say(message: str) -> None:
    print(f"fused_gather: {message}", file=sys.stderr, flush=True)


def _cache_dir() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "fused_gather", build.build_key())


def _find_built(cuda: bool) -> Path | None:
    prebuilt = build.PACKAGE_DIR / "_prebuilt" / build.build_key()
    name = build.library_name(cuda)
    candidates = [prebuilt / name, _cache_dir() / name]
    if name == "cuda.so":
        # Whoever installed it chose the architectures, and nobody asks for others now.
        candidates += sorted(prebuilt.glob("cuda-*.so"))
    return next((path for path in candidates if build.is_intact(path)), None)


@contextlib.contextmanager
def _locked_cache() -> Iterator[None]:
    cache = _cache_dir()
    lock = FileLock(cache / "lock")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        _say(f"waiting for another process to build into {cache}")
        lock.acquire()
    except OSError as error:
        raise build.BuildError(
            f"fused_gather cannot write to {cache} ({error}); "
            "set XDG_CACHE_HOME to a folder that it can write to"
        ) from None
    try:
        yield
    finally:
        lock.release()


def _build_once(nvcc: str | None) -> Path:
    target = _cache_dir() / build.library_name(cuda=nvcc is not None)
    if not build.is_intact(target):
        build.remove_interrupted_builds(target.parent)
        kind = f"with {nvcc}" if nvcc else "without the CUDA kernel"
        _say(f"building once for torch {torch.__version__}, {kind}, into {target.parent}")
        start = time.monotonic()
        build.build(target, nvcc)
        _say(f"built in {time.monotonic() - start:.0f} s")
    return target


def _failure_log(nvcc: str) -> Path:
    """Exists once this nvcc has failed, so that later imports do not try it again."""
    attempt = build.digest(nvcc, os.stat(nvcc).st_mtime, build.library_name(cuda=True))
    return _cache_dir() / f"cuda-{attempt}.log"


def _build_in_cache(nvcc: str | None) -> Path:
    with _locked_cache():
        if nvcc is None or _failure_log(nvcc).exists():
            return _build_once(None)
        try:
            return _build_once(nvcc)
        except build.BuildError as error:
            # If this fails too, the fault was not nvcc's, and nothing is held against it.
            library = _build_once(None)
            _failure_log(nvcc).write_text(str(error))
            _say(f"{nvcc} failed; see {_failure_log(nvcc)}")
            return library


def _explain_missing_kernel(nvcc: str | None) -> str:
    if torch.version.cuda is None:
        return "this torch is not built for CUDA, and the kernel needs one that is"
    if nvcc:
        return (
            f"{nvcc} could not build it; mend what {_failure_log(nvcc)} says, "
            "then delete that file to try again"
        )
    return (
        f"found no nvcc for CUDA {torch.version.cuda}; put one on PATH or set CUDA_HOME, or for "
        "CUDA 13 install fused_gather again with its extra, as in `pip install '.[nvcc]'`"
    )


def _locate() -> tuple[Path, str]:
    """The library, and why it has no CUDA kernel if it has none."""
    if TORCH_VERSION < (2, 11) or not dist.is_available():
        raise ImportError(
            "fused_gather needs torch 2.11 or newer, with torch.distributed, "
            f"but found {torch.__version__}; run `pip install --upgrade torch`"
        )
    if path := _find_built(cuda=True):
        return path, ""
    nvcc = build.find_nvcc()
    should_try = nvcc is not None and not _failure_log(nvcc).exists()
    path = (None if should_try else _find_built(cuda=False)) or _build_in_cache(nvcc)
    has_kernel = path.name != build.library_name(cuda=False)
    return path, "" if has_kernel else _explain_missing_kernel(nvcc)


def _load(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("fused_gather._C", path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise ImportError(f"{error}; delete {path} and import fused_gather again") from None
    spec.loader.exec_module(module)
    return module


path, why_no_kernel = _locate()
native = _load(path)
native.explain_missing_kernel(why_no_kernel)
