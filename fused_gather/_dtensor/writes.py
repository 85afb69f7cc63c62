"""In-place ops that would leave a DTensor wrong."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial

from fused_gather._dtensor import fallback, specs
from fused_gather._torch import names

aten = torch.ops.aten


def guard_gathered_view(op: Any, args: Any, kwargs: Any) -> Any:
    if not (isinstance(args[0], DTensor) and isinstance(args[0]._spec, fallback.CopiedView)):
        return None
    if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
        raise RuntimeError(
            f"{op} writes to a view that we had to gather, so the sharded tensor would not "
            "change; write to that tensor itself, or to a clone() of the view"
        )
    return fallback.run_whole(op, args, kwargs) if op.is_view else None


def fill_partial_sum(op: Any, args: Any, kwargs: Any) -> Any:
    """Torch gives every rank's term the value."""
    if op is not aten.fill_.Scalar or Partial() not in args[0].placements:
        return None
    target, value = args
    terms = zip(target.device_mesh.get_coordinate(), target.placements, strict=True)
    target._local_tensor.fill_(0 if any(at and p == Partial() for at, p in terms) else value)
    return target


def reshape_in_place(dispatcher: Any, op: Any, args: Any, kwargs: Any, plan: Any) -> Any:
    """Torch keeps the old shape after `squeeze_`, unless the placements change too."""
    specs.run_on_shards(dispatcher, op, args, kwargs, plan)
    args[0]._spec = plan.output_spec
    return names.correct_aliasing(op, args, kwargs, args[0])
