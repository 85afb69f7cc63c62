"""Keeps the copies of a replicated weight equal, bit for bit.

A weight that meets shards gets a sum over the ranks, which is the same on all. One that meets only
whole tensors gets each rank's own result, and kernels that add with atomics round differently each
time. So there all ranks take the first one's gradient.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fused_gather import _groups
from fused_gather._collectives.all_reduce import broadcast, broadcast_gradients
from fused_gather._dtensor.scope import map_tensors
from fused_gather._models import shards

# Their gradients are exact, so the result stands for the weight, and may yet meet shards.
EXACT = {
    *("t", "T", "mT", "transpose", "permute", "view", "reshape", "flatten", "squeeze", "unsqueeze"),
    *("to", "type_as", "float", "half", "bfloat16", "contiguous", "add", "__add__", "__radd__"),
}
# No other node holds the gradient that these give their weight.
_OWN_GRADIENT = "embedding", "linear"
_MARK = "_fused_gather_is_weight"


def is_replica(tensor: Tensor, mesh: DeviceMesh) -> bool:
    """The local tensor of a sharded parameter poses as a parameter too, but is no leaf."""
    if not tensor.requires_grad:
        return False
    if not isinstance(tensor, DTensor):
        return (isinstance(tensor, nn.Parameter) and tensor.is_leaf) or hasattr(tensor, _MARK)
    is_weight = isinstance(tensor, nn.Parameter) or hasattr(tensor, _MARK)
    return is_weight and tensor.placements[0].is_replicate() and tensor.device_mesh == mesh


def mark(result: Any) -> None:
    if isinstance(result, Tensor):
        setattr(result, _MARK, True)
        if not torch.compiler.is_compiling() and result.grad_fn is not None:
            result.grad_fn.metadata[_MARK] = True


def equalize_in(node: Any, mesh: DeviceMesh) -> None:
    """For that of a model's own autograd function, whose call no mode sees."""

    def is_of_a_replica(source: Any) -> bool:
        if hasattr(source, "variable"):
            return is_replica(source.variable, mesh)
        return source is not None and _MARK in source.metadata

    if any(chosen := [is_of_a_replica(source) for source, _ in node.next_functions]):
        node.register_hook(functools.partial(_take_first, chosen, mesh))


def _take_first(chosen: list[bool], mesh: DeviceMesh, grads: Any, _: Any) -> tuple[Any, ...]:
    def convert(grad: Any, is_chosen: bool) -> Any:
        if grad is None or not is_chosen:
            return grad
        first = broadcast(shards.whole(grad), _groups.name_of(mesh))
        return DTensor.from_local(first, mesh) if isinstance(grad, DTensor) else first

    return tuple(map(convert, grads, chosen))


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
