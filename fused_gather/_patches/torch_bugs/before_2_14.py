"""Bugs that torch 2.14 fixed."""

from collections.abc import Callable
from typing import Any

import sympy


def find_common_factor(original: Callable[..., bool], sizes: Any, total: Any, part: Any) -> bool:
    """Inductor does not see that `4 * s - 4 * c` is a multiple of `s - c`, and then generates no
    GPU code. The last shard has such a length."""
    if original(sizes, total, part):
        return True
    is_sum = isinstance(total, sympy.Add) and isinstance(part, sympy.Add)
    return is_sum and bool(sympy.cancel(total / part).is_integer)
