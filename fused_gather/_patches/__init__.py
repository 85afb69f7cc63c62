"""Applies and undoes the patches of table.py, by feature."""

import functools
import threading
import warnings

import torch

from fused_gather._ops import anchors
from fused_gather._patches.changes import Change
from fused_gather._patches.table import PATCHES, Patch
from fused_gather._torch import (
    NEWEST_TORCH,
    SUPPORTED_TORCH,
    TORCH_VERSION,
    Unsupported,
    compiler,
    first_use,
    names,
)

__all__ = ["PATCHES"]

_applied: set[Patch] = set()
# These are asked for in every such call.
_OFTEN = {
    name: {x for x in PATCHES if x.feature == name and x.is_needed}
    for name in ("async_op", "gathered_view", "split_model")
}
# Changes to another library, by target. Which there are depends on the models that were split.
_of_libraries: dict[str, Change] = {}
_lock = threading.RLock()


def check(features: set[str]) -> None:
    """Raises unless torch takes every patch that these features need to be right."""
    for patch in PATCHES:
        is_vital = patch.is_needed and patch.feature in features and not patch.saves
        if is_vital and patch not in _applied:
            patch.change.check()


def switch_to(features: set[str]) -> None:
    kept = features | {"gpu_call"}  # a group asks for it only once
    kept |= {"gather_batch"} if anchors.nodes else set()  # their backward is to come
    kept |= {"async_op", "gathered_view", "own_collective"} if features else set()
    for patch in reversed(PATCHES):
        if patch in _applied and patch.feature not in kept:
            _applied.remove(patch)
            patch.change.undo()
    _apply(features)
    for change in _of_libraries.values():
        change.apply() if features else change.undo()


def add_for_library(change: Change) -> None:
    """It is applied whenever `enable()` is."""
    if change.target not in _of_libraries:
        change.check()
        if any(patch.feature == "enable" for patch in _applied):
            change.apply()
        _of_libraries[change.target] = change


def apply_for(feature: str) -> None:
    if feature in _OFTEN and _OFTEN[feature] <= _applied:
        return
    features = {feature, "freezing"} if feature == "compile" and _may_fold() else {feature}
    with _lock:
        check(features)
        _apply(features)


def _may_fold() -> bool:
    return names.inductor_config.freezing or compiler.is_exporting() or compiler.is_packaging()


first_use.listeners.append(apply_for)


def _apply(features: set[str]) -> None:
    if features and TORCH_VERSION > NEWEST_TORCH:
        _warn_once(
            f"fused_gather patches private parts of torch, and is tested with {SUPPORTED_TORCH}, "
            f"not {torch.__version__}. To check it, run `python -m fused_gather info`, and in its "
            f"source folder `make test TORCH={torch.__version__.partition('+')[0]}`"
        )
    for patch in PATCHES:
        if not (patch.is_needed and patch.feature in features):
            continue
        # The user or another library may have replaced it since.
        if patch in _applied and patch.change.is_applied():
            continue
        try:
            patch.change.check()
            patch.change.apply()
            _applied.add(patch)
        except Unsupported as error:
            if patch.saves:  # for any other, check() raises where its feature is used
                _warn_once(f"results stay right, but {patch.saves} is lost: {error}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def state_of(patch: Patch) -> str:
    if not patch.is_needed:
        return "not needed"
    try:
        patch.change.check()
    except Unsupported as error:
        return f"CANNOT APPLY: {error}"
    return "applied" if patch in _applied else "not applied"
