"""Keeps the time to trace a ragged call in proportion to the number of ranks.

Its result's length is a sum with a symbol for each rank, and sympy takes quadratic time or more to
find the sign of one. Adding up the symbols' ranges takes linear time.
"""

from collections.abc import Callable
from typing import Any

import sympy

from fused_gather._torch import names
from fused_gather._torch.patch import Patch

_MANY_TERMS = 32


def _compares_a_long_sum(expr: Any) -> bool:
    is_comparison = isinstance(expr, sympy.Rel)
    return is_comparison and any(len(each.args) > _MANY_TERMS for each in expr.atoms(sympy.Add))


def _compare_by_ranges(
    original: Callable[..., Any], shape_env: Any, expr: Any, *args: Any, **kwargs: Any
) -> Any:
    if not _compares_a_long_sum(expr) or args or kwargs.get("compute_hint"):
        return original(shape_env, expr, *args, **kwargs)
    difference = sympy.expand(shape_env.replace(expr.lhs - expr.rhs))
    bounds = shape_env.bound_sympy(type(expr)(difference, 0, evaluate=False))
    if bounds.is_singleton():
        return bounds.lower
    # Otherwise only an earlier check or guard can have settled it.
    return shape_env.axioms.get(names.canonicalize(expr))


def _leave_as_written(
    original: Callable[..., Any], shape_env: Any, expr: Any, *args: Any, **kwargs: Any
) -> Any:
    return expr if _compares_a_long_sum(expr) else original(shape_env, expr, *args, **kwargs)


_SHAPE_ENV = "torch.fx.experimental.symbolic_shapes:ShapeEnv"
PATCHES = [
    Patch(_SHAPE_ENV, "_maybe_evaluate_static", "self, expr, ...", _compare_by_ranges),
    Patch(_SHAPE_ENV, "simplify", "self, expr, ...", _leave_as_written),
]
