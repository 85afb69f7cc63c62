"""Enters a graph's calls of torch's collectives in the ledger that finds ranks that disagree.

An entry must come just before its collective. Inductor may move any node away from there, so its
entries are lines of the generated code. Other backends run nodes in order, and get one more.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.dlpack import from_dlpack, to_dlpack

from fused_gather._compiler.safety import passes
from fused_gather._native import native
from fused_gather._ops import ops
from fused_gather._torch import compiler, names

# In the meta of torch's collective, and of a pipeline in its place: _enter_call's first arguments.
CALL = "fused_gather_call"
_ROWS = "fused_gather_rows"
# For generated code. Through torch.ops, the entries would be 4% of a step's host time.
_enter_call = native.enter_call


@torch.library.custom_op("fused_gather::_entered", mutates_args=())
def _entered(
    tensor: Tensor, kind: str, shape: list[int], dim: int, is_on_cpu: bool, group_name: str
) -> Tensor:
    ops._enter_call.default(kind, shape, dim, tensor.dtype, is_on_cpu, group_name, False, [])
    # An op may not return its input. Only the collective reads this, so it need be no copy.
    return from_dlpack(to_dlpack(tensor.detach())) if tensor.numel() else tensor.clone()


_entered.register_fake(lambda tensor, *_: torch.empty_like(tensor))


def enter_in_graph(tensor: Tensor, call: tuple[Any, ...]) -> Tensor:
    """What the collective is to send."""
    if not compiler.is_compiling() or compiler.is_exporting() or compiler.is_for_inductor():
        return tensor
    _skip_in_inductor()
    kind, shape, dim, _, *where = call
    return ops._entered.default(passes.hide_constant(tensor), kind, shape, dim, *where)


@functools.cache
def _skip_in_inductor() -> None:
    """Another backend may yet hand its graph to Inductor."""
    register = names.inductor("lowering:register_lowering")
    register(ops._entered.default, type_promotion_kind=None)(lambda tensor, *_: tensor)


def enter_calls(graph: Any, sending: list[Any]) -> None:
    for kernel in [each.node for each in sending]:
        if (node := getattr(kernel, "fx_node", None)) and _is_entered(graph, node):
            kernel.codegen = functools.partial(_write, graph, kernel.codegen, node)


def checks_shard(graph: Any, rows: Any) -> bool:
    """Whether the entry of the gather that sends the node being lowered will check these rows."""
    users = list(graph.current_node.users)
    if len(users) != 1 or not _is_entered(graph, users[0]) or _may_be_cut(graph):
        return False
    users[0].meta[_ROWS] = rows
    return True


def _is_entered(graph: Any, node: fx.Node) -> bool:
    if CALL not in node.meta:
        return False
    boxes, inputs = names.inductor("ir:TensorBox"), graph.graph_inputs.values()
    given = {x for each in inputs for x in (each.get_size() if type(each) is boxes else [each])}
    return all(each.free_symbols <= given for each in _sizes(graph, node))


def _may_be_cut(graph: Any) -> bool:
    """Into parts, each of which gets only the sizes that its kernels use."""
    return names.inductor_config.triton.cudagraphs or hasattr(graph, "parent")


def _sizes(graph: Any, node: fx.Node) -> list[Any]:
    sizes = names.inductor("utils:convert_shape_to_inductor")(node.meta[CALL][1])
    return list(map(graph.sizevars.simplify, sizes))


def _write(graph: Any, write_kernel: Any, node: fx.Node, code: Any) -> None:
    (kind, _, *constants), sizes, op = node.meta[CALL], _sizes(graph, node), ops._enter_call.default
    constants.append(passes.is_ours(node.target))
    rows = [node.meta[_ROWS]] if _ROWS in node.meta else []
    is_part = isinstance(code, names.inductor("codegen.wrapper:SubgraphPythonWrapperCodegen"))
    if graph.aot_mode or graph.fx_wrapper:
        _as_kernel(graph, op, [kind, sizes, *constants, rows]).codegen(code)
    elif graph.cpp_wrapper:  # through Python, as torch's collective is, which keeps the error
        write = code.generate_fallback_kernel_with_runtime_lookup_python
        write("entry", f"torch.ops.{op}", op, [kind, sizes, *constants, rows], [], [])
    elif not (is_part and any(each.free_symbols for each in sizes)):
        shape, own = map(code.codegen_shape_tuple, (sizes, rows))
        code.add_import_once("from fused_gather._compiler.safety.ledger import _enter_call")
        code.writeline(f"_enter_call({kind!r}, {shape}, {repr(constants)[1:-1]}, {own})")
    write_kernel(code)


def _as_kernel(graph: Any, op: Any, arguments: list[Any]) -> Any:
    """A call with no tensors, made too late for the scheduler to move it."""
    symbolic = functools.partial(graph.sizevars.shape_env.create_symintnode, hint=None)
    arguments = [
        list(map(symbolic, each)) if isinstance(each, list) else each for each in arguments
    ]
    layout = names.inductor("ir:NoneLayout")(device=None)
    return names.inductor("ir:FallbackKernel")(layout, op, [], [], lambda *_: ((*arguments,), {}))
