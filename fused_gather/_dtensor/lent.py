"""Finds a write to a gathered view's `to_local()`, which no rule sees and passes on to the base.

The base's next read raises. It cannot take the write over, since only some ranks may have made it.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._torch import names


@dataclass
class _Loan:
    local: weakref.ref[Tensor]
    # Shares the local tensor's version, and outlives it without its memory.
    counter: Tensor
    version: int

    def is_written(self) -> bool:
        return self.counter._version != self.version


# By the storage of a base, and then by the id of a view's local tensor.
_loans: weakref.WeakKeyDictionary[Any, dict[int, _Loan]] = weakref.WeakKeyDictionary()


def begin(storage: Any, local: Tensor) -> None:
    """Within an op, torch neither counts a write nor hands the local tensor to anyone."""
    if local.is_inference() or names.is_key_excluded(names.DispatchKey.ADInplaceOrView):
        return
    if id(local) not in (loans := _loans.setdefault(storage, {})):
        counter = local.detach()
        if type(counter) is Tensor:
            counter.data = counter.new_empty(0)
        loans[id(local)] = _Loan(weakref.ref(local), counter, counter._version)


def end(storage: Any, local: Tensor) -> None:
    loan = _loans.get(storage, {}).get(id(local))
    if loan is not None and not loan.is_written():
        del _loans[storage][id(local)]


def exist() -> bool:
    return bool(_loans)


def check(storage: Any, base: DTensor) -> None:
    loans = _loans.pop(storage, {}).items()
    if any(loan.is_written() for _, loan in loans):
        raise RuntimeError(
            f"a gathered view of this DTensor of {list(base.shape)} was written to through its "
            "to_local(), which cannot change its base; write to the view itself, or to a clone()"
        )
    if alive := {key: loan for key, loan in loans if loan.local() is not None}:
        _loans[storage] = alive
