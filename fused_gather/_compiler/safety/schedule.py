"""What Inductor's scheduler must know of a graph whose ranks differ."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

from fused_gather._compiler.rewrites import rows
from fused_gather._compiler.safety import ledger, packages, passes
from fused_gather._ops import ops
from fused_gather._torch import names

_FEWEST_ROWS_TO_FUSE = 4096  # as in torch
_NO_CUDA_GRAPHS = (
    "fused_gather runs this graph without CUDA graphs: NCCL needs all ranks to record alike, but "
    "their sizes can change at different calls. To have them, compile with dynamic=False, and "
    "keep all_to_all_ragged out of the function"
)


def keep_ranks_in_step(original: Callable[..., Any], nodes: list[Any], *args: Any) -> Any:
    """Torch fixes the order of plain collectives. It leaves that of pipelines to heuristics, which
    agree between ranks only if their shapes do."""
    graph = names.inductor("virtualized:V").graph
    if passes.holds_ours(graph.module.graph):
        is_collective = names.inductor("utils:contains_collective")
        sending = [node for node in nodes if is_collective(node) or _sends_within(node)]
        for first, second in itertools.pairwise(sending):
            result = next(iter(second.get_buffer_names()))
            for name in first.get_buffer_names():
                second.add_fake_dep(names.inductor("dependencies:WeakDep")(name, result, True))
        ledger.enter_calls(graph, sending)
        packages.stop_at_errors(graph)
        if graph.sizevars.shape_env.var_to_range:
            _fuse_without_guards(graph, nodes)
        if sending and names.inductor_config.triton.cudagraphs and _may_differ_by_rank(graph):
            graph.disable_cudagraphs_reason = _NO_CUDA_GRAPHS
            warnings.warn(_NO_CUDA_GRAPHS, stacklevel=1)
    return original(nodes, *args)


def _fuse_without_guards(graph: Any, nodes: list[Any]) -> None:
    """Torch fuses a norm's two reductions only above some number of rows, and guards on that, so
    ranks would compile again at different calls. Either is right, so the first call decides.
    Torch's settings for that would reach every graph."""
    rows = [node.group[1][0] for node in nodes if node.is_gpu() and node.is_reduction()]
    hints = [graph.sizevars.optimization_hint(each) for each in rows if each.free_symbols]
    has_few = max(hints, default=_FEWEST_ROWS_TO_FUSE) < _FEWEST_ROWS_TO_FUSE
    setting = {"triton.mix_order_reduction": False} if has_few else {}
    setting["triton.mix_order_reduction_non_strict_mode"] = True
    graph.scheduler.fuse_nodes = names.inductor_config.patch(setting)(graph.scheduler.fuse_nodes)


def _sends_within(node: Any) -> bool:
    """A pipeline, an exchange of halos, or the comparison of a split model's inputs."""
    op = str(getattr(node.node, "op_overload", None))
    ours = (f"fused_gather._{each}_" for each in ("pipelined", "fetch", "compare"))
    return op.startswith(("symm_mem.fused_", *ours))


def _may_differ_by_rank(graph: Any) -> bool:
    """A static graph serves the same calls on all ranks, but for a token exchange's."""
    exchanges = graph.module.graph.find_nodes(op="call_function", target=ops._all_to_all.started)
    has_own_sizes = any(rows.arguments_of(node)["send_sizes"] for node in exchanges)
    return has_own_sizes or bool(graph.sizevars.shape_env.var_to_range)
