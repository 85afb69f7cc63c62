"""Finds writes to the `to_local()` of a gathered view or of its base, which no rule sees.

The other's next read raises. It cannot take the write over, since only some ranks may have made it.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fused_gather._torch import names


def is_within_op() -> bool:
    """There torch neither counts a write nor hands a local tensor to anyone."""
    return names.is_key_excluded(names.DispatchKey.ADInplaceOrView)


def storage_of(local: Any) -> Any:
    is_pending = isinstance(local, names.AsyncCollectiveTensor)
    return (local.elem if is_pending else local).untyped_storage()


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _bytes_of(local: Any) -> Tensor | None:
    """A copy. None while tracing or capturing, and of memory that FSDP has freed."""
    local = local.trigger_wait() if isinstance(local, names.AsyncCollectiveTensor) else local
    if type(local) is not Tensor or local.is_meta or not local.untyped_storage().nbytes():
        return None
    if local.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    # A checkpoint counts ops, and its recomputation need not make these.
    with names.disable_current_modes(), names.DisableFuncTorch(), torch.no_grad():
        return local.new_empty(local.shape).copy_(local).view(-1).view(torch.uint8)


def _count_holders(local: Tensor) -> int:
    return names.storage_use_count(storage_of(local)._cdata)


class Watch:
    """Torch's count of a tensor's writes misses `.data` and NumPy, and inference tensors have none.
    So once such a write is likely, the values are compared too, which waits for a GPU."""

    def __init__(self, local: Tensor) -> None:
        self.local, self._compares = local, local.is_inference()
        self.renew()

    def renew(self) -> None:
        self._count = version_of(self.local)
        self.values = _bytes_of(self.local) if self._compares else None

    def keep_values(self) -> None:
        if not self._compares:
            self._compares, self.values = True, _bytes_of(self.local)

    def is_written(self) -> bool:
        if version_of(self.local) != self._count:
            return True
        if self.values is None or (now := _bytes_of(self.local)) is None:
            return False
        with names.disable_current_modes(), names.DisableFuncTorch():
            return not torch.equal(now, self.values)


class _Loan(Watch):
    def __init__(self, local: Tensor) -> None:
        # An alias, since the local tensor keeps its base alive, and so this loan.
        super().__init__(local.detach())
        self.keep_values()
        self.lent, self.num_reads = weakref.ref(local), 0

    def is_over(self) -> bool:
        """Whether nothing else holds the memory."""
        if self.values is None or self.lent() is not None:
            return self.lent() is None
        return _count_holders(self.local) == _count_holders(self.values)


# By the storage of a base, those of its views' local tensors.
_loans: weakref.WeakKeyDictionary[Any, list[_Loan]] = weakref.WeakKeyDictionary()


def _find(storage: Any, local: Tensor) -> _Loan | None:
    return next((each for each in _loans.get(storage, ()) if each.lent() is local), None)


def begin(storage: Any, local: Tensor) -> None:
    if (loan := _find(storage, local)) is None:
        for loans in _loans.values():  # each holds a gathered tensor
            loans[:] = [each for each in loans if not each.is_over() or each.is_written()]
        _loans.setdefault(storage, []).append(loan := _Loan(local))
    loan.num_reads += 1


def take_back(storage: Any, local: Tensor) -> None:
    """For a read that has turned out to hand the local tensor to nobody."""
    if (loan := _find(storage, local)) is not None and loan.num_reads == 1:
        _loans[storage].remove(loan)


def exist() -> bool:
    return bool(_loans)


def check(storage: Any, shape: torch.Size, view: Tensor | None = None) -> None:
    """Before a read of the base, or of the local tensor of one of its views."""
    loans = _loans.pop(storage, [])
    shared = None if view is None else storage_of(view)
    if any(each.is_written() for each in loans if storage_of(each.local) is not shared):
        raise RuntimeError(
            f"a gathered view of a DTensor of {list(shape)} was written to through its "
            "to_local(), which cannot change its base; write to the view itself, or to a clone()"
        )
    if going_on := [each for each in loans if not each.is_over()]:
        _loans[storage] = going_on


@contextlib.contextmanager
def changing(storage: Any, shape: torch.Size) -> Iterator[None]:
    """For our own writes to a base's copies."""
    check(storage, shape)
    loans = _loans.pop(storage, [])
    try:
        with names.SetExcluded(names.DispatchKey.ADInplaceOrView, True):
            yield
    finally:
        for each in loans:
            each.renew()
        if loans:
            _loans[storage] = loans
