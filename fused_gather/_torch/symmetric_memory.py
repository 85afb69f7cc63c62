"""Torch's pipelines over symmetric memory: whether they can serve a group, and their workspace."""

import os
import socket
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_gather._torch import names

_connected: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
# Every workspace that a group has had. A CUDA graph may still use one that torch has replaced.
_workspaces: weakref.WeakKeyDictionary[Any, set[Tensor | None]] = weakref.WeakKeyDictionary()


def exists_on(device: torch.device) -> bool:
    return device.type == "cuda"


def connects(group_name: str, device: torch.device) -> bool:
    """The same on all ranks. A group's first call on a GPU is a collective, and waits for it."""
    if not exists_on(device):
        return False
    group = names.resolve_process_group(group_name)
    if group not in _connected and not torch.cuda.is_current_stream_capturing():
        _connected[group] = _share_nvlink(group_name, group.size(), device)
    return _connected.get(group, False)


def reserve(group_name: str, num_bytes: int) -> bool:
    """Whether the workspace now has that room. Torch would grow it to each new size exactly."""
    module = names.symmetric_memory()
    current = module._group_name_to_workspace_tensor
    held = _workspaces.setdefault(names.resolve_process_group(group_name), set())
    held.add(workspace := current.get(group_name))
    if workspace is None or workspace.nbytes < num_bytes:
        if torch.cuda.is_current_stream_capturing():  # growing waits for the peers on the host
            return False
        module.get_symm_mem_workspace(group_name, 1 << (num_bytes - 1).bit_length())
        held.add(current[group_name])
    return True


def gather_and_consume(
    slot: Tensor, consume: Callable[[Tensor, int], None], whole: Tensor, group_name: str
) -> None:
    """Fills `whole`, and calls `consume(slot, rank)` as each rank's slot arrives."""
    names.symmetric_memory()._pipelined_all_gather_and_consume(slot, consume, whole, group_name)


def produce_and_exchange(
    produce: Callable[[int, Tensor], None], terms: Tensor, group_name: str
) -> None:
    """Fills `terms` with what each rank's `produce(rank, out)` wrote for this one."""
    names.symmetric_memory()._pipelined_produce_and_all2all(produce, terms, group_name)


def _share_nvlink(group_name: str, num_ranks: int, device: torch.device) -> bool:
    def exchange(*values: int) -> list[list[int]]:
        mine = torch.tensor([values], device=device)
        return torch.ops.fused_gather.gather_unpad(mine, 0, num_ranks, group_name).tolist()

    if torch.distributed.get_backend(names.resolve_process_group(group_name)) == "fake":
        return False
    host = zlib.crc32(socket.gethostname().encode())
    places = exchange(host, device.index)
    # The pipelines need a workspace of the default backend, and NVIDIA's links.
    is_linked = torch.version.hip is None and names.symmetric_memory().get_backend(device) == "CUDA"
    is_linked &= all(other == host for other, _ in places)
    if is_linked and os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") != "1":
        peers = {index for _, index in places} - {device.index}
        is_linked = len(peers) == num_ranks - 1 and peers <= linked_gpus(device)
    return all(linked for (linked,) in exchange(is_linked))


def linked_gpus(device: torch.device) -> set[int]:
    links = names.detect_dma_connectivity(names.DeviceType.CUDA, "nvlink").matrix
    return {peer for peer, count in enumerate(links[device.index] if links else []) if count > 0}
