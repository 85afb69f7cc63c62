"""Ops on an empty shard. Many kernels refuse one, and that rank alone would raise."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from fused_gather._dtensor import fallback, specs

# What a model does to a sharded sequence, besides views and pointwise ops. Their kernels take it.
_SAFE = {
    *("mm", "addmm", "bmm", "sum", "mean", "cat", "stack", "embedding", "embedding_dense"),
    *("native_layer_norm", "_fused_rms_norm", "_softmax", "_log_softmax", "slice", "select"),
    *("_to_copy", "clone", "_unsafe_view", "copy", "fill", "equal"),
}


def may_fail(op: Any, inputs: Any) -> bool:
    name = op.overloadpacket.__name__.removesuffix("_data").removesuffix("_backward")
    if op.namespace != "aten" or name in _SAFE or name.startswith(("new_", "_foreach_")):
        return False
    if op.is_view or name.endswith("_like") or torch.Tag.pointwise in op.tags:
        return False
    return any(map(specs.empty_dims, inputs))


def run_whole(op: Any, args: Any, kwargs: Any, planned: Any) -> Any:
    """The results are sharded as they would be at any other length."""

    def shard(result: Any, spec: Any) -> Any:
        if not isinstance(result, DTensor) or spec is None:
            return result
        return specs.place(result, [Replicate() if p.is_partial() else p for p in spec.placements])

    results = fallback.run_whole(op, args, kwargs, is_logged=False)
    if isinstance(results, tuple | list):
        return type(results)(map(shard, results, planned))
    return shard(results, planned)
