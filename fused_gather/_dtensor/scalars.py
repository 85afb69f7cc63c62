"""Reading a DTensor's one value. Scripts do that on one rank alone, so it must never wait."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import copies, fallback, scope, specs
from fused_gather._dtensor.call import Call
from fused_gather._torch import names

aten = torch.ops.aten
READS = {aten._local_scalar_dense.default, aten.item.default, aten.is_nonzero.default}


def needs_other_ranks(call: Call) -> bool:
    tensor = call.args[0]
    is_split = any(max(over) > 1 for over in specs.splits_of(tensor).values())
    is_apart = is_split or bool(specs.terms_of(tensor)) or copies.is_stale(tensor)
    return is_apart and specs.is_ours(tensor) and names.guard_or_false(tensor.numel() == 1)


def gather_or_refuse(call: Call) -> Any:
    # All ranks run a graph, or an op such as one_hot that reads a maximum, so none is left waiting.
    if names.are_we_tracing() or scope.is_running_op.get():
        return run_on_values(call)
    is_stale = copies.is_stale(call.args[0])
    why = "is a gathered view of a tensor that has changed since, and so " if is_stale else ""
    raise RuntimeError(
        f"item() ({call.op}) cannot read {fallback.describe(call.inputs)}, which {why}needs other "
        "ranks' values; call full_tensor() on all ranks, and read its result on any"
    )


def change_a_plain_tensor(call: Call) -> bool:
    """As clipping scales a plain gradient by a factor that comes from DTensors."""
    if not specs.is_plain(call.args[0]) or call.written:
        return False
    return all(each.dim() == 0 and specs.is_ours(each) for each in call.inputs)


def value_of(scalar: DTensor) -> torch.Tensor:
    return specs.gather(scalar)._local_tensor


def run_on_values(call: Call) -> Any:
    return call.again_on(value_of)
