"""Finds ranks whose inputs differ."""

import dataclasses
import enum
import json
import struct
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fused_gather._models.adapters.transformers.kinds import is_cache
from fused_gather._models.agreement.hosts import Hosts
from fused_gather._torch import names

_SCALARS = int, float, complex, str, bytes, bool, types.NoneType, torch.dtype
_HOLD_NO_INPUT = type, types.ModuleType, types.FunctionType, DeviceMesh, torch.optim.Optimizer
# A larger tensor is summed up where it lies, this many elements at a time.
_MOST_BYTES_TO_COPY, _PIECE, _ROW = 2**18, 2**24, 2**10
# The host waits for a call's values only once it is this many calls ahead of the GPU.
_MOST_CALLS_AHEAD = 2
_NOT_READY = -1


def digest(*parts: Any) -> int:
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return value


class Inputs:
    """The arguments of one call: what the host knows of them, and their values on the GPU."""

    def __init__(self, arguments: dict[Any, Any], waits: bool) -> None:
        self.lines: dict[str, str] = {}
        self._copies: list[Tensor] = []
        self._waits, self._devices = waits, set[torch.device]()
        for key in sorted(arguments, key=str):
            self._add(f"argument {key}" if isinstance(key, int) else key, arguments[key], (), True)
        self._events = [torch.cuda.current_stream(x).record_event() for x in self._devices]

    @property
    def are_on_gpu(self) -> bool:
        return bool(self._events)

    def digest_of_gpu_values(self, waits: bool) -> int:
        for event in self._events:
            if not event.query():
                if not waits:
                    return _NOT_READY
                event.synchronize()
        return digest(*map(_bytes_of, self._copies))

    def _add(self, path: str, value: Any, parents: tuple[int, ...], is_data: bool) -> None:
        """An object of an unknown class may hold a rank's own numbers, so only its arrays count."""
        if isinstance(value, Tensor):
            self.lines[path] = f"{value.dtype} {_shape_of(value)}{self._read(value)}"
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            self.lines[path] = f"{value.dtype} {list(value.shape)}{_checksum(value.tobytes())}"
        elif isinstance(value, torch.Generator):
            self.lines[path] = f"a generator{_checksum(value.get_state().numpy())}"
        elif isinstance(value, nn.Module):
            self.lines[path] = "in training mode" if value.training else "in eval mode"
        elif isinstance(value, (*_SCALARS, enum.Enum)) or _is_list_of_scalars(value):
            if is_data:
                self.lines[path] = repr(value)
        elif id(value) not in parents:
            is_data = is_data and is_record(type(value))
            for step, member in _members_of(value):
                self._add(path + step, member, (*parents, id(value)), is_data)

    def _read(self, tensor: Tensor) -> str:
        if isinstance(tensor, DTensor):
            if not all(each.is_replicate() for each in tensor.placements):
                return ""
            tensor = tensor._local_tensor
        if tensor.is_meta or isinstance(tensor, names.FakeTensor) or names.is_func_wrapper(tensor):
            return ""
        parts = [each.contiguous() for each in _summary_of(tensor.detach())]
        if self._waits or not tensor.is_cuda:
            return _checksum(*[_bytes_of(each.cpu()) for each in parts])
        self._copies += [each.to("cpu", non_blocking=True) for each in parts]
        self._devices.add(tensor.device)
        return ""


def _checksum(*parts: Any) -> str:
    return f" with checksum {digest(*parts):08x}"


def _shape_of(tensor: Tensor) -> Any:
    return f"of {tensor.size(0)} nested" if tensor.is_nested else list(tensor.shape)


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


def _summary_of(tensor: Tensor) -> Iterator[Tensor]:
    """Integer sums are exact in any order. Those of rows and of columns also tell a permutation."""
    if tensor.is_nested or tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if type(tensor) is not Tensor:  # a subclass may have no memory of its own
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.nbytes <= _MOST_BYTES_TO_COPY:
        yield tensor
        return
    for piece in tensor.chunk(-(-tensor.numel() // _PIECE), tensor.shape.index(max(tensor.shape))):
        words = piece.contiguous().view(-1).view(torch.int16 if piece.itemsize > 1 else torch.int8)
        rows = words[: len(words) // _ROW * _ROW].view(-1, _ROW).int()
        yield from (rows.sum(dim, dtype=torch.int32) for dim in (0, 1))
        yield words[rows.numel() :]


def _is_list_of_scalars(value: Any) -> bool:
    return isinstance(value, list | tuple) and {*map(type, value)} <= {*_SCALARS}


def is_record(kind: type) -> bool:
    kinds = list, tuple, Mapping, types.SimpleNamespace, np.ndarray
    return issubclass(kind, kinds) or dataclasses.is_dataclass(kind)


def _members_of(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        keys = sorted(value, key=str)
        labels = [repr(x) if isinstance(x, _SCALARS) else index for index, x in enumerate(keys)]
        return [(f"[{label}]", value[key]) for label, key in zip(labels, keys, strict=True)]
    if isinstance(value, list | tuple | np.ndarray):
        members = value.flat if isinstance(value, np.ndarray) else value
        return [(f"[{index}]", each) for index, each in enumerate(members)]
    kinds = type(value).__mro__
    # Only checked calls fill a key-value cache, and reading it would cost as much as a step.
    if is_cache(value) or isinstance(value, _HOLD_NO_INPUT):
        return []
    slots = [name for kind in kinds for name in vars(kind).get("__slots__", ()) if name[0] != "_"]
    found = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return [(f".{name}", found[name]) for name in sorted(found)]


def compare(inputs: Inputs, hosts: Hosts, every: list[Hosts], extra: bytes = b"") -> list[bytes]:
    """Raises on all ranks of `every` group, or returns each rank's `extra`, which travels along."""
    try:
        found, message = _compare(inputs, hosts, extra), ""
    except _Differ as error:
        found, message = [], str(error)
    for other in every:
        if other is not hosts and b"!" in other.exchange(b"!" if message else b".", True):
            message = next(
                filter(None, map(json.loads, other.exchange(json.dumps(message).encode())))
            )
    if message:
        raise ValueError(message)
    return found


class _Differ(Exception):
    pass


def _compare(inputs: Inputs, hosts: Hosts, extra: bytes) -> list[bytes]:
    text = json.dumps(inputs.lines).encode()
    earlier = [
        each.digest_of_gpu_values(waits=hosts.num_calls - call >= _MOST_CALLS_AHEAD)
        for call, each in hosts.unread
    ]
    layout = struct.Struct(f"{1 + len(earlier)}q")
    own = layout.pack(digest(text, bytes([inputs.are_on_gpu])), *earlier)
    found = hosts.exchange(own + extra, is_same_length=True)
    now, *columns = zip(*[layout.unpack_from(each) for each in found], strict=True)
    for column in columns:
        if _NOT_READY in column:
            break
        ago = hosts.num_calls - hosts.unread.popleft()[0]
        if others := _unlike_the_first(column):
            hosts.unread.clear()
            _refuse(others, f"their values differed {ago} {'call' if ago == 1 else 'calls'} ago")
    if others := _unlike_the_first(now):
        lines = [json.loads(each) for each in hosts.exchange(text)]
        _refuse(others, first_difference(lines[0], lines[others[0]], others[0]))
    if inputs.are_on_gpu:
        hosts.unread.append((hosts.num_calls, inputs))
    return [each[layout.size :] for each in found]


def _unlike_the_first(digests: tuple[int, ...]) -> list[int]:
    return [rank for rank, each in enumerate(digests) if each != digests[0]]


def first_difference(first: dict[str, str], other: dict[str, str], rank: int) -> str:
    for path in first | other:
        ours, theirs = (each.get(path, "missing") for each in (first, other))
        if ours != theirs:
            return f"{path} is {ours[:80]} on rank 0, and {theirs[:80]} on rank {rank}"
    return "they are on different kinds of device"


def _refuse(others: list[int], difference: str) -> NoReturn:
    raise _Differ(
        f"the inputs on ranks {others} of the mesh differ from those on its rank 0; "
        "pass the same whole batch to all ranks of the mesh, and give a DistributedSampler "
        f"the size and the rank of the data-parallel dim alone ({difference})"
    )
