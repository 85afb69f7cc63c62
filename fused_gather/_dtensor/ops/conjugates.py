"""Ops on complex tensors. Torch would drop a conjugate view's flag where it redistributes an
operand, and where a kernel such as `pinv`'s makes one."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import lazy_views, names

# Whether a graph may hold such an op.
was_traced = False


def drops_flags(op: Any) -> bool:
    """Views keep the flag, and a pointwise op's operands come without one."""
    return not (op.is_view or torch.Tag.pointwise in op.tags or "_foreach_" in op.name())


def is_complex(call: OpCall) -> bool:
    return any(each.is_complex() for each in call.inputs)


def run(call: OpCall) -> Any:
    """Carries the plan out too: torch would cache it, and its key does not hold the flag."""
    global was_traced
    was_traced |= names.are_we_tracing()
    op, args, kwargs, dispatcher = call.op, call.args, call.kwargs, DTensor._op_dispatcher
    with lazy_views.honoured():
        plan = call.proceed()
        if not isinstance(plan, names.OutputSharding):
            return plan
        results = specs.run_on_shards(op, args, kwargs, plan)
    is_in_place = call.name.endswith("_")
    has_out = any(argument.is_out for argument in op._schema.arguments)
    if is_in_place or has_out or op is torch.ops.aten.equal.default:
        return dispatcher._dispatch_fast_path_python_tail(
            op, args, kwargs, call.mesh, plan, results, True, is_in_place, has_out
        )
    return dispatcher.wrap(results, plan.output_spec)


def run_checked(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """A graph's first call runs under a dispatch mode of torch's, which loses the flags too."""
    with lazy_views.honoured():
        return mode.__torch_dispatch__(op, types, args, kwargs)
