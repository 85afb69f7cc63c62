"""gather_batch: joins each leaf of the ranks' batches."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_gather._evaluation import descriptions, gradients, order, padding, structure
from fused_gather._evaluation.descriptions import Leaf
from fused_gather._evaluation.joining import Joined, common_structure, join
from fused_gather._evaluation.leaves import in_dual_level
from fused_gather._evaluation.moving import device_of, move
from fused_gather._evaluation.peers import Peers
from fused_gather._evaluation.unpacking import unpack
from fused_gather._groups import Group
from fused_gather._torch import names


@torch.compiler.disable
def gather_batch(
    batch: Any,
    group: Group = None,
    *,
    pad_value: Any = None,
    dst: int | None = None,
    interleave: bool = False,
) -> Any:
    """Joins each leaf of the ranks' batches along dim 0, in rank order. Nothing is pickled.

    Args:
        batch: A leaf, or mappings, dataclasses, lists, tuples and other pytree nodes of leaves,
            with the same structure on all ranks. A leaf is a tensor or a numpy array, stacked if it
            is 0-d; or a number, a string or a list of those, which gives one list. A rank with no
            rows passes None or something empty, for the whole batch or for a leaf.
        group: As for `gather_unpad`.
        pad_value: With it, a leaf's other dims may differ, and are padded at their ends to the
            longest. One number, or a structure like the batch with one for each leaf that needs it.
        dst: The one rank of `group` that receives. The result then has no gradient.
        interleave: Whether to take one row from each rank in turn, which undoes
            `DistributedSampler`. Ranks that have run out are skipped.

    Returns:
        New leaves in containers of the batch's types, or None on a rank that is not `dst`.

    Example:
        On 2 ranks whose `ids` are [8, 30] and [3, 41],
        `gather_batch({"ids": ids, "loss": 0.5}, pad_value={"ids": 0})` has `ids` of [11, 41] and
        `loss` of `[0.5, 0.5]`.
    """
    with names.DisableFuncTorch():
        return _gather_batch(batch, Peers(group, dst), pad_value, interleave)


def _gather_batch(batch: Any, peers: Peers, pad_value: Any, interleave: bool) -> Any:
    everyone, own = peers.agree(lambda: descriptions.read(batch, pad_value, interleave, peers))
    if (common := common_structure([text for text, _ in everyone])) is None:
        return None
    places = structure.places(common)
    leaves = [Leaf()] * len(places) if batch is None else own.leaves
    pads = padding.for_leaves(own.pad_values, places)
    joined = {}
    for index, place in enumerate(places):
        if each := join(place.path, [text and some[index] for text, some in everyone], pads[index]):
            joined[index] = each

    shared_pad = own.pad_values.get(())
    results = move(leaves, joined, peers, 0 if shared_pad is None else shared_pad)
    device = device_of(joined, peers)
    tangents = _gather_tangents(leaves, joined, peers, pads)
    if not peers.receives(peers.rank):
        return None
    values: list[Any] = [None] * len(places)
    for index, each in joined.items():
        result = results[index]
        if each.is_padded and shared_pad is None and (pad := pads[index]) is not None:
            padding.fill(result, each, pad)
        if each.requires_grad:
            result = gradients.attach(result, leaves[index].primal, each, peers, device)
        if each.has_tangent and in_dual_level():
            result = forward_ad.make_dual(result, tangents[index])
        values[index] = _in_its_kind(result, each, leaves[index], peers.rank, interleave)
    return (structure.decode(common) if batch is None else own.structure).unflatten(values)


def _in_its_kind(result: Tensor, joined: Joined, own: Leaf, rank: int, interleave: bool) -> Any:
    counts = [shape[0] for shape in joined.shapes]
    if joined.home == "list":
        lists = [
            own.primal if peer == rank and counts[peer] else unpack(part, None, {})
            for peer, part in enumerate(result.split(counts))
        ]
        return order.join_lists(lists, interleave)
    if interleave:
        result = order.interleave_rows(result, counts)
    return result.numpy() if joined.home == "numpy" else result


def _gather_tangents(
    leaves: list[Leaf], joined: dict[int, Joined], peers: Peers, pads: list[float | None]
) -> Any:
    """They are one more batch, with zeros for padding and for a rank that has no tangent."""
    tangents: dict[int, Tensor | None] = {}
    for index, each in joined.items():
        if each.has_tangent:
            _, data, tangent, _ = leaves[index]
            if tangent is not None:
                tangents[index] = tangent.to(data.dtype)
            else:
                tangents[index] = None if data is None else torch.zeros_like(data)
    zeros = {index: 0 for index in tangents if pads[index] is not None}
    return tangents and _gather_batch(tangents, peers, zeros, False)
