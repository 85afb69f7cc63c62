"""Results of asynchronous calls, which wait on first use."""

import contextlib
import copyreg
import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_gather._torch import lazy_views, names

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
    _add_missing_waits()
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


@functools.cache
def _add_missing_waits() -> None:
    """Torch's wrapper pickles memory that only the wait fills, and loses a negative view's sign."""

    def reduce(tensor: Any) -> Any:
        tensor.trigger_wait()
        return tensor.__reduce_ex__(2)

    def view(cls: type, op: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
        return op(args[0].trigger_wait())

    names.require(names.AsyncCollectiveTensor)
    copyreg.pickle(_Wrapper, reduce)
    copyreg.pickle(_AsyncComplexTensor, reduce)
    with contextlib.suppress(RuntimeError):  # another thread came first
        torch.library.register_torch_dispatch("aten::_neg_view", _Wrapper, view)
