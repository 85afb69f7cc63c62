"""Every change that we make to torch. docs/patches.md says what goes wrong without each."""

from dataclasses import dataclass
from functools import partial

import torch

from fused_gather._compiler import hooks
from fused_gather._compiler.safety import cache_key, exports, passes, schedule
from fused_gather._dtensor.aliases import gathered_views
from fused_gather._dtensor.keep_sharded import styles
from fused_gather._dtensor.ops import parameters, planner, scalars, sequences, table
from fused_gather._dtensor.redistribution import (
    flattened,
    from_local,
    local_map,
    placements,
    unshard,
)
from fused_gather._dtensor.tracing import disk_cache, guards, shims
from fused_gather._ops import anchors, deferred, replays
from fused_gather._patches.changes import (
    Change,
    Entries,
    OnRead,
    Override,
    Rebind,
    Registration,
    Setting,
    SwapCode,
    Wrap,
)
from fused_gather._patches.torch_bugs import (
    before_2_12,
    before_2_13,
    before_2_14,
    before_2_15,
    before_2_16,
    unused_outputs,
)
from fused_gather._torch import TORCH_VERSION, names


@dataclass(frozen=True)
class Patch:
    # What needs it: "enable", one of its options, or a first use, such as "compile".
    feature: str
    # The scenario of tests/patches/scenarios that fails without it.
    test: str
    change: Change
    # What is lost without it, if no result depends on it.
    saves: str = ""
    # The first version of torch that does not need it.
    before: tuple[int, int] | None = None
    # The first version that does.
    since: tuple[int, int] = (2, 11)

    @property
    def is_needed(self) -> bool:
        return self.since <= TORCH_VERSION and (self.before is None or TORCH_VERSION < self.before)


aten = torch.ops.aten
_INDUCTOR, _TENSOR = "torch._inductor", "torch.distributed.tensor"
_SHARD, _ON_MESH = f"{_TENSOR}.placement_types:Shard", "self, local_tensor, mesh, mesh_dim"
_DISPATCHER, _TRACER = f"{_TENSOR}._dispatch:OpDispatcher", "torch.fx.experimental.proxy_tensor"
_COMPOSITE = (
    names.DispatchKey.CompositeImplicitAutograd if names.exists(names.DispatchKey) else None
)
_ESTIMATES = "scheduling our collectives by measured times"

# fmt: off
PATCHES = [
    Patch("compile", "equal_inputs", Rebind(
        "torch._functorch.compile_utils:fx_graph_cse", "fx_g, ...", passes.merge_like_identities)),
    Patch("compile", "backward_collective", Setting(
        "torch._functorch.config:joint_custom_pass", hooks.BeforePartition, hooks.unchain)),
    Patch("compile", "pipeline_order", Wrap(
        f"{_INDUCTOR}.comms:decide_global_ordering_of_comms", "nodes, ...",
        schedule.keep_ranks_in_step)),
    Patch("compile", "cached_transport", Setting(
        "torch.compiler.config:cache_key_tag", cache_key.add_to_tag, cache_key.remove_from_tag)),
    Patch("compile", "exported_squeeze", Entries(
        "torch._decomp:decomposition_table", {aten.squeeze.dims: exports.refuse_unknown_squeeze})),
    Patch("compile", "narrow_copies", Setting(
        f"{_INDUCTOR}.config:joint_custom_pre_pass", hooks.with_rewrites, hooks.unchain),
        saves="moving the copies around a matmul, async TP, and sharing cuDNN's plans,"),
    Patch("compile", "many_graphs", Setting(
        "torch._dynamo.config:recompile_limit", hooks.raise_limit, hooks.restore_limit),
        saves="room for the graphs of short lengths"),
    Patch("compile", "gpu_loops", Wrap(
        f"{_INDUCTOR}.tiling_utils:get_pw_red_splits", "n, pointwise_numel, ...",
        before_2_12.split_with_like_forms), saves="GPU code for some symbolic lengths",
        before=(2, 12)),
    Patch("compile", "multiple_of_a_shard", Wrap(
        f"{_INDUCTOR}.sizevars:SizeVarAllocator.statically_known_multiple_of",
        "self, numerator, denominator", before_2_14.find_common_factor),
        saves="GPU code for the last shard", since=(2, 12), before=(2, 14)),
    Patch("own_collective", "estimate_on_graph", Wrap(
        f"{_INDUCTOR}.comm_analysis:estimate_nccl_collective_runtime_from_fx_node",
        "fx_node, override_size, use_nccl_estimator, ...", passes.estimate_by_formula),
        saves=_ESTIMATES),
    Patch("own_collective", "estimate_by_benchmark", Wrap(
        f"{_INDUCTOR}.fx_passes.node_runtime_estimation:benchmark_collective_with_cuda_events",
        "n, ...", passes.skip_benchmark), saves=_ESTIMATES),
    Patch("own_collective", "estimate_in_scheduler", Wrap(
        f"{_INDUCTOR}.scheduler:estimate_nccl_collective_runtime_nccl_estimator", "snode",
        passes.skip_simulation), saves=_ESTIMATES),
    Patch("freezing", "frozen_weights", Wrap(
        f"{_INDUCTOR}.constant_folding:ConstantFolder._deduce_value", "self, node",
        passes.never_fold)),
    Patch("split_model", "unused_output", Wrap(
        "torch._functorch._aot_autograd.runtime_wrappers:RuntimeWrapper.post_compile",
        "self, compiled_fn, aot_config, runtime_metadata",
        unused_outputs.give_them_gradients)),
    Patch("split_model", "random_float", Wrap(
        "torch._dynamo.variables.builder:VariableBuilder.wrap_unspecialized_primitive",
        "self, value", before_2_15.trace_as_double), before=(2, 15)),

    Patch("gathered_view", "stale_view", OnRead(
        f"{_TENSOR}:DTensor._local_tensor", gathered_views.refresh)),
    Patch("gather_batch", "rank_without_rows", Wrap(
        "torch.autograd:_engine_run_backward", "t_outputs, args, kwargs", anchors.add_to_inputs)),
    Patch("async_op", "pickled_result", Entries(
        "copyreg:dispatch_table", dict.fromkeys(deferred.KINDS, deferred.reduce), adds_keys=True)),
    Patch("async_op", "negative_view", Registration(
        "torch:ops.aten._neg_view", deferred.register_negative_view)),
    *(Patch("gpu_call", "other_replay", Wrap(
        f"torch.cuda:CUDAGraph.{name}", "self, ...", partial(before_2_16.call_first, hook)),
        before=(2, 16))
      for name, hook in [("capture_begin", replays.begin_capture),
                         ("capture_end", replays.end_capture), ("replay", replays.note_replay)]),

    Patch("enable", "gather", Wrap(
        f"{_SHARD}._to_replicate_tensor", f"{_ON_MESH}, current_logical_shape",
        placements.to_replicate_tensor)),
    Patch("enable", "reduce_scatter", Wrap(
        f"{_SHARD}._reduce_shard_tensor", "self, tensor, mesh, reduce_op, mesh_dim",
        placements.reduce_shard_tensor)),
    Patch("enable", "all_to_all", Wrap(
        f"{_SHARD}._to_new_shard_dim", f"{_ON_MESH}, current_logical_shape, new_shard_dim",
        placements.to_new_shard_dim)),
    Patch("enable", "replicate_to_shard", Wrap(
        f"{_SHARD}._replicate_to_shard", f"{_ON_MESH}, shard_index",
        placements.replicate_to_shard)),
    Patch("enable", "shard_size", Wrap(
        f"{_SHARD}.local_shard_size_and_offset", "curr_local_size, num_chunks, rank",
        placements.local_shard_size_and_offset)),
    Patch("enable", "flattened_mesh", Wrap(
        f"{_TENSOR}._redistribute:_optimize_transform_infos", "transform_infos, device_mesh, ...",
        flattened.tell_what_was_merged)),
    Patch("enable", "uneven_loss", Wrap(
        f"{_DISPATCHER}._propagate_op_sharding_dispatch_slow_path",
        "self, op_call, args, kwargs, op_info, try_cache", table.plan_or_run)),
    Patch("enable", "handled_ops", Wrap(
        "torch._library.simple_registry:GenericTorchDispatchRuleHolder.find",
        "self, torch_dispatch_class", table.find_dispatch_rule)),
    Patch("enable", "lone_reader", Override(
        f"{_TENSOR}:DTensor.item",
        dict.fromkeys(scalars.METHODS, scalars.read_or_refuse) | {"data": parameters.set_data})),
    Patch("enable", "growing_batch", Wrap(
        f"{_TENSOR}._ops.utils:is_tensor_shardable", "shape, spec, ...", planner.is_shardable),
        saves="one graph for batches shorter and longer than the mesh"),
    Patch("enable", "cheapest_plan", Wrap(
        f"{_TENSOR}._collective_utils:spec_to_bytes", "spec", planner.weigh_bytes),
        saves="one graph for short and long tensors"),
    *(Patch("enable", f"replicated_{op.overloadpacket.__name__}", Entries(
        f"torch:ops.{op}.py_kernels", {_COMPOSITE: partial(table.before_decomposing, op)},
        adds_keys=True), saves="multiplying a shard by a replicated weight without a gather")
      for op in table.COMPOSITES),
    Patch("enable", "local_gradient", Wrap(
        f"{_TENSOR}._api:_ToTorchTensor.backward", "ctx, grad_output",
        guards.keep_forward_strides)),
    Patch("enable", "sequence_attention", Registration(
        "torch:ops.aten.scaled_dot_product_attention", sequences.register),
        saves="attention on sequence shards without a gather"),
    Patch("enable", "stale_length", Wrap(
        "torch._dynamo.guards:GuardBuilder.DTENSOR_SPEC_MATCH", "self, guard",
        guards.guard_global_shape)),
    Patch("enable", "shard_as_input", Wrap(
        "torch._dynamo.variables.builder:_automatic_dynamic", "e, tx, ...",
        guards.vary_shards_with_the_whole)),
    Patch("enable", "cached_mesh", Wrap(
        "torch._functorch._aot_autograd.autograd_cache:autograd_cache_key",
        f"{'gm' if TORCH_VERSION < (2, 12) else 'mod'}, example_inputs, ...", disk_cache.make_key)),
    Patch("enable", "local_map_length", SwapCode(
        f"{_TENSOR}.experimental._func_map:_local_map_wrapped", local_map.PARAMETERS,
        local_map.keep_lengths)),
    Patch("enable", "unshard", Rebind(
        f"{_TENSOR}.experimental._context_parallel._attention:context_parallel_unshard",
        "mesh, buffers, seq_dims, load_balancer", unshard.unshard)),
    Patch("enable", "last_token", Wrap(
        f"{_TENSOR}._dtensor_spec:DTensorSpec._hash_impl", "self", shims.hash_symbolic_strides)),
    Patch("enable", "last_token_after_eager", Wrap(
        f"{_TENSOR}._dtensor_spec:DTensorSpec.__eq__", "self, other", shims.compare_hashes_first)),
    Patch("enable", "size_equals_a_symbol", Wrap(
        f"{_TRACER}:set_proxy_slot", "obj, tracer, proxy", before_2_16.keep_first_source),
        before=(2, 16)),
    Patch("enable", "size_from_its_formula", Wrap(
        f"{_TRACER}:_build_proxy_for_sym_expr", "tracer, expr, out", shims.rebuild_any_size),
        before=(2, 15)),
    Patch("enable", "stray_lookup", Wrap(
        f"{_TENSOR}._sharding_prop:ShardingPropagator._propagate_tensor_meta_non_cached",
        "self, op_schema", before_2_13.infer_without_tracing), before=(2, 13)),
    Patch("enable", "output_strides", Wrap(
        "torch._functorch._aot_autograd.schemas:SubclassCreationMeta.compute_outer_size_and_stride",
        "self, all_args, curr_start_idx", before_2_12.read_strides_after_sizes), before=(2, 12)),

    Patch("keep_sharded", "default_plan", SwapCode(
        f"{_TENSOR}.parallel.api:parallelize_module", "module, device_mesh, parallelize_plan, ...",
        styles.parallelize)),
    Patch("exchange_sizes", "guessed_shape", Wrap(
        f"{_TENSOR}._api:_FromTorchTensor.forward",
        "ctx, input, device_mesh, placements, run_check, shape, stride, ...",
        from_local.learn_shape)),
]
# fmt: on
