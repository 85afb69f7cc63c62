"""Plain tensors that meet a DTensor below autograd, where a scope cannot convert them.

Torch makes them within its composite ops and derivative formulas, such as `interpolate`'s indices.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._dtensor.keep_sharded import replicating
from fused_gather._dtensor.ops import attention_kernels
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import compiler, names

aten = torch.ops.aten
# The ops to which these derivative formulas give plain zeros, as for a piece that was not used.
_GIVEN_ZEROS = {
    aten.cat.default: ("SplitBackward", "SplitWithSizesBackward", "UnsafeSplit"),
    aten.stack.default: ("UnbindBackward",),
    aten.index_put.default: ("IndexPut", "UnsafeIndexPut", "torch::autograd::CopySlices"),
}


def may_mix(op: Any) -> bool:
    kinds = [str(each.type) for each in op._schema.arguments if "Tensor" in str(each.type)]
    return len(kinds) > 1 or any("List" in each for each in kinds)


def count_as_replicated(call: OpCall) -> bool:
    if compiler.is_compiling():
        return _has_one(call) and _is_traced_safely(call)
    node = names.current_autograd_node()
    if node is None:
        return False
    if call.op in _GIVEN_ZEROS and node.name().startswith(_GIVEN_ZEROS[call.op]):
        return _has_one(call)
    mesh = replicating.mesh_of(node)
    return mesh is not None and _has_one(call) and all(x.device_mesh == mesh for x in call.inputs)


def _is_operand(value: Any) -> bool:
    """Torch takes a plain scalar itself."""
    return specs.is_plain(value) and value.dim() > 0


def _has_one(call: OpCall) -> bool:
    return any(map(_is_operand, specs.tensors_in([call.args, call.kwargs])))


def _is_traced_safely(call: OpCall) -> bool:
    # Torch would take it too, but asks a symbolic size for a number, which raises.
    if DTensor._op_dispatcher._allow_implicit_replication:
        return True
    if attention_kernels.is_context_parallel() or names.CompileContext.current_compile_id() is None:
        return False
    # Below Dynamo come only the graphs that have passed the following test, and their derivatives.
    if (node := names.current_fx_node()) is None:
        return True
    operands = [each.meta.get("example_value") for each in node.all_input_nodes]
    return _is_torchs(node) and not any(map(_is_operand, specs.tensors_in(operands)))


def _is_torchs(node: fx.Node) -> bool:
    module = getattr(node.target, "__module__", None) or ""
    is_library = module.partition(".")[0] in ("torch", "_operator")
    return node.op == "call_method" or (is_library and not names.is_dynamos(node.target))


def replicate(call: OpCall) -> Any:
    def wrap(tensor: Tensor) -> DTensor:
        return specs.replicated(tensor.detach(), call.mesh)

    args, kwargs = names.pytree.tree_map_only(_is_operand, wrap, (call.args, call.kwargs))
    return call.own_results(call.op(*args, **kwargs))
