"""Results of asynchronous calls, which wait on first use."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_gather._torch import first_use, lazy_views, names

_Wrapper: Any = names.AsyncCollectiveTensor if names.exists(names.AsyncCollectiveTensor) else object


def is_possible(tensor: Tensor) -> bool:
    """A compiler places the wait itself. Torch's wrapper would lose a tangent, and cannot hold the
    tensors of torch.func."""
    return not (torch.compiler.is_compiling() or is_transformed(tensor))


def is_transformed(*tensors: Tensor) -> bool:
    """Whether torch.func or forward-mode AD is at work."""
    return names.are_transforms_active() or any(
        [forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors]
    )


def wrap(pending: Tensor) -> Tensor:
    names.require(names.AsyncCollectiveTensor)
    first_use.of("async_op")
    result = names.wrap_or_wait(pending)
    if result.is_complex() and isinstance(result, names.AsyncCollectiveTensor):
        result.__class__ = _AsyncComplexTensor
    return result


class _AsyncComplexTensor(_Wrapper):
    """Torch's wrapper drops the flag of conjugate views, also of those that a kernel makes."""

    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = names.pytree.tree_map_only(
            _Wrapper, _Wrapper.trigger_wait, (args, kwargs or {})
        )
        with lazy_views.honoured():
            return op(*args, **kwargs)


KINDS = _Wrapper, _AsyncComplexTensor


def reduce(_: None, tensor: Any) -> Any:
    """Torch would pickle memory that only the wait fills."""
    tensor.trigger_wait()
    return tensor.__reduce_ex__(2)


def register_negative_view(library: torch.library.Library) -> None:
    """Torch's wrapper would lose the view's sign."""

    def view(cls: type, op: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
        return op(args[0].trigger_wait())

    torch.library.register_torch_dispatch("aten::_neg_view", _Wrapper, view, lib=library)
