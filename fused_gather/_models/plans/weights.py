"""Makes every parameter a DTensor, so that optimizers, clipping and FSDP2 see only one kind."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from fused_gather._models.agreement import replicas
from fused_gather._models.plans import holders
from fused_gather._models.plans.holders import whole

# For each parameter, the dim along which it is split, or None if it stays whole.
Dims = dict[nn.Parameter, int | None]


def move_buffers(model: nn.Module, mesh: DeviceMesh) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer if buffer.is_meta else buffer.to(mesh.device_type))


def distribute(model: nn.Module, mesh: DeviceMesh, dims: Dims) -> list[nn.Module]:
    """Returns the modules that hold these parameters, within the model or not. It empties `dims`,
    so that the device never holds more than one whole."""
    found = holders.Holders(model, dims)
    while dims:
        parameter, dim = dims.popitem()
        found.replace(parameter, functools.partial(_placed, dim=dim, mesh=mesh), _for_shards)
    for module in found.modules:
        take_whole_states(module)
    return found.modules


def take_whole_states(model: nn.Module) -> None:
    """So that `load_state_dict` takes the unsharded model's."""
    for module in model.modules():
        hooks: Any = module._load_state_dict_pre_hooks.values()
        is_split = any(isinstance(each, DTensor) for each in module.parameters(recurse=False))
        if is_split and all(each.hook is not _take_own_pieces for each in hooks):
            module.register_load_state_dict_pre_hook(_take_own_pieces)


def gather_state(state: dict[str, Any], is_wanted: bool) -> dict[str, Any]:
    """On the host of the ranks that want it. The others get only what is whole already."""
    gathered: dict[str, Any] = {}
    tied: dict[Any, Any] = {}
    for name, value in state.items():
        if isinstance(value, DTensor):
            # All ranks gather a tied weight twice, since an empty shard shows no tie.
            piece, value = value._local_tensor, whole(value)
            if not is_wanted:
                continue
            key = (piece.data_ptr(), value.shape) if piece.numel() > 0 else name
            value = tied.setdefault(key, value.cpu().contiguous())
        gathered[name] = value
    return gathered


def gather(model: nn.Module, parameters: list[nn.Parameter]) -> None:
    """Makes them plain again."""
    found = holders.Holders(model, parameters)
    for each in parameters:
        found.replace(each, lambda value: whole(value).clone(), _for_shards)


def dim_of(weight: Tensor) -> int | None:
    placement = weight.placements[0] if isinstance(weight, DTensor) else None
    return placement.dim % weight.dim() if isinstance(placement, Shard) else None


def _placed(value: Tensor, dim: int | None, mesh: DeviceMesh) -> DTensor:
    if dim is not None and isinstance(value, DTensor) and dim_of(value) == dim:
        described: Any = {"shape": value.shape, "stride": value.stride(), "run_check": False}
        return DTensor.from_local(value.to_local().contiguous(), mesh, [Shard(dim)], **described)
    value = whole(value)
    value = value if value.is_meta else value.to(mesh.device_type).contiguous()
    replicas.take_from_first_rank(value, mesh)
    return own_piece(value, mesh, [Replicate() if dim is None else Shard(dim)])


def _for_shards(hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """A hook that was written for the whole gradient still gets that."""

    def run(grad: Tensor) -> Any:
        if not isinstance(grad, DTensor):
            return hook(grad)
        total = whole(grad)
        result = hook(total)
        result = DTensor.from_local(total if result is None else result, grad.device_mesh)
        return result.redistribute(placements=grad.placements)

    return run


def own_piece(value: Tensor, mesh: DeviceMesh, placements: Any) -> DTensor:
    with torch.no_grad():
        return distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)


def _take_own_pieces(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        is_plain = isinstance(value, Tensor) and not isinstance(value, DTensor)
        if is_plain and isinstance(parameter, DTensor) and value.shape == parameter.shape:  # type: ignore[union-attr]
            state[prefix + name] = own_piece(value, parameter.device_mesh, parameter.placements)  # type: ignore[arg-type]
