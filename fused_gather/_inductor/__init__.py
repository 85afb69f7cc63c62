"""What Inductor does with a lowered collective, beyond running it. The wire stays the same."""

from collections.abc import Callable
from typing import Any

from torch import fx

from fused_gather._inductor.narrow_copies import move_copies_to_narrow_sides
from fused_gather._torch import compiler
from fused_gather._torch.patch import Patch


def _rewrite_first(
    original: Callable[..., Any], graph: fx.GraphModule, *args: Any, **kwargs: Any
) -> Any:
    """On the joint graph: the backward pass would otherwise keep the copies alive."""
    if move_copies_to_narrow_sides(graph.graph):
        graph.recompile()
    return original(graph, *args, **kwargs)


compiler.PATCHES.append(
    Patch("torch._inductor.compile_fx", "joint_graph_passes", "graph, ...", _rewrite_first)
)
