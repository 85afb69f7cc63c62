"""Lets one graph serve the lengths at which some ranks hold one row or none.

Torch guards on whether a length is 0 or 1, and a shard's length differs by rank, so each rank would
recompile at lengths of its own. `backed_size_oblivious` stops those guards. It is global, so we put in
its place a value that is true only within a trace that has met such a shard.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from fused_gather._torch import names
from fused_gather._torch.patch import Patch

_shape_envs: weakref.WeakSet[Any] = weakref.WeakSet()


def _current_shape_env() -> Any:
    context = names.TracingContext.try_get()
    return getattr(getattr(context, "fake_mode", None), "shape_env", None)


class _InMarkedTraces:
    def __bool__(self) -> bool:
        shape_env = _current_shape_env()
        # Where guards are suppressed, torch wants the example's answer. AOTAutograd would otherwise
        # take every saved stride for changed, and fix it at the example's.
        return shape_env in _shape_envs and not shape_env._suppress_guards_tls()


@torch.compiler.assume_constant_result
def stop_guarding() -> None:
    """For the rest of this trace and its compilation."""
    if (shape_env := _current_shape_env()) is not None:
        _shape_envs.add(shape_env)
        if names.shape_config.backed_size_oblivious is False:
            names.shape_config.backed_size_oblivious = _InMarkedTraces()


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Where Dynamo 2.11 traces torch's own function, that is always true."""
    return torch.compiler.is_exporting()


def undo() -> None:
    if isinstance(names.shape_config.backed_size_oblivious, _InMarkedTraces):
        names.shape_config.backed_size_oblivious = False


def _allow_an_empty_divisor(original: Callable[..., Any], node: Any, other: Any) -> Any:
    """To order two strides torch asks whether one divides the other, which fails on an empty shard.
    The example value that it computes for that goes unused, as there is no guard."""
    if not _InMarkedTraces() or other.hint != 0 or other.expr.is_number:
        return original(node, other)
    other._hint = 1
    try:
        return original(node, other)
    finally:
        other._hint = 0


def _make_symbols_as_before(
    original: Callable[..., Any], shape_env: Any, *args: Any, **kwargs: Any
) -> Any:
    """AOTAutograd converts the inputs again. A size of 1 must not become a symbol only then."""
    if shape_env not in _shape_envs:
        return original(shape_env, *args, **kwargs)
    _shape_envs.remove(shape_env)
    try:
        return original(shape_env, *args, **kwargs)
    finally:
        _shape_envs.add(shape_env)


PATCHES = [
    Patch("torch.fx.experimental.sym_node:SymNode", "mod", "self, other", _allow_an_empty_divisor),
    Patch(
        "torch.fx.experimental.symbolic_shapes:ShapeEnv",
        "_produce_dyn_sizes_from_int_tuple",
        "self, tensor_size, ...",
        _make_symbols_as_before,
    ),
]
