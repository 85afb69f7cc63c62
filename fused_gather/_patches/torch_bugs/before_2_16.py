"""Bugs that torch 2.16 fixed, and hooks that it added."""

from collections.abc import Callable
from typing import Any

import torch


def keep_first_source(original: Callable[..., None], obj: Any, tracer: Any, proxy: Any) -> None:
    """The tracer takes a symbol from the latest size that equals it. If that was computed from the
    symbol, as `batch * s` is at a batch of 1, tracing ends in RecursionError."""
    symbol = obj.node.expr if isinstance(obj, torch.SymInt) else None
    first = None if symbol is None else tracer.sympy_expr_tracker.get(symbol)
    original(obj, tracer, proxy)
    if first is not None:
        tracer.sympy_expr_tracker[symbol] = first


def call_first(
    hook: Callable[[Any], None], original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any
) -> Any:
    """For the methods of a CUDA graph."""
    hook(graph)
    return original(graph, *args, **kwargs)
