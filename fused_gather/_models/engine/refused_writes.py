"""Where a rule returns a copy for a view of an ordinary DTensor, refuses a write that one of the
two would miss. A `Split` passes such a write on: see aliases.py."""

import functools
import itertools
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from fused_gather._dtensor import specs
from fused_gather._dtensor.keep_sharded.replicating import is_write
from fused_gather._torch import names


def _base_of(tensor: Any) -> Any:
    return tensor if getattr(tensor, "_base", None) is None else tensor._base


def note(source: Tensor, results: Any) -> None:
    for copy in specs.tensors_in([results]):
        if torch.compiler.is_dynamo_compiling():
            names.comptime(_check_when_traced)
            continue
        for one, other in ((source, copy), (copy, source)):
            twins = vars(_base_of(one)).setdefault("_fused_gather_twins", [])
            twins.append(weakref.ref(_base_of(other)))


def check_write(function: Any, target: Tensor) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if any(each() is not None for each in getattr(_base_of(target), "_fused_gather_twins", ())):
        _refuse(function.__name__, target)


def _refuse(name: str, target: Tensor) -> NoReturn:
    raise NotImplementedError(
        f"{name} writes to a tensor of {list(target.shape)} that would share its memory with a "
        "slice or a reshape of the split sequence; write to a clone(), or use an op that "
        "returns a new tensor"
    )


def _check_when_traced(frame: Any) -> None:
    source, copy = (frame.get_local(name).as_proxy().node for name in ("source", "copy"))
    check = functools.partial(_check_graph, source, copy)
    names.Tracer.current_tx().output.add_graph_finalizer(check)


def _memory_of(node: Any) -> int | None:
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return id(_base_of(value)) if isinstance(value, Tensor) else None


def _check_graph(source: fx.Node, copy: fx.Node, _: fx.GraphModule) -> None:
    """The other tensor is alive if a later node or the caller may read it."""
    pair = {_memory_of(source), _memory_of(copy)}
    inputs = set(map(_memory_of, copy.graph.find_nodes(op="placeholder")))
    alive = inputs & pair
    for node in itertools.takewhile(lambda node: node is not copy, reversed(copy.graph.nodes)):
        alive |= pair & set(map(_memory_of, node.all_input_nodes))
        name = getattr(node.target, "__name__", node.target)
        is_in_place = is_write(name) or node.kwargs.get("inplace")
        target = node.args[0] if is_in_place and node.args else node.kwargs.get("out")
        if _memory_of(target) in pair and alive - {_memory_of(target)}:
            _refuse(name, target.meta["example_value"])
