"""Bugs that torch 2.15 fixed."""

from collections.abc import Callable
from typing import Any

import numpy as np


def trace_as_double(original: Callable[..., Any], builder: Any, value: Any) -> Any:
    """Dynamo traces a float of Python's `random` as float32, and then passes it as float64.
    Inductor's kernel reads half of its bytes. NumPy's double is traced as what it is."""
    if type(value) is not float:
        return original(builder, value)
    traced = original(builder, np.float64(value))
    traced.raw_value = value
    return traced
