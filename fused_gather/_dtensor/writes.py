"""In-place ops that would leave a DTensor wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial

from fused_gather._torch import names

aten = torch.ops.aten


def finish(
    original: Callable[..., Any], dispatcher: Any, op: Any, args: Any, kwargs: Any, *rest: Any
) -> Any:
    """Runs after the op has changed the local tensor."""
    target = args[0] if op._schema.is_mutable else None
    if not isinstance(target, DTensor):
        return original(dispatcher, op, args, kwargs, *rest)
    if torch.Tag.inplace_view in op.tags and (spec := rest[1].output_spec).shape != target.shape:
        target._spec = spec  # torch keeps the old shape unless the placements change too
        return names.correct_aliasing(op, args, kwargs, target)
    storage = target._local_tensor.untyped_storage() if target._is_view() else None
    if view := getattr(storage, "fused_gather_copied_by", None):
        raise RuntimeError(
            f"{op} writes to a view that {view} had to gather, so the sharded tensor would not "
            "change; write to that tensor itself, or to a clone() of the view"
        )
    if op is aten.fill_.Scalar and (place := target.device_mesh.get_coordinate()):
        # One rank's term holds the value.
        if any(at and p == Partial() for at, p in zip(place, target.placements, strict=True)):
            target._local_tensor.zero_()
    return original(dispatcher, op, args, kwargs, *rest)
