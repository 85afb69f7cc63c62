"""Has Inductor's code enter torch's own collectives in the ledger that finds ranks that disagree.

An entry must come just before its collective. No node of a graph is sure to stay there, so it is a
line of the generated code.
"""

import functools
from typing import Any

from fused_gather._ops import ops
from fused_gather._torch import names

# In the meta of torch's collective: what it does, the whole's shape, the split dim and the group.
CALL = "fused_gather_call"


def enter_calls(graph: Any, sending: list[Any]) -> None:
    if graph.cpp_wrapper or graph.fx_wrapper:
        return
    for kernel in [each.node for each in sending]:
        if call := getattr(getattr(kernel, "fx_node", None), "meta", {}).get(CALL):
            kernel.codegen = functools.partial(_write, kernel.codegen, kernel, *call)


def _write(
    write_kernel: Any, kernel: Any, kind: str, shape: Any, dim: int, group_name: str, code: Any
) -> None:
    graph = names.inductor("virtualized:V").graph
    sizes = list(map(graph.sizevars.simplify, _expressions(shape)))
    if set().union(*(each.free_symbols for each in sizes)) <= _symbols_in(code, graph):
        whole = f"{code.codegen_shape_tuple(sizes)}, {dim}, {kernel.get_dtype()}"
        where = f"{kernel.get_device().type == 'cpu'}, {group_name!r}"
        code.writeline(f"torch.ops.{ops._enter_call.default}({kind!r}, {whole}, {where})")
    write_kernel(code)


def _expressions(shape: Any) -> list[Any]:
    return names.inductor("utils:convert_shape_to_inductor")(shape)


def _symbols_in(code: Any, graph: Any) -> set[Any]:
    """Those that it reads from its inputs. A part of a graph gets only what its kernels use."""
    if type(code) is not names.inductor("codegen.wrapper:PythonWrapperCodegen"):
        return set()
    boxes = names.inductor("ir:TensorBox")
    inputs = graph.graph_inputs.values()
    return {x for each in inputs for x in (each.get_size() if type(each) is boxes else [each])}
