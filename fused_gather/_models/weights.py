"""Makes every parameter a DTensor, so that optimizers, clipping and FSDP2 see only one kind."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from fused_gather._models import agreement, shards


def distribute(model: nn.Module, mesh: DeviceMesh, dims: dict[nn.Parameter, int]) -> None:
    """One at a time, so that the device never holds more than one whole. It empties `dims`."""
    owners: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(parameter, []).append((module, name))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer if buffer.is_meta else buffer.to(mesh.device_type))
            agreement.take_from_first_rank(getattr(module, name), mesh)
        module.register_load_state_dict_pre_hook(_take_own_pieces)
    while owners:
        parameter, places = owners.popitem()
        value = _placed(parameter.detach(), dims.pop(parameter, None), mesh)
        parameter = nn.Parameter(value, parameter.requires_grad)
        for module, name in places:
            setattr(module, name, parameter)


def _placed(value: Tensor, dim: int | None, mesh: DeviceMesh) -> DTensor:
    if dim is not None and shards.dim_of(value) == dim:
        return shards.join(shards.local(value), dim, value.size(dim), mesh)
    value = shards.whole(value)
    value = value if value.is_meta else value.to(mesh.device_type)
    agreement.take_from_first_rank(value, mesh)
    return _own_piece(value, mesh, [Replicate() if dim is None else Shard(dim)])


def _own_piece(value: Tensor, mesh: DeviceMesh, placements: Any) -> DTensor:
    with torch.no_grad():
        return distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)


def _take_own_pieces(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """So that `load_state_dict` takes the unsharded model's."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        is_plain = isinstance(value, Tensor) and not isinstance(value, DTensor)
        if is_plain and isinstance(parameter, DTensor) and value.shape == parameter.shape:  # type: ignore[union-attr]
            state[prefix + name] = _own_piece(value, parameter.device_mesh, parameter.placements)  # type: ignore[arg-type]
