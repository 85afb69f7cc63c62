"""Lets one graph serve the lengths at which some ranks hold one row or none.

Torch guards on whether a length is 0 or 1, and a shard's length differs by rank, so each rank would
recompile at lengths of its own. Torch has a way round each such guard for lengths that it does not
know. These patches take it for a short shard's length, and for no other.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import sympy
import torch

from fused_gather._torch import TORCH_VERSION, names
from fused_gather._torch.patch import Patch

# Those of the traces that have met a short shard.
_shape_envs: weakref.WeakSet[Any] = weakref.WeakSet()


@torch.compiler.assume_constant_result
def stop_guarding() -> None:
    """For the rest of this trace and its compilation."""
    fake_mode = getattr(names.TracingContext.try_get(), "fake_mode", None)
    if (shape_env := getattr(fake_mode, "shape_env", None)) is not None:
        _shape_envs.add(shape_env)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Where Dynamo 2.11 traces torch's own function, that is always true."""
    return torch.compiler.is_exporting()


def _depends_on_rank(shape_env: Any, expression: Any) -> bool:
    """A short shard's length is a minimum with a full shard's, which is a quotient."""
    return (
        shape_env in _shape_envs
        and isinstance(expression, sympy.Basic)
        and any(each.has(names.FloorDiv) for each in expression.atoms(names.Min))
    )


def _is_short(length: Any) -> bool:
    node = length.node if isinstance(length, torch.SymInt) else None
    return node is not None and _depends_on_rank(node.shape_env, node.expr)


def _answer_without_guard(
    original: Callable[..., Any], shape_env: Any, orig_expr: Any, *args: Any, **kwargs: Any
) -> Any:
    # Where guards are suppressed, torch wants the example's answer.
    if _depends_on_rank(shape_env, orig_expr) and not shape_env._suppress_guards_tls():
        call = inspect.signature(original).bind(shape_env, orig_expr, *args, **kwargs)
        if (fallback := call.arguments.get("fallback_value")) is not None:
            known = shape_env._maybe_evaluate_static(orig_expr)
            return fallback if known is None else known
    return original(shape_env, orig_expr, *args, **kwargs)


def _view_without_guard(original: Callable[..., bool], a: Any, shape: Any) -> bool:
    lengths = names.pytree.tree_leaves((*a.shape, *a.stride(), shape))
    return any(map(_is_short, lengths)) or original(a, shape)


def _reshape_in_memory(original: Callable[..., Any], x: Any, new_size: Any) -> Any:
    """Inductor matches the dims of any other reshape by their example values."""
    # Found late: the import takes seconds, and eager users never need it.
    ir = names.find("torch._inductor.ir")
    shape_env = names.find("torch._inductor.virtualized:V").graph.sizevars.shape_env
    is_short = any(_depends_on_rank(shape_env, length) for length in x.get_size())
    if is_short and not ir.is_contiguous_storage_and_layout(x):
        x = ir.ExternKernel.copy_input(x).data
    return original(x, new_size)


def _allow_an_empty_divisor(original: Callable[..., Any], node: Any, other: Any) -> Any:
    """To order two strides torch asks whether one divides the other, which fails on an empty shard.
    The example value that it computes for that goes unused, as there is no guard."""
    if other.hint != 0 or not _depends_on_rank(other.shape_env, other.expr):
        return original(node, other)
    other._hint = 1
    try:
        return original(node, other)
    finally:
        other._hint = 0


PATCHES = [
    Patch(
        "torch.fx.experimental.symbolic_shapes:ShapeEnv",
        "evaluate_expr",
        "self, orig_expr, hint, fx_node, size_oblivious, fallback_value, ..."
        if TORCH_VERSION < (2, 16)
        else "self, orig_expr, hint, fx_node, fallback_value, ...",
        _answer_without_guard,
    ),
    Patch(
        "torch._subclasses.fake_impls", "_view_has_unbacked_input", "a, shape", _view_without_guard
    ),
    Patch("torch._inductor.ir:View", "create", "x, new_size", _reshape_in_memory),
    Patch("torch.fx.experimental.sym_node:SymNode", "mod", "self, other", _allow_an_empty_divisor),
]
