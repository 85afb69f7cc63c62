"""Readies torch's compiler for our ops, the first time that it meets one."""

import functools
from collections.abc import Callable
from typing import Any

from torch import fx

from fused_gather._torch import long_sums, names, passes, short_shards, tiling
from fused_gather._torch.patch import Patch

PATCHES = [
    *passes.PATCHES,
    *short_shards.PATCHES,
    *long_sums.PATCHES,
    *([tiling.PATCH] if tiling.IS_NEEDED else []),
]
_undos: dict[Patch, Callable[[], None]] = {}


def is_compiling() -> bool:
    """Unlike torch.compiler.is_compiling(), also below Dynamo."""
    return names.TracingContext.try_get() is not None


def is_packaging() -> bool:
    """Whether the graph is for AOTInductor."""
    # Found late: eager users never need Inductor.
    return bool(names.find("torch._inductor.virtualized:V").aot_compilation)


def joint_graph_patch(rewrite: Callable[[fx.Graph], bool]) -> Patch:
    """Runs `rewrite` before Inductor's own, and leaves the config's custom passes to the user.

    It returns whether it changed the graph.
    """

    def rewrite_first(
        original: Callable[..., Any], graph: fx.GraphModule, *args: Any, **kwargs: Any
    ) -> Any:
        if rewrite(graph.graph):
            graph.recompile()
        return original(graph, *args, **kwargs)

    return Patch("torch._inductor.compile_fx", "joint_graph_passes", "graph, ...", rewrite_first)


def apply_patches() -> None:
    """The plain functions need them, so they do not depend on enable()."""
    for patch in [patch for patch in PATCHES if not patch.is_applied()]:
        _undos[patch] = patch.apply()


def undo_patches() -> None:
    """The next trace of one of our ops applies them again."""
    while _undos:
        _undos.popitem()[1]()


@functools.cache
def register_collective(op: Any) -> None:
    """Inductor keeps its collective kernels in order, and overlaps them up to their wait."""
    # Found late: the import takes seconds, and eager users never need it.
    create_kernel = names.find("torch._inductor.ir:_CollectiveKernel.create_out_of_place")
    create_box = names.find("torch._inductor.ir:TensorBox.create")
    register_lowering = names.find("torch._inductor.lowering:register_lowering")
    names.require(create_kernel, create_box)
    register_lowering(op, type_promotion_kind=None)(
        lambda *args: create_box(create_kernel(op, *args))
    )
