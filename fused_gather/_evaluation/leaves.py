"""Which leaves can travel, and their values as memory that can be read."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor

from fused_gather._torch import names

DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_ARRAY_DTYPES = {np.dtype(code).str[1:] for code in "?bhiqBHIQefdFD"}
_PROBE = torch.empty(0, device="cpu")


class Refusal(Exception):
    """Takes the kind of error, and the rest of a sentence that starts with a leaf's name."""

    def of(self, name: str) -> Exception:
        kind, predicate = self.args
        return kind(f"{name} {predicate}")


def unknown(value: Any) -> Refusal:
    return Refusal(
        TypeError,
        f"is a {type(value).__name__}; convert it to a tensor, a numpy array, a number, a string, "
        "or a list, a mapping or a dataclass of those, or leave it out",
    )


def is_scalar(kind: type) -> bool:
    return kind in (bool, int, float, complex, str) or issubclass(kind, np.generic)


def in_dual_level() -> bool:
    """Whether forward-mode AD is on. Only then does unpack_dual make a new tensor."""
    return forward_ad.unpack_dual(_PROBE).primal is not _PROBE


def check_array(array: np.ndarray | np.generic) -> None:
    if isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap):
        remedy = "convert it with np.asarray(), which drops any mask"
        raise Refusal(TypeError, f"is a {type(array).__name__}; {remedy}")
    if array.dtype.str[1:] not in _ARRAY_DTYPES:
        remedy = "convert it to numbers with astype(), or to Python values with tolist()"
        raise Refusal(TypeError, f"has numpy's dtype {array.dtype}; {remedy}")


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
