"""Code that handles a DTensor parameter as it would a plain one, outside any forward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from fused_gather._chunk import has_shard_under
from fused_gather._dtensor import model_meshes, specs
from fused_gather._dtensor.keep_sharded import plain_operands
from fused_gather._dtensor.ops import scalars
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import fsdp, names

aten = torch.ops.aten
UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default


def set_data(original: Callable[..., None], tensor: DTensor, value: Any) -> None:
    """Torch gives the wrapper the value's shape and dtype, and leaves it its old shard."""
    if specs.is_plain(value) and _takes_plain_tensors([tensor]):
        value = specs.replicated(value.detach(), tensor.device_mesh)
    if isinstance(value, DTensor):
        with torch.no_grad():
            value = _placed_like(tensor, value)
    original(tensor, value)
    tensor._local_tensor, tensor._spec = value._local_tensor.detach(), value._spec
    fsdp.note_new_data(tensor)


def _placed_like(tensor: DTensor, value: DTensor) -> DTensor:
    """So that the tensor's gradient and its optimizer's state still fit."""
    if value.device_mesh != tensor.device_mesh or value.placements == tensor.placements:
        return value
    if value.shape == tensor.shape:
        placed: Any = torch.empty_like(tensor, dtype=value.dtype)
        specs.assign(placed, value)
        return placed
    fits = value.dim() == tensor.dim() and not any(
        has_shard_under(1, value.size(dim), over) for dim, over in specs.splits_of(tensor).items()
    )
    return specs.place(value, specs.without_terms(tensor.placements)) if fits else value


def _takes_plain_tensors(tensors: list[DTensor]) -> bool:
    is_split_model = all(model_meshes.has(each.device_mesh) for each in tensors)
    return is_split_model or model_meshes.is_in_optimizer_step()


def meets_whole_tensors(call: OpCall) -> bool:
    """Such as an optimizer's state, a mask or an adapter's product."""
    is_recorded = _is_recorded()
    if not any(x.dim() > 0 or (is_recorded and x.requires_grad) for x in _plain_operands(call)):
        return False
    return _takes_plain_tensors(call.inputs)


def _is_recorded() -> bool:
    return torch.is_grad_enabled() or names.is_in_function()


def _plain_operands(call: OpCall) -> list[torch.Tensor]:
    return list(filter(specs.is_plain, specs.tensors_in([call.args, call.kwargs])))


def _whole_gradient(grad: torch.Tensor) -> torch.Tensor:
    return grad.full_tensor() if isinstance(grad, DTensor) else grad


def run_with_whole_tensors(call: OpCall) -> Any:
    for each in _plain_operands(call) if _is_recorded() else ():
        # Autograd has recorded the op already, and would give a plain tensor a DTensor.
        if each.requires_grad and _whole_gradient not in (each._backward_hooks or {}).values():
            each.register_hook(_whole_gradient)
    written = specs.tensors_in([call.given[name] for name in names.written_arguments(call.op)])
    if written and not call.written:  # a plain tensor stays one
        return scalars.run_on_values(call)
    if all(each.dim() == 0 for each in _plain_operands(call)):  # torch takes those itself
        return call.proceed()
    return plain_operands.replicate(call)


def unscale(call: OpCall) -> None:
    """Torch tells the other ranks of an overflow only if the first gradient is sharded."""
    grads, found = call.args[:2]
    call.again_on(lambda each: each._local_tensor)
    for mesh in dict.fromkeys(each.device_mesh for each in grads):
        by_dim = zip(*[x.placements for x in grads if x.device_mesh == mesh], strict=True)
        terms = [Replicate() if {*each} == {Replicate()} else Partial("max") for each in by_dim]
        found.copy_(scalars.value_of(specs.wrap(found, mesh, terms, found.shape)))
