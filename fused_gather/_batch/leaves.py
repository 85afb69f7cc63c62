"""Which leaves can travel, and their values as memory that can be read."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._torch import names


class Refusal(Exception):
    """Takes the kind of error, and the rest of a sentence that starts with a leaf's name."""

    def of(self, name: str) -> Exception:
        kind, predicate = self.args
        return kind(f"{name} {predicate}")


def unknown(value: Any) -> Refusal:
    return Refusal(
        TypeError,
        f"is a {type(value).__name__}, not a tensor; convert a number or an array with "
        "torch.as_tensor() and a mapping with dict(), and leave anything else out",
    )


def readable(tensor: Tensor) -> Tensor:
    """The tensor, or its values if it has no memory of its own. Packing reads that directly."""
    if type(tensor) is not Tensor:
        if isinstance(tensor, DTensor):
            raise Refusal(TypeError, "is a DTensor; pass its to_local()")
        if isinstance(tensor, names.FakeTensor):
            raise Refusal(TypeError, "is a FakeTensor, which has no values; pass a real tensor")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        remedy = "use to_dense(), to_padded_tensor() or dequantize()"
        raise Refusal(ValueError, f"is not dense; {remedy}")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise Refusal(ValueError, f"is on {tensor.device}; move it to the CPU or a CUDA device")
    if names.is_func_wrapper(tensor):
        remedy = "use gather_ragged for it, or gather outside the transform"
        raise Refusal(TypeError, f"belongs to a transform of torch.func; {remedy}")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return _copy_of(tensor)
    if names.is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.untyped_storage().nbytes() == 0 and tensor.numel():
        raise Refusal(ValueError, "has had its storage freed; gather it while it has its values")
    return tensor


def _copy_of(wrapper: Tensor) -> Tensor:
    """This also waits for the result of an asynchronous collective."""
    plain = torch.empty(wrapper.shape, dtype=wrapper.dtype, device=wrapper.device)
    try:
        with torch.no_grad():
            plain.copy_(wrapper)
    except Exception as error:
        what = f"a {type(wrapper).__name__}, which cannot be copied into a plain tensor ({error})"
        raise Refusal(TypeError, f"is {what}; pass the tensor that it wraps") from None
    return plain.detach()
