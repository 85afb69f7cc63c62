"""All ranks of a split model must start from the same weights, inputs and random state."""

import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fused_gather._collectives.gather import gather_unpad
from fused_gather._torch import names


def _has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, DTensor | names.FakeTensor))


def take_from_first_rank(tensor: Tensor, mesh: DeviceMesh) -> None:
    if _has_values(tensor) and tensor.numel() > 0:
        sent = tensor.detach().to(mesh.device_type).contiguous()
        dist.broadcast(sent.view(-1).view(torch.uint8), group=mesh.get_group(), group_src=0)
        if sent.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(sent)


def share_random_state(mesh: DeviceMesh) -> None:
    """Dropout on a whole tensor, and sampling, must draw the same numbers on every rank."""
    for owner in [torch] if mesh.device_type == "cpu" else [torch, torch.cuda]:
        state = owner.get_rng_state()
        take_from_first_rank(state, mesh)
        owner.set_rng_state(state)


def _digest(args: Any, kwargs: dict[str, Any]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for leaf in names.pytree.tree_leaves([args, sorted(kwargs.items())]):
        if isinstance(leaf, Tensor) and _has_values(leaf):
            digest.update(f"{leaf.dtype}{leaf.shape}".encode())
            dense = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu").copy_(leaf.detach())
            digest.update(dense.view(-1).view(torch.uint8).numpy().data)
        elif isinstance(leaf, int | float | str | None):
            digest.update(repr(leaf).encode())
    return digest.digest()


class FirstCall:
    """Later calls go unchecked, since a check waits for the GPU."""

    def __init__(self) -> None:
        self.has_passed = False

    @torch.compiler.disable
    def check(self, mesh: DeviceMesh, args: Any, kwargs: dict[str, Any]) -> None:
        if self.has_passed:
            return
        own = torch.tensor(
            [list(_digest(args, kwargs))], dtype=torch.uint8, device=mesh.device_type
        )
        digests = gather_unpad(own, 0, mesh.size(), mesh).tolist()
        if others := [rank for rank, each in enumerate(digests) if each != digests[0]]:
            raise ValueError(
                f"the inputs on ranks {others} of the mesh differ from those on its rank 0; "
                "pass the same whole batch to all ranks of the mesh, and give a DistributedSampler "
                "the size and the rank of the data-parallel dim alone"
            )
        share_random_state(mesh)
        self.has_passed = True
