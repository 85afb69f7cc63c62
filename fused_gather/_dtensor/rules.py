"""The one table of corrections to DTensor's ops. Of the rules that apply, the first takes the call.

A rule reaches torch in one of three ways: while tracing, before a composite op is decomposed;
before DTensor's dispatcher, if it must see every call; or else in place of the planner, where the
plans that no rule objects to go into torch's cache and cost nothing from then on.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import (
    attention,
    conjugates,
    convolutions,
    copies,
    empty_shards,
    fallback,
    guards,
    linear,
    lists,
    loss_parallel,
    losses,
    on_model_meshes,
    parameters,
    plain_operands,
    plans,
    randomness,
    reductions,
    rewrites,
    scalars,
    scope,
    sequences,
    specs,
    views,
    writes,
)
from fused_gather._dtensor.call import Call, Rule, always, has_handler
from fused_gather._torch import TORCH_VERSION, compiler, names

aten = torch.ops.aten
_each_call = functools.partial(Rule, sees_every_call=True)
_VIEWS = {aten.view.default, aten._unsafe_view.default}
# Autograd records what these decompose into, so their rules run above it.
COMPOSITES = aten.linear.default, aten.matmul.default


def _any(op: Any) -> bool:
    return op not in COMPOSITES


def _is_view(op: Any) -> bool:
    return op.is_view


# fmt: off
RULES = [
    Rule(COMPOSITES, linear.is_local, linear.on_own_shard),

    _each_call({sequences.OP}, sequences.is_split_call, sequences.run_call),
    _each_call(rewrites.is_composite, always, rewrites.decompose),

    # Which operands may meet, and which share memory.
    _each_call(scalars.READS, scalars.is_apart, scalars.run_on_values),
    _each_call(lists.takes_lists, lists.is_mixed, lists.run_by_kind),
    _each_call(lists.takes_lists, lists.writes_to_copies, lists.run_in_turn),
    _each_call(writes.is_write, scalars.change_a_plain_tensor, scalars.run_on_values),
    _each_call(plain_operands.may_mix, plain_operands.count_as_replicated,
               plain_operands.replicate),
    _each_call(loss_parallel.SMOOTHING, loss_parallel.is_smoothing, plain_operands.replicate),
    _each_call(plain_operands.may_mix, parameters.meets_whole_tensors,
               parameters.run_with_whole_tensors),
    _each_call(writes.is_write, on_model_meshes.writes_to_an_activation,
               on_model_meshes.count_on_shards),
    _each_call(writes.is_write, copies.is_traced, copies.keep_out_of_graphs),
    _each_call(writes.is_write, copies.exist, copies.write_through),
    _each_call(_is_view, copies.is_view_of_one, copies.view_again),
    _each_call(_VIEWS, views.strides_mislead, views.view_dense_copy),

    _each_call(on_model_meshes.REDUCTIONS, on_model_meshes.is_part_of_a_loss,
               on_model_meshes.sum_up_result),

    # Torch's handlers.
    _each_call(reductions.SEARCHES, has_handler, reductions.search),
    _each_call({parameters.UNSCALE}, has_handler, parameters.unscale),
    _each_call(convolutions.OPS, has_handler, convolutions.convolve),
    _each_call({aten.as_strided.default}, has_handler, views.as_strided),
    _each_call(loss_parallel.NLL_BACKWARDS, has_handler, loss_parallel.nll_backward),
    _each_call({aten._log_softmax_backward_data.default}, has_handler,
               loss_parallel.log_softmax_backward),

    # What torch would plan wrongly, or with guards.
    Rule(guards.FIX_SIZES, guards.has_symbolic_derivative, guards.fix_sizes),
    Rule(conjugates.drops_flags, conjugates.is_complex, conjugates.run),
    # Planning would run its effect outside the trace, and a shard's check raises on one rank alone.
    Rule({names.check_linalg_errors}, always, fallback.run_whole_silently),
    Rule(randomness.FILLS, randomness.is_untracked, randomness.fill),
    Rule(lists.REDUCTIONS, lists.has_awkward_term, lists.run_one_by_one),
    Rule(lists.takes_lists, lists.writes_to_terms, lists.run_in_turn),
    Rule(writes.FILLS, writes.is_to_partial_sum, writes.fill_partial_sum),
    Rule(writes.is_nonlinear, writes.is_to_partial_sum, fallback.run_whole),
    Rule(_VIEWS, views.merges_symbolic_length, fallback.run_whole),
    Rule(_VIEWS, views.leaves_shards_whole, views.keep_shards),
    Rule(views.COMPLEX, views.is_of_pieces, fallback.run_whole),
    Rule(views.SLICES, views.is_whole_slice, views.skip_slice),
    Rule(views.is_pointwise, views.broadcasts_a_shard, views.gather_broadcast_rows),
    Rule({aten.mean.default, aten.mean.dim}, reductions.is_uneven, reductions.average),
    Rule({aten.mean.dim}, reductions.is_in_short_shards, reductions.average_locally),
    Rule({aten.linalg_vector_norm.default}, reductions.is_of_terms, reductions.sum_up_first),
    Rule(losses.is_loss, losses.averages_over_shards, losses.average),
    Rule(rewrites.reduces_all_if_none, rewrites.has_no_dims, rewrites.spell_out_dims),
    Rule({aten.select_backward.default}, rewrites.counts_from_end, rewrites.count_from_start),
    Rule(rewrites.is_squeeze, rewrites.may_squeeze_a_shard, rewrites.squeeze_by_global_shape),
    Rule(rewrites.is_norm_backward, rewrites.split_weights, rewrites.gather_norm_weights),
    Rule({aten.div.Tensor}, rewrites.divides_by_terms, rewrites.sum_up_divisor),
    Rule({aten.logsumexp.default}, rewrites.keeps_dims, rewrites.keep_dims_afterwards),
    Rule(rewrites.PUTS, rewrites.has_wide_mask, fallback.run_whole),
    Rule(rewrites.picks_by_index, rewrites.has_other_lengths, fallback.run_whole),
    Rule(rewrites.may_count, rewrites.counts, fallback.run_whole),
    Rule(rewrites.MISPLANNED if TORCH_VERSION < (2, 12) else (), always, fallback.run_whole),
    Rule(fallback.serves, plans.takes_minutes, fallback.run_whole),
    Rule(fallback.serves, plans.is_guessed_for_pieces, fallback.run_whole),

    # What torch's plan would get wrong, or lacks.
    Rule(attention.is_attention, attention.lacks_ring, attention.refuse),
    Rule(_any, fallback.has_no_plan, fallback.run_whole_or_refuse),
    Rule(attention.is_attention, attention.parts_groups, attention.run_ungrouped),
    Rule(randomness.is_random, randomness.is_drawn_by_shard, fallback.run_whole_and_shard),
    Rule(rewrites.is_squeeze, writes.changes_shape, writes.reshape_in_place),
    Rule(writes.is_write, writes.moves_target, fallback.run_whole),
    Rule(_any, rewrites.unlike_terms, rewrites.sum_up_unlike_terms),
    Rule(_is_view, views.moves_shards, views.view_moved_copy),
    Rule(_VIEWS, views.merges_uneven_pieces, fallback.run_whole),
    Rule(_VIEWS, views.miscounts_pieces, fallback.run_whole),
    Rule(empty_shards.may_refuse, empty_shards.meets_one, fallback.run_whole_and_shard),
    Rule(scalars.TESTS, scalars.leaves_terms, scalars.sum_up_result),
    Rule(on_model_meshes.EXTREMES, on_model_meshes.would_drop_nan, fallback.run_whole),
]
# fmt: on


@functools.cache
def _rules_for(op: Any, sees_every_call: bool) -> list[Rule]:
    # In inference mode a composite op reaches the planner, which decomposes it.
    if op in COMPOSITES:
        return []
    return [rule for rule in RULES if rule.sees_every_call == sees_every_call and rule.takes(op)]


def before_decomposing(
    op: Any, original: Callable[..., Any] | None, *args: Any, **kwargs: Any
) -> Any:
    """A composite op's kernel in Python's dispatcher, which only tracers use."""
    result = Call(op, args, kwargs, (rule for rule in RULES if rule.ops is COMPOSITES)).proceed()
    if result is not NotImplemented:
        return result
    if original is None:
        return op._op_dk(names.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    return original(*args, **kwargs)


def find_dispatch_rule(original: Callable[..., Any], registered: Any, kind: type) -> Any:
    """A `register_torch_dispatch` rule is the one hook that comes before DTensor's dispatcher. This
    is one for each op that has none."""
    if kind is DTensor:
        plans.catch_up()
    if (rule := original(registered, kind)) is not None:
        return rule
    if conjugates.was_traced and kind is names.FirstCallMode:
        return conjugates.run_checked
    return _before_dispatcher if kind is DTensor else None


def _before_dispatcher(kind: type, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    rules = _rules_for(op, True)
    return Call(op, args, kwargs or {}, iter(rules)).proceed() if rules else NotImplemented


def hide_from_dynamo() -> None:
    """Torch calls these itself, and Dynamo would compile them between two graphs."""
    compiler.never_compile(_before_dispatcher, conjugates.run_checked, scope.Scope.call_eagerly)


def plan_or_run(
    original: Callable[..., Any],
    dispatcher: Any,
    op: Any,
    args: Any,
    kwargs: Any,
    op_info: Any,
    try_cache: bool,
) -> Any:
    """Torch caches a plan, and returns anything else as the op's result."""
    # A call that a rule takes comes here each time, so it needs the planner's own cache.
    plan = functools.partial(original, dispatcher, op, args, kwargs, op_info, True)
    call = Call(op, args, kwargs, iter(_rules_for(op, False)), functools.partial(plans.make, plan))
    is_handled = op in dispatcher._custom_op_handlers  # which then wants a plan
    if is_handled or not specs.is_ours(call.inputs[0]):
        return plan()
    for each in call.inputs if plans.is_symbolic(call) else ():
        guards.note_lengths(each)
    return call.proceed()
