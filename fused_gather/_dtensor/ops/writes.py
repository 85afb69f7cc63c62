"""In-place ops that would leave a DTensor wrong."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import names

aten = torch.ops.aten
FILLS = {aten.fill_.Scalar}


def is_write(op: Any) -> bool:
    """Whether it changes values, and not only a shape."""
    return bool(names.written_arguments(op)) and torch.Tag.inplace_view not in op.tags


def is_to_partial_sum(call: OpCall) -> bool:
    """Torch would do to every rank's term what is meant for their sum."""
    return any(map(specs.terms_of, call.written))


def fill_partial_sum(call: OpCall) -> Any:
    target, value = call.args
    local = torch.full_like(target._local_tensor, value)
    placements = specs.without_terms(target.placements)
    specs.assign(target, specs.wrap(local, call.mesh, placements, target.shape))
    return target


def _is_split(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and bool(specs.splits_of(tensor))


def moves_target(call: OpCall) -> bool:
    """Torch's plan would write to a redistributed copy, or change the target's spec."""
    if call.plan is None:
        return False
    written = {id(each) for each in call.written}
    pairs = [(x, spec) for x, spec in call.moves if id(x) in written]
    # Torch 2.11 plans to make partial sums of shards, but cannot.
    pairs += [(x, spec) for x, spec in call.moves if _is_split(x) and specs.terms_of(spec)]
    results = specs.dtensors_in([call.given[x] for x in names.returned_arguments(call.op)])
    for x, spec in zip(results, specs.specs_in(call.plan.output_spec), strict=False):
        if not names.statically_known_true(x.numel() == 0):  # which is there to be resized
            if x.shape != spec.shape:
                return True
            pairs.append((x, spec))
    return any(x.placements != spec.placements for x, spec in pairs)


def changes_shape(call: OpCall) -> bool:
    """Torch keeps the old shape after `squeeze_`, unless the placements change too."""
    return not call.op.is_view and call.plan.output_spec.shape != call.args[0].shape


def reshape_in_place(call: OpCall) -> Any:
    specs.run_on_shards(call.op, call.args, call.kwargs, call.plan)
    call.args[0]._spec = call.plan.output_spec
    return names.correct_aliasing(call.op, call.args, call.kwargs, call.args[0])
