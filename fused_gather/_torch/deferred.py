"""Results of asynchronous calls, which wait on first use."""

import contextlib
import copyreg
import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_gather._torch import names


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
    return names.wrap_or_wait(pending)


@functools.cache
def _add_missing_waits() -> None:
    """Torch's wrapper pickles memory that only the wait fills, and loses a lazy view's sign."""

    def reduce(tensor: Any) -> Any:
        tensor.trigger_wait()
        return tensor.__reduce_ex__(2)

    def view(cls: type, op: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
        return op(args[0].trigger_wait())

    names.require(names.AsyncCollectiveTensor)
    copyreg.pickle(names.AsyncCollectiveTensor, reduce)
    for name in ("aten::_conj", "aten::_neg_view"):
        with contextlib.suppress(RuntimeError):  # another thread came first
            torch.library.register_torch_dispatch(name, names.AsyncCollectiveTensor, view)
