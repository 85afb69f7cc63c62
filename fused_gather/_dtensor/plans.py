"""Stands between DTensor's dispatcher and its planner, which picks the placements for an op.

Where the planner is wrong at an uneven length a rule takes the op, and where it has no plan the
op runs on whole tensors. All this reads only placements and global sizes, so the ranks agree.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import (
    conjugates,
    empty_shards,
    fallback,
    guards,
    losses,
    reductions,
    rewrites,
    specs,
    views,
    writes,
)
from fused_gather._torch import names

_LONG, _LATENCY_OUTWEIGHED = 1 << 40, 1 << 20
_assumes_long = contextvars.ContextVar("assumes_long", default=False)
# Each returns a result or a plan, or None to leave the op to the next.
_RULES = (
    *(writes.guard_gathered_view, writes.fill_partial_sum, reductions.read_extremum),
    *(views.keep_shards, views.skip_whole_slice, views.gather_broadcast_rows),
    *(reductions.average, reductions.average_in_short_shards, losses.average),
    *(rewrites.spell_out_dims, rewrites.squeeze_by_global_shape, rewrites.gather_norm_weights),
    *(rewrites.sum_up_divisor, rewrites.keep_dims_afterwards, rewrites.gather_for_torch_2_11),
)


def plan_or_run(
    original: Callable[..., Any],
    dispatcher: Any,
    op: Any,
    args: Any,
    kwargs: Any,
    *rest: Any,
    **options: Any,
) -> Any:
    """Torch caches a plan, and returns anything else as the op's result."""
    inputs = specs.dtensors_in(args, kwargs)

    def plan() -> Any:
        return original(dispatcher, op, args, kwargs, *rest, **options)

    is_handled = op in dispatcher._custom_op_handlers  # which then wants a plan
    if is_handled or not specs.is_ours(inputs[0]):
        return plan()
    decide = functools.partial(_decide, plan, dispatcher, op, args, kwargs, inputs)
    if conjugates.may_be_lost(op, inputs):
        return conjugates.run(decide, dispatcher, op, args, kwargs)
    return decide()


def _decide(
    plan: Callable[[], Any], dispatcher: Any, op: Any, args: Any, kwargs: Any, inputs: list[DTensor]
) -> Any:
    mesh = inputs[0].device_mesh
    # Planning would run its effect outside the trace, and a shard's check raises on one rank alone.
    if op is names.check_linalg_errors:
        return fallback.run_whole(op, args, kwargs, is_logged=False)
    is_symbolic = any(names.is_symbolic(size) for each in inputs for size in each.shape)
    for each in inputs if is_symbolic else ():
        guards.note_lengths(each)
    for rule in _RULES:
        if (outcome := rule(op, args, kwargs)) is not None:
            return outcome
    # For any other op torch traces its decomposition at every mix of placements. That takes minutes
    # for many symbolic inputs, and must stay out of the graph.
    is_searched = names.are_we_tracing() and not _has_strategy(dispatcher.sharding_propagator, op)
    if is_searched and is_symbolic and len(inputs) > 2 and fallback.serves(op, args, kwargs):
        return fallback.run_whole(op, args, kwargs)
    try:
        with names.disable_tracing() if is_searched else contextlib.nullcontext():
            best = _with_few_guards(plan, inputs) if is_symbolic else plan()
    except RuntimeError as error:
        # Another library's op might communicate, or keep state.
        is_plain = op.namespace == "aten" and all(each.device_mesh == mesh for each in inputs)
        if is_plain and fallback.serves(op, args, kwargs):
            return fallback.run_whole(op, args, kwargs)
        if isinstance(error, NotImplementedError):
            raise fallback.refusal(op, inputs) from error
        raise
    if not isinstance(best, names.OutputSharding):
        return best
    if op.overloadpacket is torch.ops.aten.squeeze_ and best.output_spec.shape != args[0].shape:
        return writes.reshape_in_place(dispatcher, op, args, kwargs, best)
    if fallback.serves(op, args, kwargs) and empty_shards.may_fail(op, _inputs_of(best, inputs)):
        return empty_shards.run_whole(op, args, kwargs, best.output_spec)
    return best


def _has_strategy(planner: Any, op: Any) -> bool:
    tables = planner.op_strategy_funcs, planner.op_single_dim_strategy_funcs, planner.op_to_rules
    is_composite = op.has_kernel_for_dispatch_key(names.DispatchKey.CompositeImplicitAutograd)
    return op.namespace != "aten" or is_composite or any(op in each for each in tables)


def _inputs_of(plan: Any, given: list[DTensor]) -> Any:
    moved = getattr(plan, "redistribute_schema", None)
    return moved.args_spec if moved else given


def _with_few_guards(plan: Callable[[], Any], inputs: list[DTensor]) -> Any:
    """Torch guards that a dim is as long as the mesh for every plan that it considers. If the best
    of all plans passes that test, it is also the best of those that do."""
    token = _assumes_long.set(True)
    try:
        best = plan()
    finally:
        _assumes_long.reset(token)
    for spec in _inputs_of(best, inputs):
        for dim, over in specs.splits_of(spec).items():
            if names.guard_or_false(spec.shape[dim] < math.prod(over)):
                return plan()
    return best


def is_shardable(
    original: Callable[..., bool], shape: Sequence[int], *args: Any, **kwargs: Any
) -> bool:
    if _assumes_long.get():
        shape = [_LONG if names.is_symbolic(s) and names.has_hint(s) else s for s in shape]
    return original(shape, *args, **kwargs)


def weigh_bytes(original: Callable[[Any], Any], spec: Any) -> Any:
    """Torch weighs a collective's bytes against its latency, and guards on the length at which they
    tie. Any plan is right at all lengths, so we take the one for long ones."""
    return original(spec) * (_LATENCY_OUTWEIGHED if _assumes_long.get() else 1)


def forget_plans() -> None:
    """Torch caches each op's plan, in Python and in C++."""
    names.clear_plan_cache()
    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
