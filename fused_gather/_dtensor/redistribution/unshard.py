"""`context_parallel_unshard`, which takes every shard to be as long as this rank's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fused_gather._ops import ops
from fused_gather._torch import groups


@torch.no_grad()
def unshard(
    original: Callable[..., list[Tensor]],
    mesh: DeviceMesh,
    buffers: list[Tensor],
    seq_dims: list[int],
    load_balancer: Any = None,
) -> list[Tensor]:
    if torch.compiler.is_compiling():  # the lengths below would be data
        return original(mesh, buffers, seq_dims, load_balancer)
    name, pairs = groups.name_of_mesh_dim(mesh, 0), list(zip(buffers, seq_dims, strict=False))
    lengths = [ops._all_gather_lengths.default(x, dim, "sum", name).tolist() for x, dim in pairs]
    if all(len(set(each)) == 1 for each in lengths):
        return original(mesh, buffers, seq_dims, load_balancer)
    if load_balancer is not None:
        raise ValueError(
            f"the ranks hold {lengths} positions, but a load balancer needs equal shards; pass "
            "none, or use fused_gather.gather_ragged and restore the order yourself"
        )
    # Torch balances no such length, so the shards are in order.
    return [
        ops._all_gather.default(x, dim, sum(sizes), sizes, "sum", False, name)
        for (x, dim), sizes in zip(pairs, lengths, strict=True)
    ]
