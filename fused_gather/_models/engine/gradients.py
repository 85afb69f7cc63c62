"""Tells which tensors are weights, whose copies must stay equal bit for bit.

A weight that meets shards gets a sum over the ranks, which is the same on all. One that meets only
whole tensors gets each rank's own result, and kernels that add with atomics round differently each
time. So there `shards.take` has all ranks take the first one's gradient.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._models.engine.split import Split
from fused_gather._torch import compiler

# Their gradients are exact, so the result stands for the weight, and may yet meet shards.
EXACT = (
    *("t", "T", "mT", "transpose", "permute", "view", "reshape", "flatten", "squeeze", "unsqueeze"),
    *("to", "type_as", "float", "half", "bfloat16", "contiguous", "add", "__add__", "__radd__"),
)
_MARK = "_fused_gather_is_weight"


def is_weight(tensor: Tensor) -> bool:
    if type(tensor) is Split or not specs.requires_grad(tensor):
        return False
    if _is_parameter(tensor) or hasattr(tensor, _MARK):
        return True
    return torch.compiler.is_dynamo_compiling() and compiler.ask(_is_a_transpose, tensor)


def _is_parameter(tensor: Any) -> bool:
    """The local tensor of a sharded parameter poses as a parameter too, but is no leaf."""
    return isinstance(tensor, nn.Parameter) and (isinstance(tensor, DTensor) or tensor.is_leaf)


def _is_a_transpose(node: fx.Node) -> bool:
    """Older versions of Dynamo show no mode a `weight.T`, so its result has no mark."""
    return node.target is getattr and _stands_for_a_weight(node)


def _stands_for_a_weight(node: fx.Node) -> bool:
    name = node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target)
    is_exact = name in EXACT and _stands_for_a_weight(node.all_input_nodes[0])
    return is_exact or _is_parameter(node.meta.get("example_value"))


def mark(result: Any) -> None:
    if isinstance(result, Tensor):
        setattr(result, _MARK, True)
        if not torch.compiler.is_compiling() and result.grad_fn is not None:
            result.grad_fn.metadata[_MARK] = True  # type: ignore[index]


def is_of_a_weight(node: Any) -> bool:
    if hasattr(node, "variable"):
        return is_weight(node.variable)
    return node is not None and _MARK in node.metadata
