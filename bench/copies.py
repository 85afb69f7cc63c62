"""Counts the bytes that a step only moves from one layout to another."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.virtualized import V

_LAYOUT_OPS = {
    *("cat", "clone", "constant_pad_nd", "copy", "expand", "getitem", "permute", "reshape"),
    *("slice", "slice_scatter", "split", "split_with_sizes", "view", "wait_tensor"),
    *("_pack_shards", "_pad_shard", "_unpack"),
}


class CopyKernels:
    """An Inductor pass that changes nothing. It adds up what the kernels that only copy write."""

    def __init__(self) -> None:
        self.bytes = 0

    def __call__(self, nodes: list[Any]) -> list[Any]:
        for node in nodes:
            parts = [part.node for part in node.get_nodes()]
            if not node.is_extern() and all(map(_only_copies, parts)):
                numels = (V.graph.sizevars.shape_env.size_hint(part.get_numel()) for part in parts)
                self.bytes += sum(map(int, numels)) * parts[0].get_dtype().itemsize
        return nodes


def _only_copies(buffer: Any) -> bool:
    names = {
        getattr(origin.target, "__name__", "").partition(".")[0]
        for origin in buffer.origins
        if origin.op == "call_function"
    }
    return hasattr(buffer, "data") and bool(names) and names <= _LAYOUT_OPS


def copied_by_ops(step: Callable[[], object]) -> int:
    """Those of torch's copies and of ours, in a bf16 step, without casts and the backend's own."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(
        activities=activities, record_shapes=True, profile_memory=True
    ) as profile:
        step()
    total = 0
    for event in profile.events():
        if event.name in ("fused_gather::pack", "fused_gather::unpack"):
            total += event.concrete_inputs[0]
        elif _is_within(event, "c10d::", "aten::cat", "aten::_to_copy"):
            continue
        elif event.name == "aten::cat":
            total += max(event.cpu_memory_usage, event.device_memory_usage)
        elif event.name == "aten::copy_":
            total += math.prod(event.input_shapes[0]) * torch.bfloat16.itemsize
    return total


def _is_within(event: Any, *prefixes: str) -> bool:
    parent = event.cpu_parent
    return parent is not None and (
        parent.name.startswith(prefixes) or _is_within(parent, *prefixes)
    )
