"""Keeps the copies of a replicated weight equal, bit for bit.

A weight that meets shards gets a sum over the ranks, which is the same on all. One that meets only
whole tensors gets each rank's own result, and kernels that add with atomics round differently each
time. So there all ranks take the first one's gradient.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fused_gather import _groups
from fused_gather._collectives.all_reduce import broadcast, broadcast_gradients
from fused_gather._dtensor import specs
from fused_gather._dtensor.scope import map_tensors
from fused_gather._models import shards
from fused_gather._torch import names

# Their gradients are exact, so the result stands for the weight, and may yet meet shards.
EXACT = {
    *("t", "T", "mT", "transpose", "permute", "view", "reshape", "flatten", "squeeze", "unsqueeze"),
    *("to", "type_as", "float", "half", "bfloat16", "contiguous", "add", "__add__", "__radd__"),
}
# No other node holds the gradient that these give their weight.
_OWN_GRADIENT = "embedding", "linear"
_MARK = "_fused_gather_is_weight"
# From `comptime`, which returns nothing, to the traced code.
_answers: list[bool] = []


def is_replica(tensor: Tensor, mesh: DeviceMesh) -> bool:
    """The local tensor of a sharded parameter poses as a parameter too, but is no leaf."""
    if not specs.requires_grad(tensor):
        return False
    is_plain = not isinstance(tensor, DTensor)
    if not (is_plain or (tensor.placements[0].is_replicate() and tensor.device_mesh == mesh)):  # type: ignore[attr-defined]
        return False
    if _is_parameter(tensor) or hasattr(tensor, _MARK):
        return True
    if not torch.compiler.is_dynamo_compiling():
        return False
    names.comptime(_look_for_a_transpose)
    return _was_a_transpose()


def _is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, nn.Parameter) and (isinstance(tensor, DTensor) or tensor.is_leaf)


def _look_for_a_transpose(frame: Any) -> None:
    """Older versions of Dynamo show no mode a `weight.T`, so its result has no mark."""
    node = frame.get_local("tensor").as_proxy().node
    _answers.append(node.target is getattr and _stands_for_a_weight(node))


def _stands_for_a_weight(node: fx.Node) -> bool:
    name = node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target)
    is_exact = name in EXACT and _stands_for_a_weight(node.all_input_nodes[0])
    return is_exact or _is_parameter(node.meta.get("example_value"))


@torch.compiler.assume_constant_result
def _was_a_transpose() -> bool:
    return _answers.pop()


def mark(result: Any) -> None:
    if isinstance(result, Tensor):
        setattr(result, _MARK, True)
        if not torch.compiler.is_compiling() and result.grad_fn is not None:
            result.grad_fn.metadata[_MARK] = True  # type: ignore[index]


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
