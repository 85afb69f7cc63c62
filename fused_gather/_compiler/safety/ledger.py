"""Has Inductor's code enter torch's own collectives in the ledger that finds ranks that disagree.

An entry must come just before its collective. No node of a graph is sure to stay there, so it is a
line of the generated code.
"""

import functools
from typing import Any

from fused_gather._ops import ops
from fused_gather._torch import names

# In the meta of torch's collective: _enter_call's arguments.
CALL = "fused_gather_call"


def enter_calls(graph: Any, sending: list[Any]) -> None:
    if graph.cpp_wrapper or graph.fx_wrapper:
        return
    for kernel in [each.node for each in sending]:
        # A pipeline inherits the meta of only some of the nodes that it replaces.
        is_torchs = str(getattr(kernel, "op_overload", "")).startswith("_c10d_functional.")
        if is_torchs and (call := kernel.fx_node.meta.get(CALL)):
            kernel.codegen = functools.partial(_write, graph, kernel.codegen, call)


def _write(graph: Any, write_kernel: Any, call: tuple[Any, ...], code: Any) -> None:
    kind, shape, *constants = call
    sizes = names.inductor("utils:convert_shape_to_inductor")(shape)
    sizes = list(map(graph.sizevars.simplify, sizes))
    if set().union(*(each.free_symbols for each in sizes)) <= _symbols_in(code, graph):
        arguments = repr(kind), code.codegen_shape_tuple(sizes), *map(repr, constants)
        code.writeline(f"torch.ops.{ops._enter_call.default}({', '.join(arguments)})")
    write_kernel(code)


def _symbols_in(code: Any, graph: Any) -> set[Any]:
    """Those that it reads from its inputs. A part of a graph gets only what its kernels use."""
    if type(code) is not names.inductor("codegen.wrapper:PythonWrapperCodegen"):
        return set()
    boxes = names.inductor("ir:TensorBox")
    inputs = graph.graph_inputs.values()
    return {x for each in inputs for x in (each.get_size() if type(each) is boxes else [each])}
