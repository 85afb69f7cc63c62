"""A model's own autograd functions in eager mode, whose calls no mode sees.

Their backward passes mix split and whole tensors, so a gradient may come out as another kind than
its input was.
"""

import functools
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._collectives.all_reduce import broadcast
from fused_gather._models.engine import gradients, shards, split
from fused_gather._models.engine.grid import Grid
from fused_gather._torch import names

_KEY = "fused_gather.makes"


def note_operands(tensors: list[Tensor]) -> None:
    """For each call within such a function's forward pass."""
    with names.DisableTorchFunction():
        for each in tensors:
            if isinstance(each, DTensor) and each.grad_fn is not None:
                node: Any = each.grad_fn
                node.metadata[_KEY] = None if type(each) is split.Split else place_of(each)


def place_of(tensor: Tensor) -> Any:
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None


def convert_gradients(node: Any, grid: Grid) -> None:
    inputs = [(_kind_of(each), gradients.is_of_a_weight(each)) for each, _ in node.next_functions]
    node.register_hook(functools.partial(_convert, inputs, grid))


def _kind_of(node: Any) -> Any:
    """`Tensor`, the mesh and the placements of an ordinary DTensor, or None for a `Split`."""
    if node is None or split.takes_any_gradient(node):
        return None
    leaf = getattr(node, "variable", None)
    if isinstance(leaf, DTensor):
        return None if type(leaf) is split.Split else place_of(leaf)
    return node.metadata.get(_KEY, Tensor)


def _convert(inputs: list[Any], grid: Grid, grads: Any, _: Any) -> tuple[Any, ...]:
    def convert(grad: Any, kind: Any, is_weight: bool) -> Any:
        if grad is None or kind is None:
            return grad
        if kind is not Tensor and isinstance(grad, DTensor) and not is_weight:
            return split.as_dtensor(grad) if type(grad) is split.Split else grad
        grad = shards.whole(grad, grid)
        for name in grid.groups if is_weight else ():
            grad = broadcast(grad, name)
        if kind is Tensor:
            return grad
        return DTensor.from_local(grad, kind[0]).redistribute(placements=kind[1])

    return tuple(convert(grad, *each) for grad, each in zip(grads, inputs, strict=True))
