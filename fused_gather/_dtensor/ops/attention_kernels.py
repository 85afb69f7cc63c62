"""The kernels behind `scaled_dot_product_attention`."""

import math
from typing import Any

from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._dtensor.ops import fallback
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import names

_HEADS = 1


def is_attention(op: Any) -> bool:
    return op.overloadpacket.__name__.startswith("_scaled_dot_product_")


def is_context_parallel() -> bool:
    """Whether torch's own `context_parallel()` is on, whose shards need not be in order."""
    return names.flash_attention in DTensor._op_dispatcher._custom_op_handlers


def lacks_ring(call: OpCall) -> bool:
    """Its handlers take the kernels that it supports, so those never come here."""
    return is_context_parallel() and any(2 in specs.splits_of(each) for each in call.inputs)


def refuse(call: OpCall) -> Any:
    raise NotImplementedError(
        f"torch's context_parallel() has no ring for {call.op}, which got "
        f"{fallback.describe(call.inputs)}; run it on GPUs, or leave that context and pass "
        "DTensors that are sharded along the sequence"
    )


def _head_ranks(call: OpCall) -> int:
    """How many ranks torch's plan splits the heads over."""
    planned = next(spec for x, spec in call.moves if x is call.given["query"])
    return math.prod(specs.splits_of(planned).get(_HEADS, ()))


def parts_groups(call: OpCall) -> bool:
    """Each key's head serves a group of the query's. Torch splits both by `torch.chunk`, which
    keeps them together only where the ranks divide the keys' heads."""
    if call.plan is None or not isinstance(query := call.given["query"], DTensor):
        return False
    heads = call.given["key"].size(_HEADS)
    return heads != query.size(_HEADS) and heads % _head_ranks(call) != 0


def run_ungrouped(call: OpCall) -> Any:
    """With a key and a value for each head of the query, the work stays split."""
    heads = call.given["key"].size(_HEADS)
    group = call.given["query"].size(_HEADS) // heads

    def repeat(tensor: DTensor) -> DTensor:
        tensor = specs.gather(tensor, [_HEADS])
        local = tensor._local_tensor.repeat_interleave(group, _HEADS)
        shape = [tensor.size(0), heads * group, *tensor.shape[2:]]
        return specs.wrap(local, call.mesh, tensor.placements, shape)

    results = call.again(key=repeat(call.given["key"]), value=repeat(call.given["value"]))
    if not call.name.endswith("_backward"):
        return results
    summed = [specs.gather(x, [_HEADS]).unflatten(_HEADS, (heads, -1)).sum(2) for x in results[1:3]]
    return results[0], *summed, *results[3:]
