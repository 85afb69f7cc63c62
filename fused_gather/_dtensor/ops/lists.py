"""The `_foreach_` and fused ops of optimizers and clipping, which take lists of tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._dtensor.aliases import gathered_views
from fused_gather._dtensor.ops import scalars
from fused_gather._dtensor.ops.call import OpCall

aten = torch.ops.aten
REDUCTIONS: dict[Any, Any] = {
    aten._foreach_norm.Scalar: lambda x, ord=2, dtype=None: torch.linalg.vector_norm(
        x, ord, dtype=dtype
    ),
    aten._foreach_max.default: torch.max,
}


def takes_lists(op: Any) -> bool:
    is_named = op.overloadpacket.__name__.startswith(("_foreach_", "_fused_", "_amp_foreach_"))
    return is_named and isinstance(op._schema.arguments[0].type, torch.ListType)


def is_mixed(call: OpCall) -> bool:
    """A model may have plain parameters beside its DTensors."""
    return not all(isinstance(each, DTensor) for each in call.args[0])


def run_by_kind(call: OpCall) -> Any:
    kinds = [specs.is_plain(each) for each in call.args[0]]
    return _run_parts(
        call, [[i for i, x in enumerate(kinds) if x == kind] for kind in sorted({*kinds})]
    )


def writes_to_copies(call: OpCall) -> bool:
    """Two of the targets may share memory, which their gathered copies would not."""
    return (
        gathered_views.exist(call)
        and len(call.args[0]) > 1
        and any(map(gathered_views.is_copy, call.written))
    )


def writes_to_terms(call: OpCall) -> bool:
    """The same holds of partial sums, which are summed into copies."""
    return len(call.args[0]) > 1 and any(map(specs.terms_of, call.written))


def run_in_turn(call: OpCall) -> Any:
    return _run_parts(call, [[index] for index in range(len(call.args[0]))])


def _run_parts(call: OpCall, parts: list[list[int]]) -> Any:
    """One call for each list of indices."""
    tensors, calls = call.args[0], []
    for part in parts:
        changes: dict[str, Any] = {}
        is_plain = specs.is_plain(tensors[part[0]])
        for name, value in call.given.items():
            if isinstance(value, list | tuple) and len(value) == len(tensors):
                changes[name] = [value[i] for i in part]
            elif name == "scalars" and isinstance(value, Tensor):
                changes[name] = value[part]
            elif is_plain and isinstance(value, DTensor) and value.numel() == 1:
                changes[name] = scalars.value_of(value)
        if is_plain and specs.dtensors_in(call.given | changes):
            return call.proceed()  # a plain tensor meets a DTensor after all
        calls.append((part, changes))
    results: dict[int, Any] = {}
    for part, changes in calls:
        results |= dict(zip(part, call.again(**changes) or (), strict=False))
    return [results[i] for i in range(len(tensors))] if call.op._schema.returns else None


def has_awkward_term(call: OpCall) -> bool:
    """An empty shard has no maximum, and the rules for partial sums take one tensor at a time."""
    return any(specs.empty_dims(each) or specs.terms_of(each) for each in call.inputs)


def run_one_by_one(call: OpCall) -> Any:
    return [REDUCTIONS[call.op](each, *call.args[1:], **call.kwargs) for each in call.args[0]]
