"""Moves a batch's leaves: all in one message, but for a large one that can skip its copies."""

import math

import torch
from torch import Tensor

from fused_gather._evaluation.descriptions import Leaf
from fused_gather._evaluation.joining import Joined
from fused_gather._evaluation.peers import CPU, Peers
from fused_gather._native import native

# From about here, packing and unpacking a leaf cost more than one more collective.
_LARGE_BYTES = 2 << 20
_HOST = -1  # in place of a leaf's index


def device_of(joined: dict[int, Joined], peers: Peers) -> torch.device:
    """Where the leaves travel."""
    on_gpu = peers.needs_gpu or any(each.home == "cuda" for each in joined.values())
    return peers.gpu if on_gpu else CPU


def move(
    leaves: list[Leaf], joined: dict[int, Joined], peers: Peers, pad_value: float
) -> dict[int, Tensor]:
    """The joined leaves, each on the kind of device that it came from."""
    device, data = device_of(joined, peers), {index: leaves[index].data for index in joined}
    of_host = {index: each for index, each in joined.items() if each.home != "cuda"}
    if device == CPU or not of_host:
        return _move(data, joined, peers, pad_value, device)

    # Each copy to or from a GPU waits for it. So the host's leaves travel as one leaf of bytes.
    data[_HOST], sizes = _pack(data, of_host, peers, CPU)
    as_one = Joined(
        torch.uint8, [sum(sizes)], [[size] for size in sizes], False, "cpu", *[False] * 3
    )
    of_gpu = {index: each for index, each in joined.items() if index not in of_host}
    results = _move(data, of_gpu | {_HOST: as_one}, peers, pad_value, device)
    if peers.receives(peers.rank):
        results |= _unpack(results.pop(_HOST).cpu(), of_host, pad_value)
    return results


def _move(
    data: dict[int, Tensor],
    joined: dict[int, Joined],
    peers: Peers,
    pad_value: float,
    device: torch.device,
) -> dict[int, Tensor]:
    results, joined = {}, dict(joined)
    totals = {index: sum(_nbytes(each)) for index, each in joined.items() if not each.is_padded}
    if totals and totals[index := max(totals, key=totals.__getitem__)] >= _LARGE_BYTES:
        results[index] = _move_alone(data[index], joined.pop(index), peers, device)
    if joined:
        messages = peers.deliver(*_pack(data, joined, peers, device))
        if peers.receives(peers.rank):
            results |= _unpack(messages, joined, pad_value)
    return results


def _nbytes(joined: Joined) -> list[int]:
    return [math.prod(shape) * joined.dtype.itemsize for shape in joined.shapes]


def _pack(
    data: dict[int, Tensor], joined: dict[int, Joined], peers: Peers, device: torch.device
) -> tuple[Tensor, list[int]]:
    """This rank's message, and the size of each rank's."""
    nbytes = {index: _nbytes(each) for index, each in joined.items()}
    sent = [data[index] for index, sizes in nbytes.items() if sizes[peers.rank]]
    sizes = [sum(of_rank) for of_rank in zip(*nbytes.values(), strict=True)]
    return native.pack_leaves(sent, device), sizes


def _unpack(messages: Tensor, joined: dict[int, Joined], pad_value: float) -> dict[int, Tensor]:
    plans = [(each.dtype, each.shape, each.shapes) for each in joined.values()]
    return dict(zip(joined, native.unpack_leaves(messages, plans, pad_value), strict=True))


def _move_alone(data: Tensor, joined: Joined, peers: Peers, device: torch.device) -> Tensor:
    shape = joined.shapes[peers.rank]
    if shape[0]:
        rows = data.detach().as_subclass(Tensor).to(device).reshape(shape)
    else:
        rows = torch.empty(shape, dtype=joined.dtype, device=device)
    return peers.deliver(rows, [each[0] for each in joined.shapes])
