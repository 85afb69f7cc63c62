"""What a model is made of, as far as its modules tell."""

from collections.abc import Iterator
from typing import Any

from torch import nn


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost containers that are themselves made of layers."""
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    for child in module.children():
        if is_container and has_layers(child) and has_forward(child) and not _is_a_model(child):
            yield child
        else:
            yield from blocks_of(child)


def _is_a_model(module: nn.Module) -> bool:
    """As a wrapper holds one: it takes tokens, and has blocks of its own."""
    within = {each for block in blocks_of(module) for each in block.modules()}
    return bool(within) and any(isinstance(x, nn.Embedding) for x in {*module.modules()} - within)


def has_layers(module: nn.Module) -> bool:
    return any("." in name for name, _ in module.named_parameters())


def convolutions_in(module: nn.Module) -> list[Any]:
    return [x for x in module.modules() if hasattr(x, "kernel_size") and hasattr(x, "groups")]


def is_convolutional(module: nn.Module) -> bool:
    has_linear = any(isinstance(each, nn.Linear) for each in module.modules())
    return bool(convolutions_in(module)) and not has_linear


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
