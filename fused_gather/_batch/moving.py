"""Moves a batch's leaves: all in one message, but for a large one that can skip its copies."""

import math

import torch
from torch import Tensor

from fused_gather._batch.descriptions import Leaf
from fused_gather._batch.joining import Joined
from fused_gather._batch.peers import CPU, Peers
from fused_gather._native import native

# From about here, packing and unpacking a leaf cost more than one more collective.
_LARGE_BYTES = 2 << 20


def move(
    leaves: list[Leaf], joined: dict[int, Joined], peers: Peers, pad_value: float
) -> dict[int, Tensor]:
    """The joined leaves, on the device that they travelled on."""
    on_gpu = peers.needs_gpu or any(each.home == "cuda" for each in joined.values())
    device = peers.gpu if on_gpu else CPU
    nbytes = {
        index: [math.prod(shape) * each.dtype.itemsize for shape in each.shapes]
        for index, each in joined.items()
    }
    results = {}
    if large := [i for i in joined if sum(nbytes[i]) >= _LARGE_BYTES and not joined[i].is_padded]:
        index = max(large, key=lambda i: sum(nbytes[i]))
        results[index] = _move_alone(leaves[index].data, joined[index], peers, device)
        del nbytes[index]
    if not nbytes:
        return results

    sent = [leaves[index].data for index, sizes in nbytes.items() if sizes[peers.rank]]
    sizes = [sum(of_rank) for of_rank in zip(*nbytes.values(), strict=True)]
    messages = peers.deliver(native.pack_leaves(sent, device), sizes)
    if peers.receives(peers.rank):
        plans = [(joined[i].dtype, joined[i].shape, joined[i].shapes) for i in nbytes]
        results.update(zip(nbytes, native.unpack_leaves(messages, plans, pad_value), strict=True))
    return results


def _move_alone(data: Tensor, joined: Joined, peers: Peers, device: torch.device) -> Tensor:
    shape = joined.shapes[peers.rank]
    if shape[0]:
        rows = data.detach().as_subclass(Tensor).to(device).reshape(shape)
    else:
        rows = torch.empty(shape, dtype=joined.dtype, device=device)
    return peers.deliver(rows, [each[0] for each in joined.shapes])
