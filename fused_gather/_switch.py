"""Turns the DTensor patches on and off."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from fused_gather._torch import compiler, dtensor

# None while disabled.
_exchange_sizes: bool | None = None
_undos: list[Callable[[], None]] = []


def enable(*, exchange_sizes: bool = False) -> None:
    """Routes DTensor's redistributions through fused_gather. Call it on every rank.

    With `exchange_sizes`, `DTensor.from_local` without a shape asks its peers for their lengths
    instead of guessing, which makes it a collective. Any change drops torch.compile's graphs.
    """
    _switch_to(bool(exchange_sizes))


def disable() -> None:
    """Restores torch's own code."""
    _switch_to(None)


def is_enabled() -> bool:
    """Whether DTensor is routed through fused_gather."""
    return _exchange_sizes is not None


@contextlib.contextmanager
def enabled(*, exchange_sizes: bool = False) -> Iterator[None]:
    """`enable()` for a block, which should include the backward pass."""
    before = _exchange_sizes
    enable(exchange_sizes=exchange_sizes)
    try:
        yield
    finally:
        _switch_to(before)


def _switch_to(exchange_sizes: bool | None) -> None:
    global _exchange_sizes
    if exchange_sizes == _exchange_sizes:
        return
    patches = [] if exchange_sizes is None else dtensor.patches(exchange_sizes=exchange_sizes)
    # Stock graphs have no guard that could notice the switch.
    torch.compiler.reset()
    while _undos:
        _undos.pop()()
    if patches:
        compiler.apply_patches()  # a DTensor's graph needs them even if it holds no op of ours
    else:
        compiler.undo_patches()
    _undos.extend(patch.apply() for patch in patches)
    _exchange_sizes = exchange_sizes
