"""A module gets a split or a gathered copy of its input. A write to that must reach the caller."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fused_gather._models.engine import aliases
from fused_gather._models.engine.split import Split
from fused_gather._torch import compiler, names

_STATES = "hidden_states", "x"


def version_of(tensor: Tensor) -> Any:
    """It changes with each write."""
    if torch.compiler.is_dynamo_compiling():
        return compiler.ask(_traced_version, tensor)
    if type(tensor) is Split:
        return aliases.count_writes(tensor)
    with names.DisableTorchFunction():
        return object() if tensor.is_inference() else tensor._version


def _traced_version(node: fx.Node) -> int:
    value = node.meta["example_value"]
    return 0 if value.is_inference() else value._version


def run_on_copies(
    convert: Callable[[Tensor], Tensor],
    keywords: tuple[str, ...],
    forward: Any,
    args: Any,
    kwargs: Any,
) -> Any:
    """Converts the hidden states among a module's arguments: the first, or those named so."""
    lent: list[tuple[Tensor, Tensor, Any]] = []
    if args:
        args = (_lend(convert, args[0], lent), *args[1:])
    for key in (*_STATES, *keywords):
        if key in kwargs:
            kwargs = {**kwargs, key: _lend(convert, kwargs[key], lent)}
    result = forward(*args, **kwargs)
    for value, copy, version in lent:
        if version_of(copy) != version:
            value.copy_(copy)
        if result is copy:
            result = value
        elif type(result) is tuple:
            result = tuple([value if each is copy else each for each in result])
    return result


def _lend(convert: Callable[[Tensor], Tensor], value: Any, lent: list[Any]) -> Any:
    if not (isinstance(value, Tensor) and value.dtype.is_floating_point and value.dim() >= 2):
        return value
    copy = unseen(convert, value)
    is_alias = type(copy) is Split and (copy.origin is not None or copy.memory is not None)
    if copy is not value and not is_alias:
        lent.append((value, copy, version_of(copy)))
    return copy


def unseen(function: Callable[..., Any], /, *args: Any) -> Any:
    """For our own code between the model's calls. In a trace the scope lets it pass."""
    if torch.compiler.is_compiling():
        return function(*args)
    with names.DisableTorchFunction():
        return function(*args)


def hide_from_dynamo() -> None:
    """A traced version and a real one cannot be compared."""
    compiler.never_compile(version_of, _lend, unseen)
    compiler.only_inline(run_on_copies)
