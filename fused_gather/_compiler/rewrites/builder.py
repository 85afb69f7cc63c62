"""Adds local nodes to a graph. It moves no node, so collectives keep their order."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fused_gather._compiler.rewrites.rows import aten, value
from fused_gather._torch import names

# What computes each kind of term in the formula of a size.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": torch.sym_min,
    "Max": torch.sym_max,
    "IntTrueDiv": operator.truediv,
    "CeilToInt": math.ceil,
    "FloorToInt": math.floor,
}
_NOT_INHERITED = "tensor_meta", "original_aten", "unbacked_bindings", "eager_input_vals"


def _fake_mode(node: fx.Node) -> Any:
    return names.pytree.tree_leaves(value(node))[0].fake_mode


class Builder:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self._body = graph.find_nodes(op="placeholder")[-1]  # sizes go after this
        self._sizes: dict[Any, Any] = {}
        self._dims: dict[Any, tuple[fx.Node, int]] = {}
        for node in graph.find_nodes(op="placeholder"):
            if isinstance(held := value(node), torch.SymInt):
                self._sizes.setdefault(held.node.expr, node)
            elif isinstance(held, Tensor) and "tangents" not in node.name:
                for dim, length in enumerate(held.shape):
                    if isinstance(length, torch.SymInt):
                        self._dims.setdefault(length.node.expr, (node, dim))

    def knows(self, *lengths: Any) -> bool:
        """Whether they follow from the graph's inputs."""
        symbols = (each.node.expr.free_symbols for each in lengths if names.is_symbolic(each))
        return all(s in self._sizes or s in self._dims for each in symbols for s in each)

    def call(
        self, beside: fx.Node, target: Any, *args: Any, after: Any = None, **kwargs: Any
    ) -> Any:
        """The node goes before `beside`, or else after `after`, into the same pass and checkpoint
        region as `beside`. Its arguments may hold symbolic lengths."""
        args = fx.node.map_aggregate(args, self.size)
        with _fake_mode(beside), names.enable_python_dispatcher():
            result = target(*fx.node.map_arg(args, value), **kwargs)
        if after is not None and after.op == "placeholder":
            after = self._body
        with self.graph.inserting_after(after) if after else self.graph.inserting_before(beside):
            node = self.graph.call_function(target, args, kwargs)
        node.meta = {key: each for key, each in beside.meta.items() if key not in _NOT_INHERITED}
        node.meta["val"] = result
        if after is not None and node.meta.get("partitioner_tag") == "must_be_in_backward":
            node.meta["partitioner_tag"] = "is_backward"  # the forward pass may share it
        return node

    def chain(self, beside: fx.Node, source: fx.Node, *steps: tuple[Any, ...]) -> Any:
        """Applies each op right after `source`, for all to share. A step is an op, its further
        arguments, and perhaps a dict of keywords."""
        for target, *args in steps:
            keywords = args.pop() if args and isinstance(args[-1], dict) else {}
            source = self.call(beside, target, source, *args, after=source, **keywords)
        return source

    def refresh(self, *nodes: Any) -> None:
        """After their inputs have changed shape."""
        with _fake_mode(nodes[0]), names.enable_python_dispatcher():
            for node in nodes:
                node.meta["val"] = node.target(*fx.node.map_arg(node.args, value), **node.kwargs)
                node.meta.pop("tensor_meta", None)
                node.meta.pop("eager_input_vals", None)

    def replace_size(self, node: fx.Node) -> None:
        """By its formula in the graph's inputs."""
        new = self.size(value(node))
        for user in list(node.users):
            user.args, user.kwargs = fx.node.map_arg(
                (user.args, user.kwargs), lambda each: new if each is node else each
            )
        self.graph.erase_node(node)

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        old.replace_all_uses_with(new)
        self.prune(old)

    def prune(self, node: fx.Node) -> None:
        """What was replaced must not count as a user in the next rewrite."""
        if node._erased or node.is_impure() or not isinstance(value(node), Tensor):
            return
        sizes = [user for user in node.users if user.target is aten.sym_size.int]
        if len(sizes) == len(node.users) and self.knows(*map(value, sizes)):
            for size in sizes:
                self.replace_size(size)
            inputs = node.all_input_nodes
            self.graph.erase_node(node)
            for each in inputs:
                self.prune(each)

    def size(self, length: Any) -> Any:
        return self._formula(length.node.expr) if isinstance(length, torch.SymInt) else length

    def _formula(self, expr: Any) -> Any:
        if expr.is_Integer:
            return int(expr)
        if expr in self._dims and expr not in self._sizes:
            self._sizes[expr] = self._add_size(aten.sym_size.int, *self._dims[expr])
        elif expr not in self._sizes:
            add = functools.partial(self._add_size, FUNCTIONS[type(expr).__name__])
            first, *others = map(self._formula, expr.args)
            self._sizes[expr] = functools.reduce(add, others, first) if others else add(first)
        return self._sizes[expr]

    def _add_size(self, target: Any, *args: Any) -> fx.Node:
        with self.graph.inserting_after(self._body):
            self._body = self.graph.call_function(target, args)
        self._body.meta["val"] = target(*map(value, args))
        return self._body
