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

from fused_gather._dtensor import specs
from fused_gather._dtensor.aliases import gathered_views
from fused_gather._dtensor.keep_sharded import plain_operands, replicating
from fused_gather._dtensor.ops import (
    attention_kernels,
    conjugates,
    convolutions,
    empty_shards,
    fallback,
    linear,
    lists,
    loss_parallel,
    mean_losses,
    on_model_meshes,
    parameters,
    planner,
    randomness,
    reductions,
    rewrites,
    scalars,
    sequences,
    views,
    writes,
)
from fused_gather._dtensor.ops.call import OpCall, Rule, always, has_handler
from fused_gather._dtensor.tracing import guards
from fused_gather._torch import compiler, names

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
    Rule("replicated_weight", COMPOSITES, linear.is_local, linear.on_own_shard),

    _each_call("attention_in_inference", {sequences.OP}, sequences.is_split_call,
               sequences.run_call),
    _each_call("composite_in_inference", rewrites.is_composite, always, rewrites.decompose,
               since=(2, 12)),

    # Which operands may meet, and which share memory.
    _each_call("read_within_an_op", scalars.READS, scalars.is_apart, scalars.run_on_values),
    _each_call("mixed_list", lists.takes_lists, lists.is_mixed, lists.run_by_kind),
    _each_call("list_of_views", lists.takes_lists, lists.writes_to_copies, lists.run_in_turn),
    _each_call("scaled_by_a_sum", writes.is_write, scalars.change_a_plain_tensor,
               scalars.run_on_values),
    _each_call("unused_piece", plain_operands.may_mix, plain_operands.count_as_replicated,
               plain_operands.replicate),
    _each_call("label_smoothing", loss_parallel.SMOOTHING, loss_parallel.is_smoothing,
               plain_operands.replicate),
    _each_call("whole_operand", plain_operands.may_mix, parameters.meets_whole_tensors,
               parameters.run_with_whole_tensors),
    _each_call("write_to_an_activation", writes.is_write, on_model_meshes.writes_to_an_activation,
               on_model_meshes.count_on_shards),
    _each_call("compiled_write", writes.is_write, gathered_views.is_traced,
               gathered_views.keep_out_of_graphs),
    _each_call("write_to_a_slice", writes.is_write, gathered_views.exist,
               gathered_views.write_through),
    _each_call("view_of_a_slice", _is_view, gathered_views.is_view_of_one,
               gathered_views.view_again),
    _each_call("misleading_strides", _VIEWS, views.strides_mislead, views.view_dense_copy),

    _each_call("term_of_a_loss", on_model_meshes.REDUCTIONS, on_model_meshes.is_part_of_a_loss,
               on_model_meshes.sum_up_result),

    # Torch's handlers.
    _each_call("search", reductions.SEARCHES, has_handler, reductions.search),
    _each_call("overflow", {parameters.UNSCALE}, has_handler, parameters.unscale),
    _each_call("convolution", convolutions.OPS, has_handler, convolutions.convolve),
    _each_call("as_strided", {aten.as_strided.default}, has_handler, views.as_strided),
    _each_call("class_loss", loss_parallel.NLL_BACKWARDS, has_handler, loss_parallel.nll_backward),
    _each_call("log_probabilities", {aten._log_softmax_backward_data.default}, has_handler,
               loss_parallel.log_softmax_backward),

    # What torch would plan wrongly, or with guards.
    Rule("fixed_size", guards.FIX_SIZES, guards.has_symbolic_derivative, guards.fix_sizes),
    Rule("conjugate", conjugates.drops_flags, conjugates.is_complex, conjugates.run),
    # Planning would run its effect outside the trace, and a shard's check raises on one rank alone.
    Rule("failed_inverse", {names.check_linalg_errors}, always, fallback.run_whole_silently,
         since=(2, 13)),
    Rule("random_fill", randomness.FILLS, randomness.is_untracked, randomness.fill),
    Rule("list_with_an_empty_shard", lists.REDUCTIONS, lists.has_awkward_term,
         lists.run_one_by_one),
    Rule("list_of_terms", lists.takes_lists, lists.writes_to_terms, lists.run_in_turn),
    Rule("filled_sum", writes.FILLS, writes.is_to_partial_sum, writes.fill_partial_sum),
    Rule("merged_length", _VIEWS, views.merges_symbolic_length, fallback.run_whole, since=(2, 12)),
    Rule("view_beside_a_length", _VIEWS, views.leaves_shards_whole, views.keep_shards,
         since=(2, 12)),
    Rule("complex_pieces", views.COMPLEX, views.is_of_pieces, fallback.run_whole, since=(2, 12)),
    Rule("whole_slice", views.SLICES, views.is_whole_slice, views.skip_slice),
    Rule("uneven_mean", {aten.mean.default, aten.mean.dim}, reductions.is_uneven,
         reductions.average),
    Rule("mean_of_short_shards", {aten.mean.dim}, reductions.is_in_short_shards,
         reductions.average_locally, since=(2, 14)),
    Rule("norm_of_norms", {aten.linalg_vector_norm.default}, reductions.is_of_terms,
         reductions.sum_up_first, before=(2, 16)),
    Rule("mean_loss", mean_losses.is_loss, mean_losses.averages_over_shards, mean_losses.average),
    Rule("no_dims", rewrites.reduces_all_if_none, rewrites.has_no_dims, rewrites.spell_out_dims,
         before=(2, 16)),
    Rule("select_from_the_end", {aten.select_backward.default}, rewrites.counts_from_end,
         rewrites.count_from_start, before=(2, 14)),
    Rule("squeezed_shard", rewrites.is_squeeze, rewrites.may_squeeze_a_shard,
         rewrites.squeeze_by_global_shape, before=(2, 12)),
    Rule("sharded_norm_weight", rewrites.is_norm_backward, rewrites.split_weights,
         rewrites.gather_norm_weights, before=(2, 12)),
    Rule("partial_divisor", {aten.div.Tensor}, rewrites.divides_by_terms, rewrites.sum_up_divisor),
    Rule("kept_dims", {aten.logsumexp.default}, rewrites.keeps_dims, rewrites.keep_dims_afterwards),
    Rule("wide_mask", rewrites.PUTS, rewrites.has_wide_mask, fallback.run_whole, since=(2, 12)),
    Rule("shorter_index", rewrites.picks_by_index, rewrites.has_other_lengths, fallback.run_whole),
    Rule("masked_rows", rewrites.may_count, rewrites.counts, fallback.run_whole),
    Rule("indexed_write", rewrites.MISPLANNED, always,
         fallback.run_whole, before=(2, 12)),
    Rule("slow_search", fallback.serves, planner.takes_minutes, fallback.run_whole),
    Rule("shuffled_pieces", fallback.serves, planner.is_guessed_for_pieces, fallback.run_whole,
         since=(2, 12)),

    # What torch's plan would get wrong, or lacks.
    Rule("missing_ring", attention_kernels.is_attention, attention_kernels.lacks_ring,
         attention_kernels.refuse),
    Rule("no_plan", _any, fallback.has_no_plan, fallback.run_whole_or_refuse),
    Rule("grouped_heads", attention_kernels.is_attention, attention_kernels.parts_groups,
         attention_kernels.run_ungrouped),
    Rule("draw_from_values", randomness.is_random, randomness.is_drawn_by_shard,
         fallback.run_whole_and_shard),
    Rule("squeeze_in_place", rewrites.is_squeeze, writes.changes_shape, writes.reshape_in_place,
         since=(2, 13)),
    Rule("moved_target", writes.is_write, writes.moves_target, fallback.run_whole, since=(2, 12)),
    Rule("unlike_terms", _any, rewrites.unlike_terms, rewrites.sum_up_unlike_terms),
    Rule("moved_view", _is_view, views.moves_shards, views.view_moved_copy),
    Rule("uneven_pieces", _VIEWS, views.merges_uneven_pieces, fallback.run_whole, since=(2, 12)),
    Rule("counted_pieces", _VIEWS, views.miscounts_pieces, fallback.run_whole, since=(2, 12)),
    Rule("empty_shard", empty_shards.may_refuse, empty_shards.meets_one,
         fallback.run_whole_and_shard),
    Rule("partial_test", scalars.TESTS, scalars.leaves_terms, scalars.sum_up_result,
         before=(2, 14)),
    Rule("dropped_nan", on_model_meshes.EXTREMES, on_model_meshes.would_drop_nan,
         fallback.run_whole),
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
    result = OpCall(op, args, kwargs, (rule for rule in RULES if rule.ops is COMPOSITES)).proceed()
    if result is not NotImplemented:
        return result
    if original is None:
        return op._op_dk(names.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    return original(*args, **kwargs)


def find_dispatch_rule(original: Callable[..., Any], registered: Any, kind: type) -> Any:
    """A `register_torch_dispatch` rule is the one hook that comes before DTensor's dispatcher. This
    is one for each op that has none."""
    if kind is DTensor:
        planner.catch_up()
    if (rule := original(registered, kind)) is not None:
        return rule
    if conjugates.was_traced and kind is names.FirstCallMode:
        return conjugates.run_checked
    return _before_dispatcher if kind is DTensor else None


def _before_dispatcher(kind: type, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    rules = _rules_for(op, True)
    return OpCall(op, args, kwargs or {}, iter(rules)).proceed() if rules else NotImplemented


def hide_from_dynamo() -> None:
    """Torch calls these itself, and Dynamo would compile them between two graphs."""
    compiler.never_compile(
        _before_dispatcher, conjugates.run_checked, replicating.Scope.call_eagerly
    )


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
    call = OpCall(
        op, args, kwargs, iter(_rules_for(op, False)), functools.partial(planner.make, plan)
    )
    is_handled = op in dispatcher._custom_op_handlers  # which then wants a plan
    if is_handled or not specs.is_ours(call.inputs[0]):
        return plan()
    for each in call.inputs if planner.is_symbolic(call) else ():
        guards.note_lengths(each)
    return call.proceed()
