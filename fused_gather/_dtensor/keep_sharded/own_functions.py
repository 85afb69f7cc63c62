"""A model's own autograd functions, whose calls no mode sees.

Their backward passes mix plain tensors and DTensors, so a gradient may come out as the other kind.
"""

import functools
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs

_KEY = "fused_gather.makes_a_dtensor"


def note_operands(*operands: Any) -> None:
    """For each call without gradients, as those within such a function's forward pass are."""
    for each in specs.dtensors_in(*operands):
        node: Any = each.grad_fn
        if node is not None:
            node.metadata[_KEY] = True


def is_models_own(node: Any) -> bool:
    module = getattr(getattr(node, "_forward_cls", None), "__module__", "torch")
    return module.partition(".")[0] not in ("torch", "fused_gather")


def convert_gradients(node: Any, mesh: DeviceMesh) -> None:
    kinds = [_wants_a_dtensor(each) for each, _ in node.next_functions]
    node.register_hook(functools.partial(_convert, kinds, mesh))


def _wants_a_dtensor(node: Any) -> bool:
    is_leaf = isinstance(getattr(node, "variable", None), DTensor)
    return is_leaf or (node is not None and _KEY in node.metadata)


def _convert(kinds: list[bool], mesh: DeviceMesh, grads: Any, _: Any) -> tuple[Any, ...]:
    def convert(grad: Any, is_dtensor: bool) -> Any:
        if grad is None or isinstance(grad, DTensor) == is_dtensor:
            return grad
        return DTensor.from_local(grad, mesh) if is_dtensor else grad.full_tensor()

    return tuple(map(convert, grads, kinds))
