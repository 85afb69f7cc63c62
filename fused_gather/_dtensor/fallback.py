"""Runs an op on whole tensors. That is always right, and costs a gather of each input."""

import logging
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from fused_gather._dtensor import specs
from fused_gather._torch import names

_log = logging.getLogger("fused_gather")
_logged: set[tuple[Any, str]] = set()
_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])


def run_whole(op: Any, args: Any, kwargs: Any, is_logged: bool = True) -> Any:
    inputs = specs.dtensors_in(args, kwargs)
    mesh, is_split = inputs[0].device_mesh, any(map(specs.splits_of, inputs))
    if op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
        raise refusal(op, inputs)
    if is_split and is_logged:
        _log_once(op, inputs)
    whole = names.pytree.tree_map_only(DTensor, _whole, (args, kwargs))
    results = op(*whole[0], **whole[1])

    def wrap(result: Tensor) -> DTensor:
        if op.is_view and is_split:
            result.untyped_storage().fused_gather_copied_by = op  # type: ignore[attr-defined]
        spec = specs.make_spec(mesh, [Replicate()] * mesh.ndim, result)
        return DTensor(result, spec, requires_grad=False)

    return names.pytree.tree_map_only(Tensor, wrap, results)


def _whole(tensor: DTensor) -> Tensor:
    """In the order of dims that its strides claim, on which a later view relies."""
    local = specs.gather(tensor)._local_tensor
    if not specs.splits_of(tensor) or tensor.is_contiguous():
        return local
    return torch.empty_like(local.new_empty_strided(local.shape, tensor.stride())).copy_(local)


def refusal(op: Any, inputs: list[DTensor]) -> NotImplementedError:
    return NotImplementedError(
        f"{op} cannot run on {_describe(inputs)}; run it on full_tensor() instead"
    )


def explain_refusal(original: Any, op: Any, args: Any, kwargs: Any) -> Any:
    try:
        return original(op, args, kwargs)
    except RuntimeError as error:
        raise refusal(op, specs.dtensors_in(args)) from error


def refuse_lost_write(original: Any, dispatcher: Any, op: Any, args: Any, *rest: Any) -> Any:
    if op._schema.is_mutable and isinstance(target := args[0], DTensor) and target._is_view():
        storage = target._local_tensor.untyped_storage()
        if view := getattr(storage, "fused_gather_copied_by", None):
            raise RuntimeError(
                f"{op} writes to a view that {view} had to gather, so the sharded tensor would "
                "not change; write to that tensor itself, or to a clone() of the view"
            )
    return original(dispatcher, op, args, *rest)


def _describe(inputs: list[DTensor]) -> str:
    return " and ".join(f"{list(each.shape)} placed {list(each.placements)}" for each in inputs)


def _log_once(op: Any, inputs: list[DTensor]) -> None:
    context = names.TracingContext.try_get()
    stack = context.extract_stack() if context else traceback.extract_stack()
    lines = [f"{f.filename}:{f.lineno}" for f in stack if not f.filename.startswith(_LIBRARIES)]
    # Below Dynamo the op comes again, without a line.
    if lines and (op, lines[-1]) not in _logged:
        _logged.add((op, lines[-1]))
        _log.warning("%s: fused_gather gathers %s to run %s", lines[-1], _describe(inputs), op)
