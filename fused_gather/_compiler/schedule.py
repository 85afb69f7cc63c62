"""What Inductor's scheduler must know of a graph whose ranks differ."""

import itertools
from collections.abc import Callable
from typing import Any

from fused_gather._compiler import passes
from fused_gather._torch import names

_NO_CUDA_GRAPHS = (
    "fused_gather: NCCL needs all ranks to record alike, but with dynamic sizes their graphs and "
    "shards change at different calls. For CUDA graphs, compile with dynamic=False"
)


def keep_ranks_in_step(original: Callable[..., Any], nodes: list[Any], *args: Any) -> Any:
    """Torch fixes the order of plain collectives. It leaves that of pipelines to heuristics, which
    agree between ranks only if their shapes do."""
    graph = names.inductor("virtualized:V").graph
    if passes.holds_ours(graph.module.graph):
        is_collective = names.inductor("utils:contains_collective")
        sending = [node for node in nodes if is_collective(node) or _is_pipeline(node)]
        for first, second in itertools.pairwise(sending):
            result = next(iter(second.get_buffer_names()))
            for name in first.get_buffer_names():
                second.add_fake_dep(names.inductor("dependencies:WeakDep")(name, result, True))
        if sending and names.inductor_config.triton.cudagraphs and _is_dynamic(graph):
            graph.disable_cudagraphs_reason = _NO_CUDA_GRAPHS
    return original(nodes, *args)


def _is_pipeline(node: Any) -> bool:
    op = getattr(node.node, "op_overload", None)
    return str(op).startswith(("symm_mem.fused_", "fused_gather._pipelined_"))


def _is_dynamic(graph: Any) -> bool:
    return any(each.free_symbols for each in graph.sizevars.shape_env.var_to_range)
