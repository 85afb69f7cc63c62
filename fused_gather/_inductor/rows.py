"""Graph nodes seen as matrices, whose rows are a tensor's in its own order or in slot order.

A staging buffer of aligned slots is such a matrix: the same rows, shuffled, and then rows of zeros.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fused_gather._ops import ops
from fused_gather._torch import names

aten = torch.ops.aten
_SLOT_ALIGN_BYTES = 16
_VIEWS = aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.alias.default


def value(argument: Any) -> Any:
    return argument.meta["val"] if isinstance(argument, fx.Node) else argument


def width(node: fx.Node) -> Any:
    return value(node).size(-1)


def has_aligned_rows(node: fx.Node) -> bool:
    if not names.has_static_value(columns := width(node)):
        return False
    return columns > 0 and int(columns) * value(node).itemsize % _SLOT_ALIGN_BYTES == 0


def keeps_rows(node: fx.Node) -> bool:
    """Whether this is a view with the same rows as its input."""
    return (
        node.target in _VIEWS
        and min(value(node).dim(), value(node.args[0]).dim()) > 0
        and names.statically_known_true(width(node) == width(node.all_input_nodes[0]))
    )


def beneath_views(node: fx.Node) -> fx.Node:
    while keeps_rows(node):
        node = node.all_input_nodes[0]
    return node


def is_transpose(node: Any) -> bool:
    return node.target is aten.permute.default and list(node.args[1]) == [1, 0]


@dataclass(frozen=True)
class Split:
    """A tensor's shape without its width, and how it is split. Lengths are nodes or numbers."""

    lengths: tuple[Any, ...]
    dim: int
    num_ranks: int
    # In elements, for rows of `width`.
    slot_numel: Any
    width: int

    @property
    def key(self) -> str:
        return f"{[value(length) for length in self.lengths]} {self.dim} {self.num_ranks}"


class Builder:
    """Adds nodes with their fake values. The graph needs sorting afterwards."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._packed: dict[tuple[fx.Node, str], fx.Node] = {}
        self._sizes: dict[str, fx.Node] = {}
        for node in graph.nodes:
            # Not one that is read off a tensor which may go.
            inputs = node.all_input_nodes
            if isinstance(node.meta.get("val"), torch.SymInt) and all(
                each.op == "placeholder" or not isinstance(value(each), Tensor) for each in inputs
            ):
                self._sizes.setdefault(str(value(node)), node)
        self._kept = set(self._sizes.values())

    def size(self, length: Any) -> Any:
        """A node or a number, or None if the graph has neither."""
        return int(length) if names.has_static_value(length) else self._sizes.get(str(length))

    def call(self, beside: fx.Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The node belongs to the same pass and checkpoint region as `beside`."""
        fake_args = fx.node.map_arg(args, value)
        with value(beside).fake_mode, names.enable_python_dispatcher():
            result = target(*fake_args, **kwargs)
        if isinstance(result, int):
            return result
        with self._graph.inserting_before(beside):
            node = self._graph.call_function(target, args, kwargs)
        skipped = "tensor_meta", "original_aten", "unbacked_bindings"
        node.meta = {key: each for key, each in beside.meta.items() if key not in skipped}
        node.meta["val"] = result
        return node

    def slot_rows(self, beside: fx.Node, split: Split) -> Any:
        return self.call(beside, operator.floordiv, split.slot_numel, split.width)

    def as_matrix(self, beside: fx.Node, flat: fx.Node, split: Split, columns: int) -> fx.Node:
        rows = self.call(beside, operator.mul, self.slot_rows(beside, split), split.num_ranks)
        return self.call(beside, aten.view.default, flat, [rows, columns])

    def must_stay(self, node: fx.Node) -> bool:
        return node.is_impure() or node in self._kept

    def is_packed(self, node: fx.Node, split: Split) -> bool:
        return (beneath_views(node), split.key) in self._packed

    def pack(self, beside: fx.Node, node: fx.Node, split: Split, check: fx.Node | None) -> fx.Node:
        """In slot order. With `check`, through a `_pack_shards` like that one, which has checks."""
        key = beneath_views(node), split.key
        if key not in self._packed:
            columns = int(width(node))
            tensor = self.call(beside, aten.reshape.default, node, [*split.lengths, columns])
            numel = self.call(beside, operator.mul, self.slot_rows(beside, split), columns)
            if check is None:
                call = ops._pack.default, tensor, split.dim, split.num_ranks, numel
            else:
                given = arguments_of(check)
                call = check.target, tensor, split.dim, given["rows"], numel, given["group_name"]  # type: ignore[assignment]
            self._packed[key] = self.as_matrix(beside, self.call(beside, *call), split, columns)
        return self._packed[key]

    def unpack(self, beside: fx.Node, slots: fx.Node, split: Split) -> fx.Node:
        """Back in the tensor's own order, as a matrix."""
        columns = int(width(slots))
        shape = [*split.lengths, columns]
        tensor = self.call(beside, ops._unpack.default, slots, shape, split.dim, split.num_ranks)
        return self.call(beside, aten.view.default, tensor, [-1, columns])


def arguments_of(node: fx.Node) -> dict[str, Any]:
    return dict(zip(names.argument_names(node.target), node.args, strict=True))
