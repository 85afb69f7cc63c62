"""Bugs that torch 2.13 fixed."""

from collections.abc import Callable
from typing import Any

from fused_gather._torch import names


def infer_without_tracing(original: Callable[..., Any], propagator: Any, op_schema: Any) -> Any:
    """To learn a result's shape, DTensor runs the op on whole, empty tensors. If that is traced and
    the graph reads a size off it, it runs for real: an embedding then looks up garbage."""
    with names.disable_tracing():
        return original(propagator, op_schema)
