"""Faults of torch's tracing of DTensor, most of them in some versions only."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from fused_gather._compiler.rewrites.builder import FUNCTIONS
from fused_gather._torch import names


def rebuild_any_size(original: Callable[..., Any], tracer: Any, expr: Any, out: Any = None) -> Any:
    """A size that DTensor worked out without tracing is rebuilt from its formula. Torch can rebuild
    neither a square, a minimum nor three factors, and says "is not tracked with proxy"."""
    function = FUNCTIONS.get(type(expr).__name__)
    if function is None or expr in tracer.sympy_expr_tracker:
        return original(tracer, expr, out)
    operands = [rebuild_any_size(original, tracer, each) for each in expr.args]
    if any(each is None for each in operands):
        return None
    if len(operands) > 2:
        operands = [functools.reduce(function, operands[:-1]), operands[-1]]
    if out is None:
        return function(*operands)
    names.register_size(tracer, function, tuple(operands), out)
    return out


def trace_roundings(result_specs: list[Any]) -> None:
    """Nor can it rebuild a rounded quotient, as in the results of attention in float32. So this
    trace is told of each."""
    if (mode := names.get_proxy_mode()) is None:
        return
    known = mode.tracer.sympy_expr_tracker
    rebuild = functools.partial(rebuild_any_size, names.rebuild_size, mode.tracer)
    metas = [spec.tensor_meta for spec in result_specs if spec.tensor_meta is not None]
    for size in (size for meta in metas for size in meta.shape if names.is_symbolic(size)):
        for term in size.node.expr.atoms(*names.ROUNDINGS):
            if term not in known and (value := rebuild(term)) is not None:
                known[term] = names.TrackedSize(mode.tracer.symnode_tracker[value], value)


def hash_symbolic_strides(original: Callable[..., int], spec: Any) -> int:
    """Torch looks up a plan by this hash unless a size is symbolic. `x[:, -1:]` has only a symbolic
    stride, which has no hash. A new number each time finds no other tensor's plan."""
    return next(_NUMBERS) if _has_only_symbolic_strides(spec) else original(spec)


def compare_hashes_first(original: Callable[..., bool], spec: Any, other: Any) -> bool:
    """The cache also compares the specs that happen to share a bucket. A symbolic stride would then
    get a guard by chance, or meet one of an earlier trace."""
    hashes = spec._hash, getattr(other, "_hash", None)
    is_apart = None not in hashes and hashes[0] != hashes[1]
    if is_apart and any(map(_has_only_symbolic_strides, (spec, other))):
        return False
    return original(spec, other)


def _has_only_symbolic_strides(spec: Any) -> bool:
    meta = getattr(spec, "tensor_meta", None)
    if meta is None or torch.SymInt not in map(type, meta.stride):
        return False
    return torch.SymInt not in map(type, meta.shape)


_NUMBERS = itertools.count()

# The setting has lived in each of these.
_ONE_RANK_CONFIG = next(
    (
        config
        for config in map(names.find, ["torch.compiler.config", "torch.distributed.config"])
        if names.exists(config) and hasattr(config, "compile_on_one_rank")
    ),
    None,
)


def compiles_on_one_rank() -> bool:
    """In this mode graphs must not name a rank or a group, and our ops do."""
    return _ONE_RANK_CONFIG is not None and _ONE_RANK_CONFIG.compile_on_one_rank
