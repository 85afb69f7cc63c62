"""Turns the DTensor patches on and off."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fused_gather import _compiler, _patches
from fused_gather._dtensor import model_meshes
from fused_gather._dtensor.keep_sharded import styles
from fused_gather._dtensor.ops import planner, table
from fused_gather._dtensor.redistribution import from_local
from fused_gather._dtensor.tracing import guards
from fused_gather._torch import names


class _Options(NamedTuple):
    exchange_sizes: bool
    keep_sharded: bool


# None while disabled.
_options: _Options | None = None


def enable(*, exchange_sizes: bool = False, keep_sharded: bool = False) -> None:
    """Routes DTensor's redistributions through fused_gather. Call it on every rank.

    Any change drops torch.compile's graphs.

    Args:
        exchange_sizes: Whether `DTensor.from_local` without a shape asks its peers for their
            lengths instead of guessing. That makes it a collective, for eager mode only.
        keep_sharded: Whether plans that `parallelize_module` applies from now on return a DTensor
            wherever a plain shard would lose the whole's length. In those modules' forward passes
            a plain tensor that meets a DTensor counts as replicated.

    Example:
        fused_gather.enable(keep_sharded=True)
        model = torch.compile(parallelize_module(model, mesh, plan), dynamic=True)
    """
    _switch_to(_Options(bool(exchange_sizes), bool(keep_sharded)))


def disable() -> None:
    """Restores torch's own code and settings, until it next compiles one of our ops."""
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
    features = set()
    if options is not None:
        features = {"enable", *(name for name, is_on in options._asdict().items() if is_on)}
        names.require(*names.OF_DTENSOR)
        _patches.check(features)
        table.hide_from_dynamo()
    if options != _options:
        if options is not None and options.keep_sharded:
            styles.warn_if_too_late()
        # Stock graphs have no guard that could notice the switch.
        torch.compiler.reset()
        planner.forget_plans()
        guards.first_symbolic.clear()
    if options is None:
        model_meshes.clear()
    # A DTensor's graph needs the compiler's patches even if it holds no op of ours.
    _patches.switch_to(features and features | {"compile"})
    from_local.is_asked_for = "exchange_sizes" in features
    _options = options


_compiler.register()
