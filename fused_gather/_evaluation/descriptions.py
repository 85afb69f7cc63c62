"""A rank's own batch, checked, and what it tells its peers of it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_gather._evaluation import leaves, order, padding, structure
from fused_gather._evaluation.packing import Packer
from fused_gather._evaluation.peers import CPU, Peers
from fused_gather._native import native


class Leaf(NamedTuple):
    # The tensor that autograd knows, or the list of Python values; and what is sent.
    primal: Any = None
    data: Any = None
    tangent: Tensor | None = None
    # None, or the fields of joining.Description.
    description: Any = None


class Own(NamedTuple):
    structure: structure.Structure
    leaves: list[Leaf]
    pad_values: padding.PadValues


def read(batch: Any, pad_value: Any, interleave: bool, peers: Peers) -> tuple[str, Any, Own]:
    """As `Peers.agree` takes it. The description is the structure, and then each leaf."""
    own, values = structure.flatten(batch, "batch", _is_list_of_scalars)
    for value in values:
        if isinstance(value, Tensor) and value.is_cuda:
            peers.use_gpu(value.device)
    pad_values = padding.read(pad_value)
    has_grad = peers.dst is None and torch.is_grad_enabled()
    may_be_dual = leaves.in_dual_level()
    found = []
    for value, place in zip(values, structure.places(own.text), strict=True):
        try:
            if isinstance(value, Tensor):
                found.append(_tensor_leaf(value, has_grad, may_be_dual))
            else:
                found.append(Leaf() if value is None else _other_leaf(value, place.path, peers))
        except leaves.Refusal as refusal:
            raise refusal.of(f"batch{place.path}") from None
    call = f"gather_batch with {padding.show(pad_values)}, {order.show(interleave)}"
    description = None if batch is None else own.text, [leaf.description for leaf in found]
    return call, description, Own(own, found, pad_values)


def _is_list_of_scalars(value: Any) -> bool:
    if type(value) is not list:
        return False
    kinds = set(map(type, value))
    if not all(map(leaves.is_scalar, kinds - {type(None)})) or kinds == {type(None)}:
        return False
    if type(None) in kinds:
        # A rank that had only None would make a structure of it.
        what = f"has None at index {value.index(None)}, among numbers or strings"
        raise leaves.Refusal(TypeError, f"{what}; put a placeholder there, or use gather_samples")
    return True


def _tensor_leaf(tensor: Tensor, has_grad: bool, may_be_dual: bool) -> Leaf:
    data = leaves.readable(tensor)
    primal, tangent = forward_ad.unpack_dual(tensor) if may_be_dual else (tensor, None)
    if tangent is not None:
        data = data.detach()
    home, requires_grad = "cuda" if data.is_cuda else "cpu", has_grad and tensor.requires_grad
    description = str(data.dtype), data.shape, home, requires_grad, tangent is not None
    return Leaf(primal, data, tangent, description)


def _other_leaf(value: Any, path: str, peers: Peers) -> Leaf:
    """It travels as a tensor."""
    if isinstance(value, np.ndarray):
        leaves.check_array(value)
        dense = np.require(value, value.dtype.newbyteorder("=").str, ["C", "A", "W"])
        # Flat, because even a dense array may have a negative stride along a dim of length 1.
        data = torch.from_numpy(dense.ravel()).view(value.shape)
        return Leaf(None, data, None, (str(data.dtype), data.shape, "numpy", False, False))
    packer = Packer(peers.use_gpu)
    if type(value) is list:
        packer.pack(value, lambda index: f"batch{path}[{index}]")
    else:
        value = [value]
        packer.pack(value, lambda _: f"batch{path}")
    data = native.pack_leaves(packer.host.pieces, CPU)
    return Leaf(value, data, None, (str(data.dtype), data.shape, "list", False, False))
