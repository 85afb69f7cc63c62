"""Takes one container apart, and puts one together: a pytree node, a mapping or a dataclass."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fused_gather._evaluation.leaves import Refusal
from fused_gather._torch import names

# Well within what Python and its json module can recurse into.
MAX_DEPTH = 128


class Parts(NamedTuple):
    """In pytree's terms. The context of a mapping is its keys, and of a dataclass its fields."""

    kind: Any
    context: Any
    children: Sequence[Any]


def is_registered(kind: Any) -> bool:
    return kind in names.pytree.SUPPORTED_NODES


def is_kind(kind: Any) -> bool:
    return is_registered(kind) or issubclass(kind, Mapping) or dataclasses.is_dataclass(kind)


@functools.lru_cache(maxsize=256)
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def split(value: Any) -> Parts | None:
    """None for a leaf."""
    kind: Any = type(value)
    if isinstance(value, tuple) and names.pytree.is_namedtuple_class(kind):
        kind = collections.namedtuple
    if node := names.pytree.SUPPORTED_NODES.get(kind):
        children, context = node.flatten_fn(value)
        return Parts(kind, context, list(children))
    if isinstance(value, Mapping):
        return Parts(kind, list(value), list(value.values()))
    if dataclasses.is_dataclass(type(value)):
        fields = _field_names(kind)
        return Parts(kind, fields, [getattr(value, name, None) for name in fields])
    return None


def build(kind: Any, context: Any, children: Sequence[Any]) -> Any:
    if node := names.pytree.SUPPORTED_NODES.get(kind):
        return node.unflatten_fn(list(children), context)
    if issubclass(kind, Mapping):
        return _build_mapping(kind, dict(zip(context, children, strict=True)))
    # As copy does: __post_init__ has run on these values once already.
    built = object.__new__(kind)
    for name, child in zip(context, children, strict=True):
        object.__setattr__(built, name, child)
    return built


def _build_mapping(kind: Any, items: dict[Any, Any]) -> Any:
    for make in (lambda: kind(items), lambda: kind(**items)):
        try:
            built = make()
        except Exception:
            continue
        # The constructor may have taken the dict for something else.
        if set(built) == set(items) and all(value is not items for value in built.values()):
            return built
    raise TypeError(f"a {kind.__name__} cannot be made from its items; convert it with dict()")


def too_deep() -> Refusal:
    return Refusal(ValueError, f"is nested over {MAX_DEPTH} deep, or holds itself; flatten it")


def check(parts: Parts, depth: int) -> None:
    """Finds before anything is sent what would fail on the ranks that receive."""
    if depth == MAX_DEPTH:
        raise too_deep()
    if not is_registered(parts.kind):
        try:
            build(*parts)
        except TypeError as error:
            raise Refusal(TypeError, f"cannot be rebuilt: {error}") from None
