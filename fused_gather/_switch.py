"""Turns the DTensor patches on and off."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from fused_gather._torch import compiler, dtensor


class _Options(NamedTuple):
    exchange_sizes: bool
    keep_sharded: bool


# None while disabled.
_options: _Options | None = None
_undos: list[Callable[[], None]] = []


def enable(*, exchange_sizes: bool = False, keep_sharded: bool = False) -> None:
    """Routes DTensor's redistributions through fused_gather. Call it on every rank.

    Any change drops torch.compile's graphs.

    Args:
        exchange_sizes: Whether `DTensor.from_local` without a shape asks its peers for their
            lengths instead of guessing. That makes it a collective, for eager mode only.
        keep_sharded: Whether plans that `parallelize_module` applies from now on return a DTensor
            wherever a plain shard would lose the whole's length.

    Example:
        fused_gather.enable(keep_sharded=True)
        model = torch.compile(parallelize_module(model, mesh, plan), dynamic=True)
    """
    _switch_to(_Options(bool(exchange_sizes), bool(keep_sharded)))


def disable() -> None:
    """Restores torch's own code."""
    _switch_to(None)


def is_enabled() -> bool:
    """Whether DTensor is routed through fused_gather."""
    return _options is not None


@contextlib.contextmanager
def enabled(*, exchange_sizes: bool = False, keep_sharded: bool = False) -> Iterator[None]:
    """`enable()` for a block, which should include the backward pass."""
    before = _options
    enable(exchange_sizes=exchange_sizes, keep_sharded=keep_sharded)
    try:
        yield
    finally:
        _switch_to(before)


def _switch_to(options: _Options | None) -> None:
    global _options
    if options == _options:
        return
    patches = [] if options is None else dtensor.patches(**options._asdict())
    if options is not None and options.keep_sharded:
        dtensor.styles.warn_if_too_late()
    # Stock graphs have no guard that could notice the switch.
    torch.compiler.reset()
    dtensor.reductions.forget_plans()
    while _undos:
        _undos.pop()()
    if patches:
        compiler.apply_patches()  # a DTensor's graph needs them even if it holds no op of ours
    else:
        compiler.undo_patches()
    _undos.extend(patch.apply() for patch in patches)
    _options = options
