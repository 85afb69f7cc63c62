"""Torch's planner, which picks the placements for an op, with as few guards as it needs."""

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._dtensor.tracing import shims
from fused_gather._torch import names

# Marks a node of Dynamo's graph whose plan torch searched for. Below Dynamo it may find another.
SEARCHED = "fused_gather.searched"
_LONG, _LATENCY_OUTWEIGHED = 1 << 40, 1 << 20
# While we plan for long tensors: whether costs follow their sizes. Otherwise None.
_weighs_sizes: contextvars.ContextVar[bool | None] = contextvars.ContextVar("weighs", default=None)
_threads = threading.local()


def make(plan: Callable[[], Any], call: OpCall) -> Any:
    is_searched = _is_searched(call.op)
    if is_searched and (node := names.current_fx_node()) is not None:
        node.meta[SEARCHED] = True
    with names.disable_tracing() if is_searched else contextlib.nullcontext():
        if not is_symbolic(call):
            return plan()
        best = _with_few_guards(plan, call.inputs)
    shims.trace_roundings(specs.specs_in(getattr(best, "output_spec", None)))
    return best


def is_symbolic(call: OpCall) -> bool:
    return any(names.is_symbolic(size) for each in call.inputs for size in each.shape)


def takes_minutes(call: OpCall) -> bool:
    return len(call.inputs) > 2 and _is_searched(call.op) and is_symbolic(call)


def is_guessed_for_pieces(call: OpCall) -> bool:
    """The search runs on a mesh of one rank, where a _StridedShard's pieces are still in order."""
    return any(map(specs.has_pieces, call.inputs)) and _lacks_strategy(call.op)


def _is_searched(op: Any) -> bool:
    """That is slow for symbolic inputs, and must stay out of the graph."""
    return names.are_we_tracing() and _lacks_strategy(op)


def _lacks_strategy(op: Any) -> bool:
    """Torch then searches for one, by running the op's decomposition at every mix of placements."""
    if op.namespace != "aten":
        return False
    planner = DTensor._op_dispatcher.sharding_propagator
    tables = planner.op_strategy_funcs, planner.op_single_dim_strategy_funcs, planner.op_to_rules
    is_composite = op.has_kernel_for_dispatch_key(names.DispatchKey.CompositeImplicitAutograd)
    return not (is_composite or any(op in each for each in tables))


def _with_few_guards(plan: Callable[[], Any], inputs: list[DTensor]) -> Any:
    """Torch guards that a dim is as long as the mesh for every plan that it considers. If the best
    of all plans passes that test, it is also the best of those that do."""
    # Symbolic costs take a sixth of a model's tracing, and a plan that sends nothing needs none.
    best = _for_long_tensors(plan, weighs_sizes=False)
    if _may_send(best, inputs):
        best = _for_long_tensors(plan, weighs_sizes=True)
    moved = getattr(best, "redistribute_schema", None)
    for spec in moved.args_spec if moved else inputs:
        for dim, over in specs.splits_of(spec).items():
            if names.guard_or_false(spec.shape[dim] < math.prod(over)):
                return plan()
    return best


def _for_long_tensors(plan: Callable[[], Any], weighs_sizes: bool) -> Any:
    token = _weighs_sizes.set(weighs_sizes)
    try:
        return plan()
    finally:
        _weighs_sizes.reset(token)


def _may_send(plan: Any, inputs: list[DTensor]) -> bool:
    if not getattr(plan, "needs_redistribute", False):
        return False
    wanted = getattr(plan.redistribute_schema, "args_spec", ())
    return len(wanted) != len(inputs) or not all(
        p == q or p.is_replicate()
        for each, spec in zip(inputs, wanted, strict=True)
        for p, q in zip(each.placements, spec.placements, strict=False)
    )


def is_shardable(
    original: Callable[..., bool], shape: Sequence[int], *args: Any, **kwargs: Any
) -> bool:
    if _weighs_sizes.get() is not None:
        shape = [_LONG if names.is_symbolic(s) and names.has_hint(s) else s for s in shape]
    return original(shape, *args, **kwargs)


def weigh_bytes(original: Callable[[Any], Any], spec: Any) -> Any:
    """Torch weighs a collective's bytes against its latency, and guards on the length at which they
    tie. Any plan is right at all lengths, so we take the one for long ones."""
    if (weighs_sizes := _weighs_sizes.get()) is None:
        return original(spec)
    return original(spec) * _LATENCY_OUTWEIGHED if weighs_sizes else _LONG


def forget_plans() -> None:
    """Torch caches each op's plan for each thread, and no thread can clear another's cache."""
    global _threads
    _threads = threading.local()
    catch_up()


def catch_up() -> None:
    """Drops this thread's plans if they are older than `forget_plans()`: no rule has seen them."""
    if not hasattr(_threads, "has_forgotten"):
        _threads.has_forgotten = True
        names.clear_plan_cache()
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
