"""What only some versions of torch need."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from fused_gather._torch import TORCH_VERSION, names
from fused_gather._torch.dtensor import reductions
from fused_gather._torch.patch import Patch

NAMES = [names.InputDim] if TORCH_VERSION >= (2, 12) else []


def _keep_first_source(original: Callable[..., None], obj: Any, tracer: Any, proxy: Any) -> None:
    """When a derived size simplifies to a plain symbol, the tracer makes it that symbol's source.
    It is then computed from itself, and tracing ends in RecursionError. On 2.11 it takes a
    batch of 1, where `batch * s` is `s`."""
    symbol = obj.node.expr if isinstance(obj, torch.SymInt) else None
    first = None if symbol is None else tracer.sympy_expr_tracker.get(symbol)
    original(obj, tracer, proxy)
    if first is not None:
        tracer.sympy_expr_tracker[symbol] = first


_SIZE_RECURSION = Patch(
    "torch.fx.experimental.proxy_tensor", "set_proxy_slot", "obj, tracer, proxy", _keep_first_source
)


def _input_dims(spec: Any) -> set[int]:
    if isinstance(spec, names.InputDim):
        return {spec.input_dim}
    return {dim for inner in spec.inputs() for dim in _input_dims(inner)}


def _split_without_guard(original: Callable[..., Any], propagator: Any, split: Any) -> Any:
    """A view that splits a dim asks whether the first part divides by the mesh size, even where
    nothing shards that dim and the answer goes unused. A linear layer makes such a view."""
    size = split.group_shape[split.split_id]
    sharded = {getattr(placement, "dim", None) for placement in propagator.input_src_placements}
    if not isinstance(size, torch.SymInt) or sharded & _input_dims(split):
        return original(propagator, split)
    with size.node.shape_env.suppress_guards():
        return original(propagator, split)


_SPLIT_GUARD = Patch(
    "torch.distributed.tensor._ops._view_ops:_ViewShardingPropagator",
    "_analyze_split",
    "self, cmd",
    _split_without_guard,
)


def _infer_without_tracing(original: Callable[..., Any], propagator: Any, op_schema: Any) -> Any:
    """To learn a result's shape, DTensor runs the op on whole, empty tensors. If that is traced and
    the graph reads a size off it, it runs for real: an embedding then looks up garbage."""
    with names.disable_tracing():
        return original(propagator, op_schema)


_STRAY_OPS = Patch(
    "torch.distributed.tensor._sharding_prop:ShardingPropagator",
    "_propagate_tensor_meta_non_cached",
    "self, op_schema",
    _infer_without_tracing,
)


def _rebuild_any_size(original: Callable[..., Any], tracer: Any, expr: Any, out: Any = None) -> Any:
    """A size that DTensor worked out without tracing is rebuilt from its formula. Torch can rebuild
    neither a square, a minimum nor three factors, and says "is not tracked with proxy"."""
    binary = _BINARY.get(type(expr).__name__)
    if binary is None or expr in tracer.sympy_expr_tracker:
        return original(tracer, expr, out)
    operands = [_rebuild_any_size(original, tracer, each) for each in expr.args]
    if any(each is None for each in operands):
        return None
    left, right = functools.reduce(binary, operands[:-1]), operands[-1]
    if out is None:
        return binary(left, right)
    names.register_size(tracer, binary, (left, right), out)
    return out


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "Min": torch.sym_min,
    "Max": torch.sym_max,
}
_SIZE_FORMULAS = Patch(
    "torch.fx.experimental.proxy_tensor",
    "_build_proxy_for_sym_expr",
    "tracer, expr, out",
    _rebuild_any_size,
)


def _is_known_even(original: Callable[..., bool], spec: Any, dim: int) -> bool:
    """Newer versions of torch ask reductions.py's question through this function."""
    return reductions.is_known_even(lambda *_: original(spec, dim), spec.shape, spec, dim)


_MEAN_GUARD = Patch(
    "torch.distributed.tensor._ops._math_ops",
    "_is_spec_evenly_sharded_on_dim",
    "spec, dim",
    _is_known_even,
)


def _read_strides_after_sizes(
    original: Callable[..., Any], meta: Any, all_args: Any, *, curr_start_idx: int
) -> tuple[tuple[int, ...], ...]:
    """A graph returns a DTensor's symbolic sizes and then its symbolic strides, and torch takes the
    sizes for both. The next compiled block then sees other strides, and compiles again."""
    values = iter(all_args[curr_start_idx:])
    return tuple(
        tuple(next(values) if each is None else each for each in outer)
        for outer in (meta.outer_size, meta.outer_stride)
    )


_OUTPUT_STRIDES = Patch(
    "torch._functorch._aot_autograd.schemas:SubclassCreationMeta",
    "compute_outer_size_and_stride",
    "self, all_args, curr_start_idx",
    _read_strides_after_sizes,
)


def needed() -> list[Patch]:
    shims = [
        (_SIZE_RECURSION, TORCH_VERSION < (2, 16)),
        (_OUTPUT_STRIDES, TORCH_VERSION < (2, 12)),
        (_STRAY_OPS, TORCH_VERSION < (2, 13)),
        (_SIZE_FORMULAS, TORCH_VERSION < (2, 16)),
        (_MEAN_GUARD, TORCH_VERSION >= (2, 14)),
        (_SPLIT_GUARD, TORCH_VERSION >= (2, 12)),
    ]
    return [patch for patch, is_needed in shims if is_needed]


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
