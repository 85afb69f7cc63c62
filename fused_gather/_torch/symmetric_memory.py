"""Whether torch's pipelines over symmetric memory can serve a group."""

import os
import socket
import weakref
import zlib
from typing import Any

import torch

from fused_gather._torch import names

_connected: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def connects(group_name: str, device: torch.device) -> bool:
    """The same on all ranks. A group's first call on a GPU is a collective."""
    # A pipeline may grow its workspace, and waits for peers on the host to do so.
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return False
    group = names.resolve_process_group(group_name)
    if group not in _connected:
        _connected[group] = _share_nvlink(group_name, group.size(), device)
    return _connected[group]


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
