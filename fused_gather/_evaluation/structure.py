"""A batch's containers as JSON, which ranks can compare, and rebuild if they have no batch.

A node is `[kind, context, children]` in pytree's terms, and a leaf is null.
"""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fused_gather._evaluation import containers, naming
from fused_gather._evaluation.containers import Parts
from fused_gather._evaluation.leaves import Refusal
from fused_gather._evaluation.peers import to_json


class Place(NamedTuple):
    """Of a leaf."""

    # Such as "['ids'].left"
    path: str
    keys: tuple[str, ...]
    # In the order in which this rank's containers hold their leaves.
    position: int


class Structure(NamedTuple):
    # Parts whose children are Parts again, or None for a leaf.
    tree: Parts | None
    text: str

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        def build(node: Parts | None) -> Any:
            if node is None:
                return next(remaining)
            return containers.build(node.kind, node.context, list(map(build, node.children)))

        positions = [place.position for place in places(self.text)]
        remaining = (leaf for _, leaf in sorted(zip(positions, leaves, strict=True)))
        return build(self.tree)


def flatten(value: Any, name: str, is_leaf: Callable[[Any], bool]) -> tuple[Structure, list[Any]]:
    """The leaves come in the order of `places`."""
    leaves = []
    # The containers around the value in hand, and its index in each.
    trail: list[tuple[Any, Any, int, int]] = []

    def walk(value: Any) -> tuple[Parts | None, Any]:
        if type(value) is Tensor or is_leaf(value) or not (parts := containers.split(value)):
            leaves.append(value)
            return None, None
        containers.check(parts, len(trail))
        kind, context = naming.encode(parts.kind, {}), naming.encode(parts.context, {})
        trees, nodes = [], []
        for index, child in enumerate(parts.children):
            trail.append((kind, context, len(parts.children), index))
            tree, node = walk(child)
            trees.append(tree)
            nodes.append(node)
            trail.pop()
        return Parts(parts.kind, parts.context, trees), [kind, context, nodes]

    try:
        tree, node = walk(value)
    except Refusal as refusal:
        steps = (naming.steps_of(*each[:3])[each[3]][0] for each in trail)
        raise refusal.of(name + "".join(steps)) from None
    text = to_json(node)
    return Structure(tree, text), [leaves[place.position] for place in places(text)]


@functools.lru_cache(maxsize=64)
def places(text: str) -> list[Place]:
    """Ranks may fill a dict in any order, so leaves travel sorted by path."""

    def walk(node: Any, path: str, keys: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
        if node is None:
            yield path, keys
            return
        kind, context, children = node
        steps = naming.steps_of(kind, context, len(children))
        for (step, key), child in zip(steps, children, strict=True):
            yield from walk(child, path + step, (*keys, key))

    return sorted(Place(*each, index) for index, each in enumerate(walk(json.loads(text), "", ())))


@functools.lru_cache(maxsize=64)
def outline(text: str) -> str:
    """Readable, and equal for structures that differ only in the order of a mapping's keys."""

    def show(node: Any) -> str:
        if node is None:
            return "*"
        kind, context, children = node
        shown = list(map(show, children))
        if (keys := naming.keys_of(kind, context, len(children))) is not None:
            shown = sorted(f"{key!r}: {child}" for key, child in zip(keys, shown, strict=True))
        elif context is not None:
            shown.insert(0, json.dumps(context))
        return f"{kind['class'].rpartition(':')[2]}({', '.join(shown)})"

    return show(json.loads(text))


def decode(text: str) -> Structure:
    def tree_of(node: Any) -> Parts | None:
        if node is None:
            return None
        kind, context = naming.decode_kind(node[0], {}), naming.decode(node[1], {})
        return Parts(kind, context, list(map(tree_of, node[2])))

    try:
        return Structure(tree_of(json.loads(text)), text)
    except naming.NotFound as missing:
        raise TypeError(
            f"this rank passed None, and cannot rebuild its peers' batch, which holds {missing}; "
            "pass the same containers here, with None or an empty tensor for each leaf"
        ) from None
