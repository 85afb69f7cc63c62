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


class CopiedView(names.DTensorSpec if names.exists(names.DTensorSpec) else object):  # type: ignore[misc]
    """The spec of a view that was gathered. It equals no other kind, so that a write to the view
    finds no cached plan, and comes to us."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CopiedView) and super().__eq__(other)

    def __hash__(self) -> int:
        return super().__hash__()


def serves(op: Any, args: Any, kwargs: Any) -> bool:
    """A write would go to a copy, and each rank would draw other random numbers."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return not (
        op._schema.is_mutable or (is_random and names.bind(op, args, kwargs).get("dropout_p", 1))
    )


def run_whole(op: Any, args: Any, kwargs: Any, is_logged: bool = True) -> Any:
    inputs = specs.dtensors_in(args, kwargs)
    mesh, is_split = inputs[0].device_mesh, any(map(specs.splits_of, inputs))
    if not serves(op, args, kwargs):
        raise refusal(op, inputs)
    if is_split and is_logged:
        _log_once(op, inputs)
    whole = names.pytree.tree_map_only(DTensor, _whole, (args, kwargs))
    results = op(*whole[0], **whole[1])
    is_copy = is_split or isinstance(inputs[0]._spec, CopiedView)

    def wrap(result: Tensor) -> DTensor:
        if result.layout != torch.strided:
            raise refusal(op, inputs)
        spec = specs.make_spec(mesh, [Replicate()] * mesh.ndim, result)
        if op.is_view and op is not torch.ops.aten.detach.default and is_copy:
            spec = CopiedView(mesh, spec.placements, spec.tensor_meta)
        return DTensor(result, spec, requires_grad=False)

    return names.pytree.tree_map_only(Tensor, wrap, results)


def _whole(tensor: DTensor) -> Tensor:
    """In the order of dims that its strides claim, on which a later view relies."""
    local = specs.gather(tensor)._local_tensor
    if not specs.splits_of(tensor):
        return local
    if tensor.is_contiguous():
        return local.contiguous()
    return torch.empty_like(local.new_empty_strided(local.shape, tensor.stride())).copy_(local)


def refusal(op: Any, inputs: list[DTensor]) -> NotImplementedError:
    return NotImplementedError(
        f"{op} cannot run on {_describe(inputs)}; run it on full_tensor() instead"
    )


def as_strided(original: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """Torch calls it for a compiled function's result that is a view of an input. The offset is
    then always 0, which is sure to be true only of a view that reaches the last element."""
    try:
        return original(op, args, kwargs)
    except RuntimeError:
        tensor, size, stride, offset = names.bind(op, args, kwargs).values()
    last = sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    is_dense = tensor.is_contiguous() and (
        specs.splits_of(tensor) or tensor._local_tensor.is_contiguous()
    )
    if is_dense and (offset is None or (offset == 0 and last == tensor.numel() - 1)):
        return run_whole(op, (tensor, size, stride), {})
    raise NotImplementedError(
        f"{op} cannot run on {_describe([tensor])}; run it on full_tensor(), or if a compiled "
        "function returns a view of its input, return a clone() of that"
    )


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
