"""How each scenario fails without its patch: a pattern for "Type: message" and "at statement"."""

# Torch writes that guard in either way.
_ON_PARITY = r"^RecompileError: .*( % 2\) == 0|== 2\*x._local_tensor.size)"
_MERGED = r"^AssertionError: assert 1 == 2.*all_gather"
_GATHERS = r"^AssertionError: assert not \[all_gather"
_RUNS_IT = "^AssertionError: torch would now run it"
_WRONG_VALUES = "^AssertionError: Tensor-likes are not close"

FAILURES = {
    "equal_inputs": _MERGED,
    "backward_collective": _GATHERS,
    "pipeline_order": r"^AssertionError: .*at assert first.get_name\(\) in second.ancestors",
    "cached_transport": r"^AssertionError: assert \[False, True, True\]",
    "exported_squeeze": "^Failed: DID NOT RAISE",
    "narrow_copies": r"^AssertionError: assert \[64\] == \[8\]",
    "many_graphs": "^FailOnRecompileLimitHit",
    "estimate_on_graph": _RUNS_IT,
    "estimate_by_benchmark": _RUNS_IT,
    "estimate_in_scheduler": _RUNS_IT,
    "gpu_loops": "^InductorError: AssertionError.*at assert .*pointwise_numel",
    "multiple_of_a_shard": r"^AssertionError: .*at assert is_multiple\(4096",
    "frozen_weights": r"^AssertionError: assert 0 == 1.*all_gather",
    "rank_without_rows": '^AssertionError: .*at assert "fused_gather::_reduce_scatter" in',
    "pickled_result": "^AssertionError: .*at assert result.completed",
    "negative_view": _WRONG_VALUES,
    "other_replay": "^Failed: DID NOT RAISE",
    "gather": _ON_PARITY,
    "reduce_scatter": _ON_PARITY,
    "all_to_all": _ON_PARITY,
    "replicate_to_shard": r"^RecompileError: .* // 4\)\) == 2",
    "shard_size": _ON_PARITY,
    "flattened_mesh": "^ValueError: rank 3 of 4 holds 2 rows",
    "uneven_loss": _WRONG_VALUES,
    "handled_ops": "^IndexError: .* to have non-zero size",
    "stale_view": _WRONG_VALUES,
    "lone_reader": "^Failed: DID NOT RAISE",
    "growing_batch": r"^RecompileError: .*size\(\)\[0\] <= 7",
    "cheapest_plan": "^RecompileError: .* / 1024.0",
    "replicated_linear": _GATHERS,
    "replicated_matmul": _GATHERS,
    "local_gradient": r"^RecompileError: .*(distributed/tensor/_api.py|// 2\)+ == .*_run_backward)",
    "random_float": _WRONG_VALUES,
    "unused_output": "^RuntimeError: .*guessed its.metadata incorrectly",
    "sequence_attention": r"^AssertionError: assert Counter.*all_gather",
    "stale_length": r"^AssertionError: assert \[6, 6\] == \[6, 7\]",
    "shard_as_input": "^RecompileError: .*size mismatch at index 0",
    "cached_mesh": r"^AssertionError: assert \[False, (False, False|True, True)\]",
    "local_map_length": r"^AssertionError: .*at assert .*\.shape ==",
    "unshard": r"^AssertionError: assert False.*generator object unshard",
    "last_token": "^TorchRuntimeError: .*unhashable",
    # By chance, the lookup meets the plan of another length or of the traced one.
    "last_token_after_eager": r"^RecompileError: .*(4\*x.size\(\)\[1\]\) !=|sizes .*1: 300,)",
    "size_equals_a_symbol": "^BackendCompilerFailed: .*RecursionError",
    # Torch 2.14 drops the third factor instead.
    "size_from_its_formula": r"is not tracked with proxy|assert torch.Size\(\[18\]\) == \(72,\)",
    "stray_lookup": r"^AssertionError: assert 2 == 1.*embedding",
    "output_strides": r"^AssertionError: assert \(6, 4, 1\) == \(24, 4, 1\)",
    "default_plan": r"^AssertionError: assert torch.Size\(\[3, 4\]\) == \(7, 4\)",
    "guessed_shape": r"^AssertionError: .*at assert .*\.shape ==",
}
