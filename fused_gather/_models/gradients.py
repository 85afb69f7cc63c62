"""Keeps the copies of a replicated weight equal, bit for bit.

A weight that meets shards gets a sum over the ranks, which is the same on all. One that meets only
whole tensors gets each rank's own result, and kernels that add with atomics round differently each
time. So there all ranks take the first one's gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fused_gather import _groups
from fused_gather._collectives.all_reduce import broadcast_gradients
from fused_gather._dtensor.scope import map_tensors

# Their gradients are exact, so the result stands for the weight, and may yet meet shards.
EXACT = {
    *("t", "T", "mT", "transpose", "permute", "view", "reshape", "flatten", "squeeze", "unsqueeze"),
    *("to", "type_as", "float", "half", "bfloat16", "contiguous", "add", "__add__", "__radd__"),
}
# No other node holds the gradient that these give their weight.
_OWN_GRADIENT = "embedding", "linear"
_MARK = "_fused_gather_is_weight"


def is_replica(tensor: Tensor, mesh: DeviceMesh) -> bool:
    """The local tensor of a sharded parameter poses as one too, but not by its type."""
    if isinstance(tensor, DTensor):
        is_weight = isinstance(tensor, nn.Parameter) or hasattr(tensor, _MARK)
        is_weight = is_weight and tensor.placements[0].is_replicate() and tensor.device_mesh == mesh
    else:
        is_weight = type(tensor) is nn.Parameter or hasattr(tensor, _MARK)
    return is_weight and tensor.requires_grad


def mark(result: Any) -> None:
    if isinstance(result, Tensor) and not isinstance(result, nn.Parameter):
        setattr(result, _MARK, True)


def equalized(values: Any, mesh: DeviceMesh, name: str = "") -> Any:
    """Replaces the weights among the arguments of a function that all ranks compute alike."""

    def convert(tensor: Tensor) -> Tensor:
        if not is_replica(tensor, mesh):
            return tensor
        tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        return broadcast_gradients([tensor], _groups.name_of(mesh), name in _OWN_GRADIENT)[0]

    if not torch.is_grad_enabled():
        return values
    if isinstance(values, dict):
        return {key: map_tensors(convert, value) for key, value in values.items()}
    return map_tensors(convert, values)
