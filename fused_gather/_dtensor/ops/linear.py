"""A replicated weight on a sequence shard, as a router or a head has, while tracing.

Torch folds the batch into the rows first. No placement describes that at an uneven length, so we
multiply the shard itself.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Shard

from fused_gather._dtensor.ops.call import OpCall
from fused_gather._dtensor.specs import global_strides
from fused_gather._torch import names


def _operands(call: OpCall) -> list[Any]:
    return [each for each in (*call.args, *call.kwargs.values()) if each is not None]


def is_local(call: OpCall) -> bool:
    tensor, weight, *bias = _operands(call)
    if not all(isinstance(each, DTensor) for each in (tensor, weight, *bias)):
        return False
    sharded = [p.dim for p in tensor.placements if type(p) is Shard and p.dim < tensor.dim() - 1]
    return (
        tensor.dim() > 2
        and weight.dim() == 2
        and all(each.dim() <= 1 for each in bias)
        and any(dim > 0 or not names.has_static_value(tensor.size(0)) for dim in sharded)
        and len(sharded) + sum(p.is_replicate() for p in tensor.placements)
        == len(tensor.placements)
        and all(each.device_mesh == tensor.device_mesh for each in (weight, *bias))
        and all(p.is_replicate() for each in (weight, *bias) for p in each.placements)
    )


def on_own_shard(call: OpCall) -> Tensor:
    op, (tensor, *weights) = call.op, _operands(call)
    summed = [Partial() if p.is_shard() else p for p in tensor.placements]
    local = op(tensor.to_local(), *(each.to_local(grad_placements=summed) for each in weights))
    shape = torch.Size([*tensor.shape[:-1], local.size(-1)])
    stride = global_strides(local, shape)
    return DTensor.from_local(
        local, tensor.device_mesh, tensor.placements, shape=shape, stride=stride
    )
