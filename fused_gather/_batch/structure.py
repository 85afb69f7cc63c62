"""A batch's containers as JSON, which ranks can compare, and rebuild if they have no batch.

A node is `[type, context, children]` in pytree's terms, and a leaf is null. Decoding imports
nothing: a class is looked up by name among the modules that this rank has loaded.
"""

import collections
import functools
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fused_gather._torch import names

# Well within what Python and its json module can recurse into.
MAX_DEPTH = 128


@dataclass(frozen=True)
class Structure:
    spec: Any
    text: str
    # Ranks may fill a dict in any order, so leaves travel sorted by key. This has their indices.
    order: list[int]

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        placed = dict(zip(self.order, leaves, strict=True))
        return self.spec.unflatten([placed[index] for index in range(len(leaves))])


def _check_depth(value: Any, depth: int) -> None:
    if names.pytree.tree_is_leaf(value):
        return
    if depth == MAX_DEPTH:
        raise ValueError(f"batch is nested over {MAX_DEPTH} deep, or holds itself; flatten it")
    kind = collections.namedtuple if names.pytree.is_namedtuple(value) else type(value)
    for child in names.pytree.SUPPORTED_NODES[kind].flatten_fn(value)[0]:
        _check_depth(child, depth + 1)


def flatten(batch: Any) -> tuple[Structure, list[Any]]:
    _check_depth(batch, 0)
    leaves, spec = names.pytree.tree_flatten(batch)
    structure = _structure_of(spec)
    return structure, [leaves[index] for index in structure.order]


@functools.lru_cache(maxsize=64)
def _structure_of(spec: Any) -> Structure:
    text = json.dumps(_encode_node(spec), separators=(",", ":"))
    return Structure(spec, text, [index for _, index in _sorted_leaves(text)])


def _encode_node(spec: Any) -> Any:
    if spec.is_leaf():
        return None
    return [_encode(spec.type), _encode(spec.context), list(map(_encode_node, spec.children()))]


def _encode(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return list(map(_encode, value))
    if type(value) is tuple:
        return {"tuple": list(map(_encode, value))}
    if isinstance(value, type) or value is collections.namedtuple:
        fields = {"fields": value._fields} if hasattr(value, "_fields") else {}
        return {"class": f"{value.__module__}:{value.__qualname__}", **fields}
    return {"other": repr(value)}


def _keys(node: list[Any]) -> list[Any] | None:
    """Those of a mapping's children."""
    kind, context, children = node
    keys = context[1] if kind["class"] == "collections:defaultdict" else context
    return keys if isinstance(keys, list) and len(keys) == len(children) else None


@functools.lru_cache(maxsize=64)
def _sorted_leaves(text: str) -> list[tuple[str, int]]:
    """Each leaf's path, and its index in pytree's order."""

    def paths(node: Any, path: str) -> Iterator[str]:
        if node is None:
            yield path
            return
        _, context, children = node
        if isinstance(context, dict) and "fields" in context:
            steps = [f".{field}" for field in context["fields"]]
        else:
            steps = [f"[{key!r}]" for key in _keys(node) or range(len(children))]
        for step, child in zip(steps, children, strict=True):
            yield from paths(child, path + step)

    return sorted(zip(paths(json.loads(text), "batch"), itertools.count()))


def leaf_paths(text: str) -> list[str]:
    return [path for path, _ in _sorted_leaves(text)]


@functools.lru_cache(maxsize=64)
def outline(text: str) -> str:
    """Readable, and equal for structures that differ only in the order of a mapping's keys."""

    def show(node: Any) -> str:
        if node is None:
            return "*"
        kind, context, children = node
        shown = list(map(show, children))
        if (keys := _keys(node)) is not None:
            shown = sorted(f"{key!r}: {child}" for key, child in zip(keys, shown, strict=True))
        elif context is not None:
            shown.insert(0, json.dumps(context))
        return f"{kind['class'].rpartition(':')[2]}({', '.join(shown)})"

    return show(json.loads(text))


def decode(text: str) -> Structure:
    def node_of(node: Any) -> Any:
        if node is None:
            return names.pytree.tree_structure(0)
        kind, context, children = node
        if (container := _decode(kind)) not in names.pytree.SUPPORTED_NODES:
            raise _cannot_rebuild(kind["class"])
        return names.pytree.TreeSpec(container, _decode(context), list(map(node_of, children)))

    return Structure(node_of(json.loads(text)), text, [i for _, i in _sorted_leaves(text)])


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(map(_decode, value["tuple"]))
    if "other" in value:
        raise _cannot_rebuild(value["other"])
    module, _, path = value["class"].partition(":")
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if "fields" in value:
        if isinstance(found, type) and issubclass(found, tuple):
            return found
        return collections.namedtuple(path.rpartition(".")[2], value["fields"])
    if not isinstance(found, type) and found is not collections.namedtuple:
        raise _cannot_rebuild(value["class"])
    return found


def _cannot_rebuild(what: str) -> TypeError:
    return TypeError(
        f"this rank passed None, and cannot rebuild its peers' batch, which holds {what}; pass the "
        "same containers here, with None or an empty tensor for each leaf"
    )
