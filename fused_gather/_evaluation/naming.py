"""A container's class and keys as JSON, and back.

Decoding imports nothing: a class is looked up by name among the modules that this rank has loaded.
What has no such name is found only in `known`, which encoding fills.
"""

import collections
import dataclasses
import sys
from typing import Any

import numpy as np

from fused_gather._evaluation import containers

Known = dict[str, Any]


class NotFound(Exception):
    """Takes the name."""


def encode(value: Any, known: Known) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        items = [encode(item, known) for item in value]
        return items if type(value) is list else {"tuple": items}
    if isinstance(value, np.integer | np.str_):
        return {"numpy": value.dtype.str, "item": value.item()}
    if not (isinstance(value, type) or value is collections.namedtuple):
        known[repr(value)] = value
        return {"other": repr(value)}
    name = f"{value.__module__}:{value.__qualname__}"
    known[name] = value
    if dataclasses.is_dataclass(value):
        return {"class": name, "dataclass": True, "registered": containers.is_registered(value)}
    return (
        {"class": name, "fields": value._fields} if hasattr(value, "_fields") else {"class": name}
    )


def decode(value: Any, known: Known) -> Any:
    if isinstance(value, list):
        return [decode(item, known) for item in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(decode(value["tuple"], known))
    if "numpy" in value:
        return np.dtype(value["numpy"]).type(value["item"])
    name: str = value["class" if "class" in value else "other"]
    if name in known:
        return known[name]
    found = _look_up(name) if "class" in value else None
    if "fields" in value and not (isinstance(found, type) and issubclass(found, tuple)):
        found = _namedtuple(name.replace(":", ".").rpartition(".")[2], value["fields"])
    if not isinstance(found, type) and found is not collections.namedtuple:
        raise NotFound(name)
    known[name] = found
    return found


def decode_kind(value: Any, known: Known) -> Any:
    if not containers.is_kind(kind := decode(value, known)):
        raise NotFound(value["class"])
    return kind


def _namedtuple(name: str, fields: list[str]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def local_names(known: Known) -> list[str]:
    """Those that a rank cannot decode unless it holds the same thing."""
    return [
        name
        for name, value in known.items()
        if _look_up(name) is None and not (isinstance(value, type) and hasattr(value, "_fields"))
    ]


def _look_up(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return found


def keys_of(kind: Any, context: Any, count: int) -> list[Any] | None:
    """Those of the `count` children of an encoded container, if they have any."""
    if kind["class"] == "collections:defaultdict":
        context = context[1]
    elif (
        "dataclass" in kind and isinstance(context, list) and list(map(type, context)) == [list] * 2
    ):
        context = context[0]  # torch lists the fields that are None apart
    return context if isinstance(context, list) and len(context) == count else None


def steps_of(kind: Any, context: Any, count: int) -> list[tuple[str, str]]:
    """For each child: how Python would reach it, and its key, which is alike in any container."""
    is_namedtuple = isinstance(context, dict) and "fields" in context
    keys = context["fields"] if is_namedtuple else keys_of(kind, context, count)
    if keys and (is_namedtuple or "dataclass" in kind):
        return [(f".{key}", repr(key)) for key in keys]
    return [(f"[{key!r}]", repr(key)) for key in keys or range(count)]
