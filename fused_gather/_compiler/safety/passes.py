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

# In a node's meta. Two collectives may be merged only if they have the same value for it.
IDENTITY = "fused_gather_identity"
_merges_by_storage = contextvars.ContextVar("merges_by_storage", default=False)


@contextlib.contextmanager
def merging_by_storage() -> Iterator[None]:
    """Lets collectives of one and the same tensor be merged, as stock DTensor's are."""
    token = _merges_by_storage.set(True)
    try:
        yield
    finally:
        _merges_by_storage.reset(token)


def protect_latest(op: Any, source: Tensor | None, meta: dict[str, Any]) -> None:
    """Marks the node that was just traced for `op`, whose data came from `source`."""
    if (mode := names.get_proxy_mode()) is None:
        return
    node = next(node for node in reversed(mode.tracer.graph.nodes) if node.target is op)
    node.meta.update(meta)
    if _merges_by_storage.get() and isinstance(source, names.FunctionalTensor):
        node.meta[IDENTITY] = f"storage {source.from_functional().untyped_storage()._cdata}"
    else:
        node.meta[IDENTITY] = f"node {node.name}"


def hide_constant(tensor: Tensor) -> Tensor:
    """While tracing, torch runs for real any op on a constant of one element or none. The copy
    goes to zeros: no two `empty`s are merged, so this rank would keep collectives that its peers
    merge."""
    if not names.statically_known_true(tensor.numel() <= 1):
        return tensor
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def is_ours(target: Any) -> bool:
    return getattr(target, "namespace", None) == "fused_gather"


def holds_ours(graph: fx.Graph) -> bool:
    return any(IDENTITY in node.meta or is_ours(node.target) for node in graph.nodes)


def merge_like_identities(
    original: Callable[..., fx.Graph], graph: fx.Graph, *args: Any, **kwargs: Any
) -> fx.Graph:
    """The pass compares arguments, so for its duration the identity is one."""
    for node in graph.nodes:
        if IDENTITY in node.meta:
            node.update_kwarg(IDENTITY, node.meta[IDENTITY])
    merged = original(graph, *args, **kwargs)
    for node in (*graph.nodes, *merged.nodes):
        if IDENTITY in node.kwargs:
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != IDENTITY}
    return merged


def never_fold(original: Callable[..., Any], folder: Any, node: fx.Node) -> Any:
    return folder.unknown_value if IDENTITY in node.meta else original(folder, node)


def pin_to_the_backward(graph: fx.Graph) -> None:
    """The partitioner runs in the forward pass whatever it can, if the result is cheap to save. On
    an empty rank that can be a collective, or the only use of one that a checkpoint recomputes."""
    if not holds_ours(graph):
        return
    recomputed: set[fx.Node] = set()
    # A pass that turns a symbolic float into a tensor leaves its new nodes with no tag.
    of_the_forward: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in of_the_forward or node.meta.get("partitioner_tag") == "is_forward":
            of_the_forward.update(node.all_input_nodes)
    for node in graph.nodes:
        is_torchs = getattr(node.target, "namespace", None) == "_c10d_functional"
        is_needed = IDENTITY in node.meta or recomputed & set(node.all_input_nodes)
        if not (is_torchs or is_needed):
            continue
        # The backward of an autograd.Function has no tag.
        tag = node.meta.get("partitioner_tag", "is_backward" if is_needed else None)
        tag = "is_forward" if node in of_the_forward else tag
        is_size = isinstance(node.meta.get("val"), int | torch.SymInt)
        if names.must_recompute(node):
            recomputed.add(node)
        elif tag == "is_backward" and not is_size:
            node.meta["partitioner_tag"] = "must_be_in_backward"


# The estimators run a collective on a dummy input, which our ops refuse. Without a measurement the
# schedulers use their formula.


def estimate_by_formula(
    original: Callable[..., float],
    fx_node: fx.Node,
    override_size: int | None = None,
    use_nccl_estimator: bool = True,
    **kwargs: Any,
) -> float:
    use_nccl_estimator &= not is_ours(fx_node.target)
    return original(fx_node, override_size, use_nccl_estimator, **kwargs)


def skip_benchmark(original: Callable[..., Any], n: fx.Node, *args: Any, **kwargs: Any) -> Any:
    return (None, "") if is_ours(n.target) else original(n, *args, **kwargs)


def skip_simulation(original: Callable[..., float | None], snode: Any) -> float | None:
    return None if is_ours(snode.node.op_overload) else original(snode)
