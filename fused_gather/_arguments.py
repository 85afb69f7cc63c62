"""What the public functions do with their arguments before they can call an op.

The ops check the rest, and can tell the peers of a mistake too.
"""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather import _groups
from fused_gather._chunk import shard_extent
from fused_gather._torch import compiler, names

_INT64_MAX = 2**63 - 1


def check_tensor(tensor: Tensor) -> None:
    if isinstance(tensor, DTensor):
        raise TypeError(
            f"expected a plain tensor, but got a DTensor with placements {tensor.placements}; "
            "pass its to_local(), or call fused_gather.enable() and use redistribute()"
        )
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"expected a tensor, but got a {type(tensor).__name__}; convert it with "
            "torch.as_tensor(), or gather a dict or a list of tensors with gather_batch"
        )


def check_out(out: Tensor, tensor: Tensor) -> None:
    check_tensor(out)
    if torch.is_grad_enabled() and (tensor.requires_grad or out.requires_grad):
        raise ValueError(
            f"a call with out= has no gradient, but {'out' if out.requires_grad else 'its input'} "
            "requires one; omit out=, or call it under torch.no_grad()"
        )


def check_out_is_like(out: Tensor, result: Tensor) -> None:
    if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
        raise ValueError(
            f"out is {out.dtype}{list(out.shape)} on {out.device}, but the result is "
            f"{result.dtype}{list(result.shape)} on {result.device}; pass a buffer of exactly that "
            "shape, dtype and device"
        )


def check_dim(tensor: Tensor, dim: int) -> None:
    ndim = tensor.dim()
    if ndim == 0:
        raise ValueError(f"a 0-d tensor has no dim {dim}; add one with unsqueeze(0)")
    if not -ndim <= dim < ndim:
        raise ValueError(
            f"dim {dim} is out of range for shape {list(tensor.shape)}; "
            f"use a dim from {-ndim} to {ndim - 1}"
        )


def autocast(tensors: list[Tensor]) -> list[Tensor]:
    """Cast as autocast would for a matmul, so that the narrower dtype is what travels."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    eligible = torch.float16, torch.bfloat16, torch.float32
    return [x.to(torch.get_autocast_dtype(device)) if x.dtype in eligible else x for x in tensors]


def check_grad(grad: str) -> None:
    if grad not in ("sum", "slice"):
        raise ValueError(f"grad is {grad!r}; use 'sum' or 'slice'")


def as_length(name: str, value: int) -> int:
    """As Python's integer: a narrower one, such as numpy's, would overflow in a sum."""
    if type(value) is not int:
        if isinstance(value, torch.SymInt) or torch.compiler.is_compiling():
            return value
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} is {value!r}; pass an integer") from None
    # The op checks the rest, but such a value cannot even reach it.
    if not torch.compiler.is_compiling() and abs(value) > _INT64_MAX:
        raise ValueError(f"{name} is {value}, which overflows 64 bits; pass a tensor's length")
    return value


def chunk_rows_here(size: int, group_name: str) -> int:
    rank, num_ranks = _groups.place_in(group_name)
    return shard_extent(size, num_ranks, rank)[0]


def length_along(tensor: Tensor, dim: int) -> int:
    if torch.compiler.is_compiling():
        check_dim(tensor, dim)
    return tensor.size(dim) if -tensor.dim() <= dim < tensor.dim() else 0  # the op reports that


def own_entry(sizes: Sequence[int], group_name: str) -> int:
    rank, _ = _groups.place_in(group_name)
    return sizes[rank] if rank < len(sizes) else 0  # the op reports a short list


def as_sizes(name: str, sizes: Sequence[int]) -> list[int]:
    if isinstance(sizes, Tensor):
        raise TypeError(f"{name} is a tensor; pass its tolist()")
    if not hasattr(sizes, "__len__"):
        raise TypeError(f"{name} is {sizes!r}; pass a list with one size for each rank")
    if len(sizes) == 0:
        raise ValueError(f"{name} is empty; pass one size for each rank")
    if torch.compiler.is_compiling():
        return list(sizes)
    result = [size if type(size) is int else as_length(f"one of {name}", size) for size in sizes]
    as_length(f"the sum of {name}", total(result))
    return result


def total(sizes: list[int]) -> int:
    if not torch.compiler.is_compiling() or all([names.has_static_value(size) for size in sizes]):
        return sum(sizes)
    # A chain of additions takes quadratic time to trace, but torch cannot save a sym_sum.
    return sum(sizes) if compiler.is_exporting() else torch.sym_sum(sizes)  # type: ignore[return-value]


def received_sizes(lengths: Tensor, own_length: int, group_name: str) -> list[int]:
    """The result of a size exchange as a list, with what a compiler may assume of it."""
    sizes = lengths.tolist()
    if torch.compiler.is_compiling():
        for size in sizes:
            names.check(size >= 0)
        names.check(own_entry(sizes, group_name) == own_length)
    return sizes
