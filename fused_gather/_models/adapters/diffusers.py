"""All that we know of diffusers."""

from collections.abc import Iterable

from torch import nn


def holds_a_model(modules: Iterable[nn.Module]) -> bool:
    """Its models join the text to the image, and cut them apart again."""
    return any(type(x).__module__.startswith("diffusers.") or _has_a_plan(x) for x in modules)


def further_sequences(modules: Iterable[nn.Module]) -> tuple[str, ...]:
    """The arguments of each block that are split beside its first."""
    return ("encoder_hidden_states",) * any(map(_has_a_plan, modules))


def _has_a_plan(module: nn.Module) -> bool:
    return bool(getattr(type(module), "_cp_plan", None))
