"""Runs an op on whole tensors. That is always right, and costs a gather of each input."""

import logging
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import model_meshes, specs
from fused_gather._dtensor.aliases import gathered_views
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import names

_log = logging.getLogger("fused_gather")
_logged: set[str] = set()
_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])


def serves(op: Any) -> bool:
    """A change of shape or memory in place cannot be made to a copy. Of random ops only attention
    may be called so that it draws nothing."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    may_not_draw = not is_random or "dropout_p" in names.argument_names(op)
    return may_not_draw and torch.Tag.inplace_view not in op.tags


def draws(call: OpCall) -> bool:
    """Then each rank might get another result."""
    return torch.Tag.nondeterministic_seeded in call.op.tags and call.given.get("dropout_p") != 0


def has_no_plan(call: OpCall) -> bool:
    return call.plan is None and call.plan_error is not None


def run_whole_or_refuse(call: OpCall) -> Any:
    # Another library's op might communicate, or keep state. A split model's ranks all call it.
    is_known = call.op.namespace == "aten" or model_meshes.has(call.mesh)
    is_plain = is_known and all(x.device_mesh == call.mesh for x in call.inputs)
    if is_plain and serves(call.op) and not draws(call):
        return run_whole(call)
    assert call.plan_error is not None
    if isinstance(call.plan_error, NotImplementedError):
        raise refusal(call) from call.plan_error
    raise call.plan_error


def run_whole(call: OpCall) -> Any:
    if not serves(call.op) or draws(call):
        raise refusal(call)
    if any(map(specs.splits_of, call.inputs)):
        log_once(call.op, describe(call.inputs))
    return run_whole_silently(call)


def run_whole_silently(call: OpCall) -> Any:
    wholes = {id(each): each for each in call.inputs}
    wholes = {key: specs.replicated(_whole(each), call.mesh) for key, each in wholes.items()}
    results = call.again_on(lambda each: wholes[id(each)]._local_tensor)
    for target in call.written:
        if (whole := wholes[id(target)])._local_tensor.shape != target.shape:
            raise NotImplementedError(
                f"{call.op} cannot resize its `out`, {describe([target])}; pass one of the shape "
                f"{list(whole._local_tensor.shape)}, or none"
            )
        if whole._local_tensor is not target._local_tensor:
            specs.assign(target, whole)

    def wrap(result: Tensor) -> DTensor:
        if result.layout != torch.strided:
            raise refusal(call)
        return specs.replicated(result, call.mesh)

    results = call.own_results(names.pytree.tree_map_only(Tensor, wrap, results))
    return (
        gathered_views.link(call, wholes[id(call.args[0])], results) if call.op.is_view else results
    )


def run_whole_and_shard(call: OpCall) -> Any:
    """The results are sharded as torch's plan would have them."""

    def shard(result: Any, spec: Any) -> Any:
        if not isinstance(result, DTensor) or spec is None:
            return result
        return specs.place(result, specs.without_terms(spec.placements))

    results, planned = run_whole_silently(call), call.plan.output_spec
    if names.returned_arguments(call.op):
        return results
    if isinstance(results, tuple | list):
        return type(results)(map(shard, results, planned))
    return shard(results, planned)


def _whole(tensor: DTensor) -> Tensor:
    """In the order of dims that its strides claim, on which a later view relies."""
    local = specs.gather(tensor)._local_tensor
    if not specs.splits_of(tensor):
        return local
    if tensor.is_contiguous():
        return local.contiguous()
    return torch.empty_like(local.new_empty_strided(local.shape, tensor.stride())).copy_(local)


def refusal(call: OpCall) -> NotImplementedError:
    return NotImplementedError(
        f"{call.op} cannot run on {describe(call.inputs)}; run it on full_tensor() instead"
    )


def describe(inputs: list[DTensor]) -> str:
    return " and ".join(f"{list(each.shape)} placed {list(each.placements)}" for each in inputs)


def log_once(op: Any, operands: str) -> None:
    say_once(f"gathers {operands} to run {op}")


def line_of_the_user() -> str | None:
    context = names.TracingContext.try_get()
    places: Iterable[tuple[str, Any]]
    if context:
        places = ((each.filename, each.lineno) for each in reversed(context.extract_stack()))
    else:
        places = ((x.f_code.co_filename, at) for x, at in traceback.walk_stack(sys._getframe()))
    return next((f"{file}:{at}" for file, at in places if not file.startswith(_LIBRARIES)), None)


def say_once(what: str) -> None:
    """For each line of the user's code."""
    line = line_of_the_user()
    # Below Dynamo the op comes again, without a line.
    if line is not None and line not in _logged:
        _logged.add(line)
        _log.warning("%s: fused_gather %s", line, what)
