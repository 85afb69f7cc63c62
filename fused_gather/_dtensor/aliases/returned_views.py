"""Keeps the link between a graph's outputs, where one is a gathered view of another's memory.

AOTAutograd makes such a view again after the graph, but only if it has a gradient. Here the others
move out of Dynamo's graph, into one that runs eagerly after it.
"""

import collections
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._torch import compiler, names

# Gives the storage that a DTensor is a view of, and the copy that lies between, if any.
Lineage = Callable[[DTensor], tuple[Any, Any]]


def watch(lineage: Lineage) -> None:
    """For the graph that Dynamo is tracing, if any."""
    if names.current_fx_node() is None or compiler.is_exporting():
        return
    output = names.Tracer.current_tx().output
    if getattr(output.compiler_fn, "func", None) is not _compile:
        backend = functools.partial(_compile, output.compiler_fn, lineage)
        output.compiler_fn = functools.update_wrapper(backend, output.compiler_fn, updated=())


def _compile(backend: Any, lineage: Lineage, module: fx.GraphModule, inputs: Any) -> Any:
    graph = module.graph
    storages = _unlinked(graph, lineage)
    if not (storages and (sources := _sources(graph, lineage, storages))):
        return backend(module, inputs)
    tail, twins = fx.Graph(), {}

    def twin(node: fx.Node) -> fx.Node:
        if node in sources and _value(sources[node]) is _value(node):  # a write stays
            return twin(sources[node])
        if node not in twins and node in sources:
            twins[node] = tail.node_copy(node, twin)
        elif node not in twins:
            with tail.inserting_before():
                twins[node] = tail.placeholder(node.name)
        return twins[node]

    output = graph.output_node()
    tail.output(fx.node.map_arg(output.args[0], twin))
    output.args = (tuple(node for node in reversed(twins) if node not in sources),)
    for node in reversed(sources):
        if node in twins and not node.users:
            graph.erase_node(node)
    module.recompile()
    compiled, finish = backend(module, inputs), fx.GraphModule({}, tail)
    return lambda *args: finish(*compiled(*args))


def _value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _dtensors(node: fx.Node) -> list[DTensor]:
    return specs.dtensors_in(_value(node))


def _unlinked(graph: fx.Graph, lineage: Lineage) -> set[Any]:
    """The storages, made within the graph, that its outputs show through different copies."""
    copies = collections.defaultdict(set)
    for node in graph.output_node().all_input_nodes:
        for storage, copy in (lineage(x) for x in _dtensors(node) if not x.requires_grad):
            copies[storage].add(copy)
    given = {lineage(x)[0] for node in graph.find_nodes(op="placeholder") for x in _dtensors(node)}
    return {storage for storage, each in copies.items() if len(each) > 1} - given


def _sources(graph: fx.Graph, lineage: Lineage, storages: set[Any]) -> dict[fx.Node, fx.Node]:
    """For each view of those storages and each write to them, the node that it starts from."""
    held = {node: {lineage(x)[0] for x in _dtensors(node)} & storages for node in graph.nodes}
    sources: dict[fx.Node, fx.Node] = {}
    for node in filter(held.get, graph.nodes):
        name = getattr(node.target, "__name__", str(node.target))
        if _changes_layout(name):
            raise NotImplementedError(
                f"{name}() changes the shape of a DTensor, and the compiled function returns a "
                f"gathered view of the same memory; use {name[:-1]}(), or return a clone()"
            )
        for each in node.all_input_nodes if _is_one_op(node) else ():
            if held[each] & held[node] and (each in sources or isinstance(_value(each), DTensor)):
                sources.setdefault(node, each)
    return sources


def _changes_layout(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if re.fullmatch(r"[a-z]\w*_", name) else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return name != "detach_" and any(torch.Tag.inplace_view in op.tags for op in overloads)


def _is_one_op(node: fx.Node) -> bool:
    """And not a whole function, such as a checkpoint's."""
    return node.op == "call_method" or inspect.isbuiltin(node.target) or node.target is torch.split
