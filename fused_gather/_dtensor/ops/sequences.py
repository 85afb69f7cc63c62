"""`scaled_dot_product_attention` on DTensors that are sharded along the sequence."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from fused_gather._collectives.attention import attention
from fused_gather._dtensor import specs
from fused_gather._dtensor.ops.attention_kernels import is_context_parallel
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import compiler, names

OP = torch.ops.aten.scaled_dot_product_attention.default
_POSITIONS = Shard(2)


def register(library: torch.library.Library) -> None:
    """Above autograd, where the op has yet to choose a kernel."""
    compiler.never_compile(_kernel)
    for key in ("AutogradCPU", "AutogradCUDA"):
        library.impl(OP, _kernel, key)


def _kernel(*args: Any, **kwargs: Any) -> Any:
    if isinstance(args[0], DTensor) and _is_split(given := names.bind(OP, args, kwargs)):
        return _run(**given)
    return OP._op_dk(names.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def is_split_call(call: OpCall) -> bool:
    """In inference mode the op itself reaches DTensor."""
    return _is_split(call.given)


def run_call(call: OpCall) -> Any:
    return _run(**call.given)


def _is_split(given: dict[str, Any]) -> bool:
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    if not all(isinstance(x, DTensor) and x.dim() == 4 for x in (query, key, value)):
        return False
    if query.placements.count(_POSITIONS) != 1 or is_context_parallel() or not specs.is_ours(query):
        return False
    # Other mesh dims may split the batch, where no mask or random number would have to follow.
    may_split_batch = mask is None and given["dropout_p"] == 0
    return (
        all(p == _POSITIONS or p.is_replicate() or (p == Shard(0) and may_split_batch)
            for p in query.placements)
        and all((x.device_mesh, x.placements) == (query.device_mesh, query.placements)
                for x in (key, value))
        and not specs.is_plain(mask)
        and key.shape[:3] == value.shape[:3]
        and query.size(0) == key.size(0)
        and (given["enable_gqa"] or query.size(1) == key.size(1))
    )  # fmt: skip


def _run(query: Any, key: Any, value: Any, attn_mask: Any, enable_gqa: bool, **options: Any) -> Any:
    mesh, placements = query.device_mesh, query.placements
    result = attention(
        query.to_local(),
        key.to_local(),
        value.to_local(),
        query.size(2),
        (mesh, placements.index(_POSITIONS)),
        key_size=None if names.statically_known_true(query.size(2) == key.size(2)) else key.size(2),
        attn_mask=None if attn_mask is None else attn_mask.full_tensor(),
        **options,
    )
    _, heads, size, width = shape = torch.Size([*query.shape[:3], value.size(3)])
    # All ranks claim the memory order of torch's kernels.
    result = result.transpose(1, 2).contiguous().transpose(1, 2)
    stride = size * heads * width, width, heads * width, 1
    return DTensor.from_local(result, mesh, placements, shape=shape, stride=stride)
