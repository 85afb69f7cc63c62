"""Ops on complex tensors. Torch would drop a conjugate view's flag where it redistributes an
operand, and where a kernel such as `pinv`'s makes one."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._torch import lazy_views, names


def may_be_lost(op: Any, inputs: list[DTensor]) -> bool:
    """Views keep the flag, and a pointwise op's operands come without one."""
    if not any(each.is_complex() for each in inputs):
        return False
    return not (op.is_view or torch.Tag.pointwise in op.tags or "_foreach_" in op.name())


def run(decide: Callable[[], Any], dispatcher: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """Carries the plan out too: torch would cache it, and its key does not hold the flag."""
    with lazy_views.honoured():
        plan = decide()
        if not isinstance(plan, names.OutputSharding):
            return plan
        results = specs.run_on_shards(dispatcher, op, args, kwargs, plan)
    is_in_place = op.overloadpacket.__name__.endswith("_")
    has_out = any(argument.is_out for argument in op._schema.arguments)
    if is_in_place or has_out or op is torch.ops.aten.equal.default:
        mesh = specs.dtensors_in(args, kwargs)[0].device_mesh
        return dispatcher._dispatch_fast_path_python_tail(
            op, args, kwargs, mesh, plan, results, True, is_in_place, has_out
        )
    return dispatcher.wrap(results, plan.output_spec)
