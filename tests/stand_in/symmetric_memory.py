"""A stand-in for symmetric memory, under which torch's own pipelines run with no peer."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _symmetric_memory

from fused_gather._torch import symmetric_memory

counts: collections.Counter[str] = collections.Counter()


class Workspace:
    """Each peer's buffer is this rank's own, and a barrier is one launch that waits for nobody."""

    get_backend = staticmethod(lambda device: "CUDA")
    has_multicast_support = staticmethod(lambda *_: False)
    set_group_info = staticmethod(lambda *_: None)

    def __init__(self, tensor: Tensor) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.buffers = [tensor] * self.world_size

    @classmethod
    def empty_strided_p2p(cls, size: Any, stride: Any, dtype: Any, device: Any, name: str) -> Any:
        counts["workspaces"] += 1
        return torch.empty(size, dtype=dtype, device=device)

    @classmethod
    def rendezvous(cls, tensor: Tensor) -> "Workspace":
        return cls(tensor)

    def get_buffer(self, rank: int, shape: Any, dtype: Any, storage_offset: int = 0) -> Tensor:
        whole = self.buffers[rank].view(dtype)
        return whole[storage_offset : storage_offset + torch.Size(shape).numel()].view(shape)

    def barrier(self, channel: int = 0) -> None:
        torch.cuda._sleep(0)


@contextlib.contextmanager
def faked(workspace: type[Workspace] = Workspace) -> Iterator[None]:
    """For groups of all ranks."""
    with (
        mock.patch.object(_symmetric_memory, "_SymmetricMemory", workspace),
        mock.patch.dict(_symmetric_memory._group_name_to_workspace_tensor, clear=True),
        mock.patch.object(symmetric_memory, "_share_nvlink", lambda *_: True),
        mock.patch.dict(symmetric_memory._connected, clear=True),
    ):
        yield
