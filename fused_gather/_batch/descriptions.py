"""A rank's own batch, checked, and what it tells its peers of it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_gather._batch import leaves, structure
from fused_gather._batch.peers import Peers


class Description(NamedTuple):
    """Of one leaf. It arrives as a plain list."""

    dtype: str
    shape: Any
    # "cpu" or "cuda"
    home: str
    requires_grad: bool
    has_tangent: bool


class Leaf(NamedTuple):
    # What autograd knows, and what is sent.
    primal: Any = None
    data: Any = None
    tangent: Tensor | None = None
    description: Description | None = None


class Own(NamedTuple):
    structure: structure.Structure
    leaves: list[Leaf]


def read(batch: Any, pad_value: Any, peers: Peers) -> tuple[str, Any, Own]:
    """As `Peers.agree` takes it. The description is the structure, and then each leaf."""
    own, values = structure.flatten(batch)
    for value in values:
        if isinstance(value, Tensor) and value.is_cuda:
            peers.use_gpu(value.device)
    if pad_value is not None and type(pad_value) not in (bool, int, float):
        raise TypeError(f"pad_value is {pad_value!r}; pass a Python int or float, or None")
    has_grad = peers.dst is None and torch.is_grad_enabled()
    found: list[Leaf] = []
    try:
        for value in values:
            found.append(Leaf() if value is None else _leaf_of(value, has_grad))
    except leaves.Refusal as refusal:
        raise refusal.of(structure.leaf_paths(own.text)[len(found)]) from None
    description = None if batch is None else own.text, [leaf.description for leaf in found]
    return f"pad_value={pad_value}", description, Own(own, found)


def _leaf_of(value: Any, has_grad: bool) -> Leaf:
    if not isinstance(value, Tensor):
        raise leaves.unknown(value)
    data = leaves.readable(value)
    primal, tangent = forward_ad.unpack_dual(value)
    if tangent is not None:
        data = data.detach()
    home, requires_grad = "cuda" if data.is_cuda else "cpu", has_grad and value.requires_grad
    description = Description(str(data.dtype), data.shape, home, requires_grad, tangent is not None)
    return Leaf(primal, data, tangent, description)
