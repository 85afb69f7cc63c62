"""What only some versions of torch need."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.config

from fused_gather._dtensor.patch import Patch

_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


def _keep_first_source(original: Callable[..., None], obj: Any, tracer: Any, proxy: Any) -> None:
    """When a derived size simplifies to a plain symbol, the tracer makes it that symbol's source.
    It is then computed from itself, and tracing ends in RecursionError."""
    symbol = obj.node.expr if isinstance(obj, torch.SymInt) else None
    first = None if symbol is None else tracer.sympy_expr_tracker.get(symbol)
    original(obj, tracer, proxy)
    if first is not None:
        tracer.sympy_expr_tracker[symbol] = first


_SIZE_RECURSION = Patch(
    "torch.fx.experimental.proxy_tensor", "set_proxy_slot", "obj, tracer, proxy", _keep_first_source
)


def needed() -> list[Patch]:
    return [_SIZE_RECURSION] if (2, 13) <= _VERSION <= (2, 14) else []


_ONE_RANK_CONFIG = next(
    config
    for config in (torch.compiler.config, torch.distributed.config)
    if hasattr(config, "compile_on_one_rank")
)


def compiles_on_one_rank() -> bool:
    """In this mode graphs must not name a rank or a group, and our ops do."""
    return _ONE_RANK_CONFIG.compile_on_one_rank
