"""Keeps the compiler's passes from merging, folding, moving or running a collective of ours.

They judge by one rank's graph. Two inputs can be equal, or one can be a constant, on that rank
alone, and its peers would then wait for a collective that it never runs.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fused_gather._torch import names
from fused_gather._torch.patch import Patch

# In a node's meta. Two collectives may be merged only if they have the same value for it.
_IDENTITY = "fused_gather_identity"
_merges_by_storage = contextvars.ContextVar("merges_by_storage", default=False)


@contextlib.contextmanager
def merging_by_storage() -> Iterator[None]:
    """Lets collectives of one and the same tensor be merged, as stock DTensor's are."""
    token = _merges_by_storage.set(True)
    try:
        yield
    finally:
        _merges_by_storage.reset(token)


def protect_latest(op: Any, source: Tensor) -> None:
    """Marks the node that was just traced for `op`, whose data came from `source`."""
    if (mode := names.get_proxy_mode()) is None:
        return
    nodes = mode.tracer.graph.nodes
    node = next(node for node in reversed(nodes) if node.target is op)
    if _merges_by_storage.get() and isinstance(source, names.FunctionalTensor):
        node.meta[_IDENTITY] = f"storage {source.from_functional().untyped_storage()._cdata}"
    else:
        node.meta[_IDENTITY] = f"node {node.name}"


def hide_constant(tensor: Tensor) -> Tensor:
    """While tracing, torch runs for real any op on a constant of one element or none."""
    if not names.statically_known_true(tensor.numel() <= 1):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _merge_like_identities(
    original: Callable[..., fx.Graph], graph: fx.Graph, *args: Any, **kwargs: Any
) -> fx.Graph:
    """The pass compares arguments, so for its duration the identity is one."""
    for node in graph.nodes:
        if _IDENTITY in node.meta:
            node.update_kwarg(_IDENTITY, node.meta[_IDENTITY])
    merged = original(graph, *args, **kwargs)
    for node in (*graph.nodes, *merged.nodes):
        if _IDENTITY in node.kwargs:
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != _IDENTITY}
    return merged


def _never_fold(original: Callable[..., Any], folder: Any, node: fx.Node) -> Any:
    return folder.unknown_value if _IDENTITY in node.meta else original(folder, node)


def _is_ours(target: Any) -> bool:
    return getattr(target, "namespace", None) == "fused_gather"


def _is_collective(node: fx.Node) -> bool:
    return _IDENTITY in node.meta or getattr(node.target, "namespace", None) == "_c10d_functional"


def _pin_to_the_backward(
    original: Callable[..., Any], joint_module: fx.GraphModule, *args: Any, **kwargs: Any
) -> Any:
    """The partitioner runs in the forward pass whatever it can, if the result is cheap to save. On
    an empty rank that can be a collective, or the only use of one that a checkpoint recomputes."""
    from torch._functorch.partitioners import must_recompute

    nodes = joint_module.graph.nodes
    is_ours = any(_IDENTITY in node.meta or _is_ours(node.target) for node in nodes)
    recomputed: set[fx.Node] = set()
    for node in nodes if is_ours else ():
        if not (_is_collective(node) or recomputed.intersection(node.all_input_nodes)):
            continue
        if must_recompute(node):
            recomputed.add(node)
        elif node.meta.get("partitioner_tag") == "is_backward" and not _is_size(node):
            node.meta["partitioner_tag"] = "must_be_in_backward"
    return original(joint_module, *args, **kwargs)


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt)


# The estimators run a collective on a dummy input, which our ops refuse. Without a measurement the
# schedulers use their formula.


def _estimate_by_formula(
    original: Callable[..., float],
    fx_node: fx.Node,
    override_size: int | None = None,
    use_nccl_estimator: bool = True,
    **kwargs: Any,
) -> float:
    use_nccl_estimator &= not _is_ours(fx_node.target)
    return original(fx_node, override_size, use_nccl_estimator, **kwargs)


def _skip_benchmark(original: Callable[..., Any], n: fx.Node, *args: Any, **kwargs: Any) -> Any:
    return (None, "") if _is_ours(n.target) else original(n, *args, **kwargs)


def _skip_simulation(original: Callable[..., float | None], snode: Any) -> float | None:
    return None if _is_ours(snode.node.op_overload) else original(snode)


PATCHES = [
    Patch("torch._functorch.partitioners", "fx_graph_cse", "fx_g, ...", _merge_like_identities),
    Patch(
        "torch._functorch.partitioners", "classify_nodes", "joint_module, ...", _pin_to_the_backward
    ),
    Patch("torch._inductor.freezing", "fx_graph_cse", "fx_g, ...", _merge_like_identities),
    Patch(
        "torch._inductor.constant_folding:ConstantFolder",
        "_deduce_value",
        "self, node",
        _never_fold,
    ),
    Patch(
        "torch._inductor.comm_analysis",
        "estimate_nccl_collective_runtime_from_fx_node",
        "fx_node, override_size, use_nccl_estimator, ...",
        _estimate_by_formula,
    ),
    Patch(
        "torch._inductor.fx_passes.node_runtime_estimation",
        "benchmark_collective_with_cuda_events",
        "n, ...",
        _skip_benchmark,
    ),
    Patch(
        "torch._inductor.scheduler",
        "estimate_nccl_collective_runtime_nccl_estimator",
        "snode",
        _skip_simulation,
    ),
]
