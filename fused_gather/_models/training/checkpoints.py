"""Saves an optimizer in torch's distributed checkpoint, by the names of its parameters.

Each rank writes and reads only its own pieces, and any split of the model can read them.
"""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate

from fused_gather._models.plans import weights


def reshard(model: nn.Module) -> None:
    """After a forward pass, FSDP2 may still show its gathered copies as the parameters."""
    for each in model.modules():
        if isinstance(each, FSDPModule):
            each.reshard()


def is_saved(folder: Path) -> bool:
    return (folder / ".metadata").exists()


def _named_groups(model: nn.Module, optimizer: Any) -> list[dict[str, Tensor]]:
    """A parameter from outside the model is known by its place."""
    reshard(model)
    names = {id(x): name.replace("_orig_mod.", "") for name, x in model.named_parameters()}
    return [
        {
            names.get(id(x), f"group {at}, parameter {index}"): x
            for index, x in enumerate(group["params"])
        }
        for at, group in enumerate(optimizer.param_groups)
    ]


def save_optimizer(folder: Path, model: nn.Module, optimizer: Any, **more: Any) -> None:
    groups, found = _named_groups(model, optimizer), optimizer.state_dict()
    names = [name for group in groups for name in group]
    state = {
        names[index]: {key: _added_up(value) for key, value in own.items()}
        for index, own in found["state"].items()
    }
    pairs = zip(found["param_groups"], groups, strict=True)
    settings = [{**own, "params": list(group)} for own, group in pairs]
    dcp.save({"state": {"state": state, "param_groups": settings}, **more}, checkpoint_id=folder)


def _added_up(value: Any) -> Any:
    if not isinstance(value, DTensor):
        return value
    return value.redistribute(
        placements=[Replicate() if x.is_partial() else x for x in value.placements]
    )


def load_optimizer(folder: Path, model: nn.Module, optimizer: Any) -> dict[str, Any]:
    """Returns what else was saved."""
    groups = _named_groups(model, optimizer)
    saved = _read(folder, {name: x for group in groups for name, x in group.items()})
    found = saved.pop("state")
    settings = {name: own for own in found["param_groups"] for name in own["params"]}
    names = [name for group in groups for name in group]
    if odd := set(names) ^ set(settings):
        raise ValueError(
            f"{min(odd)} is in only one of this optimizer and the one in {folder}; resume with "
            "the same model and the same trainable parameters"
        )
    state, own_groups = found.get("state", {}), optimizer.state_dict()["param_groups"]
    for own, group in zip(own_groups, groups, strict=True):
        # A trainer's groups depend on the split, so a group takes its first parameter's settings.
        own |= {x: y for x, y in settings.get(next(iter(group), ""), {}).items() if x not in _LISTS}
    by_index = {index: state[name] for index, name in enumerate(names) if name in state}
    optimizer.load_state_dict({"state": by_index, "param_groups": own_groups})
    return saved


_LISTS = "params", "param_names"


def _read(folder: Path, parameters: dict[str, Tensor]) -> dict[str, Any]:
    """A tensor of a parameter's shape is split as that is."""
    metadata = dcp.FileSystemReader(folder).read_metadata()
    flat: dict[str, Any] = dict.fromkeys(metadata.state_dict_metadata)
    for key, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, dcp.TensorStorageMetadata):
            path, dtype = metadata.planner_data[key], entry.properties.dtype
            like = parameters.get(path[2]) if path[:2] == ("state", "state") else None
            if like is not None and like.shape == entry.size and like.dim() > 0:
                flat[key] = torch.empty_like(like, dtype=dtype, requires_grad=False)
            else:
                flat[key] = torch.empty(entry.size, dtype=dtype)
    dcp.load(flat, checkpoint_id=folder)
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, last = metadata.planner_data[key]
        place = nested
        for each in parents:
            place = place.setdefault(each, {})
        place[last] = value
    return _with_lists(nested)


def _with_lists(value: Any) -> Any:
    """In a path, only the index of a list is a number."""
    if type(value) is not dict or not value:
        return value
    if all(isinstance(key, int) for key in value):
        return [_with_lists(value[key]) for key in sorted(value)]
    return {key: _with_lists(each) for key, each in value.items()}


def load_unsplit_optimizer(file: Path, optimizer: Any) -> None:
    """One that `torch.save` stored for the unsplit model."""
    saved = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for index, state in saved["state"].items():
        like = parameters[index] if index < len(parameters) else None
        for key, value in state.items():
            if isinstance(like, DTensor) and getattr(value, "shape", None) == like.shape:
                state[key] = weights.own_piece(value, like.device_mesh, like.placements)
    optimizer.load_state_dict(saved)


def save_model(folder: Path, model: nn.Module) -> None:
    dcp.save(_state_of(model), checkpoint_id=folder)


def load_model(folder: Path, model: nn.Module) -> None:
    dcp.load(_state_of(model), checkpoint_id=folder)  # in place


def _state_of(model: nn.Module) -> dict[str, Any]:
    return {name.replace("_orig_mod.", ""): x for name, x in model.state_dict().items()}
