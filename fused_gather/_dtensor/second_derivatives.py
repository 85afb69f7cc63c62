"""Under `create_graph`, torch converts some gradients between DTensors and their shards below
autograd. A second derivative then lacks all terms that lie beyond, with no error."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from fused_gather._dtensor import specs

_KEY = "fused_gather.keeps_graph"


def keep_graph(node: Any) -> None:
    """Has a node of `from_local` or `redistribute` convert its gradient again, within autograd."""
    kind = type(node).__name__
    if kind not in ("_FromTorchTensorBackward", "RedistributeBackward") or _KEY in node.metadata:
        return
    node.metadata[_KEY], placements = True, None
    if kind == "_FromTorchTensorBackward":
        placements = getattr(node, "grad_placements", None)
        placements = placements or specs.without_terms(node.forward_input_placements)
    node.register_hook(functools.partial(_convert, placements))


def is_recorded(grad: Tensor | None) -> bool:
    return torch.is_grad_enabled() and grad is not None and grad.requires_grad


def _convert(placements: Sequence[Placement] | None, results: Any, grads: Any) -> Any:
    if not is_recorded(grads[0]) or results[0] is None:
        return None
    if placements is None:
        return _Move.apply(grads[0], results[0].placements).to(results[0].dtype), *results[1:]
    return _Move.apply(grads[0], placements).to_local(), *results[1:]


class _Move(torch.autograd.Function):
    """A DTensor's value does not depend on its placements, and nor does its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
        ctx.placements = specs.without_terms(tensor.placements)
        return specs.place(tensor.detach(), placements)  # type: ignore[arg-type]

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None]:
        return _Move.apply(grad, ctx.placements), None
