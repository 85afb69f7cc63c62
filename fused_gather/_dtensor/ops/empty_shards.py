"""Ops on an empty shard. Many kernels refuse one, and that rank alone would raise."""

from typing import Any

import torch

from fused_gather._dtensor import specs
from fused_gather._dtensor.ops import fallback
from fused_gather._dtensor.ops.call import OpCall

# What a model does to a sharded sequence, besides views and pointwise ops. Their kernels take it.
_SAFE = {
    *("mm", "addmm", "bmm", "sum", "mean", "cat", "stack", "embedding", "embedding_dense"),
    *("native_layer_norm", "_fused_rms_norm", "_softmax", "_log_softmax", "slice", "select"),
    *("_to_copy", "clone", "_unsafe_view", "copy", "fill", "equal"),
}


def may_refuse(op: Any) -> bool:
    name = op.overloadpacket.__name__.removesuffix("_data").removesuffix("_backward")
    if op.namespace != "aten" or name.removesuffix("_") in _SAFE or not fallback.serves(op):
        return False
    if name.startswith(("new_", "_foreach_", "_fused_", "zero_")) or name.endswith("_like"):
        return False
    return not (op.is_view or torch.Tag.pointwise in op.tags)


def meets_one(call: OpCall) -> bool:
    is_served = call.plan is not None and not fallback.draws(call)
    return is_served and any(specs.empty_dims(spec) for _, spec in call.moves)
