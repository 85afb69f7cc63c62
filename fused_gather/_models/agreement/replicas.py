"""Gives all ranks the first one's copy of whatever a model keeps on each of them."""

import itertools
import json
import operator
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fused_gather import _groups
from fused_gather._models.agreement.hosts import Hosts
from fused_gather._models.agreement.inputs import first_difference
from fused_gather._torch import fsdp, names

_ON_HOST = np.ndarray, np.random.Generator, np.random.RandomState, random.Random, torch.Generator
_TORCHS_OWN = set(vars(nn.Module()))


class Parameters:
    """Tells when one of a model's is added, replaced or resized. This runs before each call."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._found_in: list[nn.Module] = []
        self._glance: Any = None
        self._found: Any = None

    def have_changed(self) -> bool:
        if self._take_a_glance() == self._glance:
            return False
        # FSDP2 swaps its parameters in each step.
        self._found_in = modules = [] if isinstance(self._model, FSDPModule) else [self._model]
        for module in modules:
            children = [each for each in module._modules.values() if each is not None]
            modules += [each for each in children if not isinstance(each, FSDPModule)]
        held = _values_of(modules, "_parameters")
        found = [(id(each), each.shape) for each in held if isinstance(each, nn.Parameter)]
        self._glance, before, self._found = self._take_a_glance(), self._found, found
        return found != before

    def _take_a_glance(self) -> Any:
        """It runs no Python for each module."""
        held = [x for x in _values_of(self._found_in, "_parameters") if x is not None]
        ids = map(id, itertools.chain(held, _values_of(self._found_in, "_modules")))
        return type(self._model), [*ids], [*map(operator.attrgetter("shape"), held)]


def _values_of(modules: list[nn.Module], name: str) -> Iterator[Any]:
    tables = filter(None, map(operator.attrgetter(name), modules))
    return itertools.chain.from_iterable(map(operator.methodcaller("values"), tables))


def share(model: nn.Module, mesh: DeviceMesh, shares_parameters: bool = True) -> None:
    """Parameters, buffers, and the arrays and generators that modules keep as plain attributes."""
    hosts = Hosts.of(_groups.name_of(mesh))
    parameters = dict(model.named_parameters()) | fsdp.sharded_parameters_of(model)
    state: dict[str, Any] = parameters | dict(model.named_buffers())
    attributes = {
        f"{prefix}.{name}{step}": found
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _TORCHS_OWN
        for step, found in _held_in(value)
    }
    own = [{name: _describe(x) for name, x in each.items()} for each in (state, attributes)]
    pieces = {name: _piece_of(x) for name, x in (state | attributes).items()}
    found = [json.loads(each) for each in hosts.exchange(json.dumps([*own, pieces]).encode())]
    for rank, (theirs, _, _) in enumerate(found):
        if theirs != found[0][0]:
            raise ValueError(
                f"the ranks' {type(model).__name__}s differ: "
                f"{first_difference(found[0][0], theirs, rank)}; build the same model on all "
                "ranks of the mesh"
            )
    # An attribute that only some ranks have, such as a logged value, is their own.
    common = [x for x, kind in found[0][1].items() if all(f[1].get(x) == kind for f in found)]
    chosen = [name for name in found[0][0] if shares_parameters or name not in parameters]
    values = state | attributes
    for name in chosen + common:
        if isinstance(values[name], Tensor):
            _share_pieces(values[name], [each[2][name] for each in found], mesh)
    if on_host := [attributes[name] for name in common if isinstance(attributes[name], _ON_HOST)]:
        states = hosts.exchange(pickle.dumps([_state_of(each) for each in on_host]))
        for each, first in zip(on_host, pickle.loads(states[0]), strict=True):
            _restore(each, first)


def take_from_first_rank(tensor: Tensor, mesh: DeviceMesh) -> None:
    """In place, for a dense tensor on the mesh's device."""
    if _has_values(tensor):
        _broadcast(tensor, mesh, 0)


def _held_in(value: Any, depth: int = 3) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (Tensor, *_ON_HOST)) and not isinstance(value, random.SystemRandom):
        yield "", value
    elif depth > 0 and isinstance(value, list | tuple | dict):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from ((f"[{key!r}]{step}", x) for step, x in _held_in(member, depth - 1))


def _has_values(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    is_real = not (tensor.is_meta or nn.parameter.is_lazy(tensor))
    return is_dense and is_real and not isinstance(tensor, names.FakeTensor) and tensor.numel() > 0


def _describe(value: Any) -> str:
    if isinstance(value, Tensor) and not _has_values(value):
        return f"{value.dtype} without values"
    is_array = isinstance(value, Tensor | np.ndarray)
    return f"{value.dtype} {list(value.shape)}" if is_array else type(value).__name__


def _local(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).data


def _piece_of(value: Any) -> Any:
    """Which part of the tensor this rank holds, and its shape."""
    if not (isinstance(value, Tensor) and _has_values(value) and _has_values(_local(value))):
        return None
    if not isinstance(value, DTensor):
        return [], value.shape
    pairs = zip(value.device_mesh.get_coordinate() or (), value.placements, strict=False)
    return [at for at, placement in pairs if not placement.is_replicate()], _local(value).shape


def _share_pieces(tensor: Tensor, pieces: list[Any], mesh: DeviceMesh) -> None:
    """Under FSDP2 the ranks of the mesh may hold the same shard, or different ones."""
    own = pieces[mesh.get_local_rank()]
    for source, piece in enumerate(pieces):
        if piece is None or pieces.index(piece) != source or pieces.count(piece) == 1:
            continue
        sent = torch.empty(piece[1], dtype=tensor.dtype, device=mesh.device_type)
        if source == mesh.get_local_rank():
            sent.copy_(_local(tensor))
        _broadcast(sent, mesh, source)
        if piece == own and source != mesh.get_local_rank():
            # An expanded tensor cannot be written whole.
            index = tuple(slice(1 if step == 0 else None) for step in _local(tensor).stride())
            with torch.inference_mode():
                _local(tensor)[index].copy_(sent[index])


def _broadcast(tensor: Tensor, mesh: DeviceMesh, source: int) -> None:
    dist.broadcast(tensor.view(-1).view(torch.uint8), group=mesh.get_group(), group_src=source)


def _state_of(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state().numpy()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value if isinstance(value, np.ndarray) else value.__reduce__()[2]


def _restore(value: Any, state: Any) -> None:
    if isinstance(value, torch.Generator):
        value.set_state(torch.from_numpy(state))
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif not isinstance(value, np.ndarray):
        value.__setstate__(state)
    elif value.flags.writeable:
        value[...] = state
