"""Conjugate and negative views, whose sign is only a flag on the tensor."""

import contextlib
from collections.abc import Iterator

from fused_gather._torch import names


@contextlib.contextmanager
def honoured() -> Iterator[None]:
    """Torch ignores the flags within `__torch_dispatch__`, also on views that a kernel makes."""
    with (
        names.SetExcluded(names.DispatchKey.Conjugate, False),
        names.SetExcluded(names.DispatchKey.Negative, False),
    ):
        yield
