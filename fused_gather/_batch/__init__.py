"""gather_batch: joins each leaf of the ranks' batches."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_gather._batch import descriptions, gradients, structure
from fused_gather._batch.descriptions import Leaf
from fused_gather._batch.joining import Joined, common_structure, join
from fused_gather._batch.peers import CPU, Peers
from fused_gather._groups import Group
from fused_gather._native import native
from fused_gather._torch import names


@torch.compiler.disable
def gather_batch(
    batch: Any, group: Group = None, *, pad_value: float | None = None, dst: int | None = None
) -> Any:
    """Joins each tensor of the ranks' batches along dim 0, in rank order.

    Args:
        batch: A tensor, or dicts, lists, tuples and other pytree nodes of tensors, with the same
            structure on all ranks. 0-d tensors are stacked. A rank with no rows passes None or an
            empty tensor, for the whole batch or for a leaf.
        group: As for `gather_unpad`.
        pad_value: With it, a leaf's other dims may differ, and are padded at their ends to the
            longest.
        dst: The one rank of `group` that receives. The result then has no gradient.

    Returns:
        New tensors in the batch's structure, or None on a rank that is not `dst`.

    Example:
        On 2 ranks whose `ids` are [8, 30] and [3, 41],
        `gather_batch({"ids": ids, "loss": loss}, pad_value=-100)` has `ids` of [11, 41] and `loss`
        of [2].
    """
    with names.DisableFuncTorch():
        return _gather_batch(batch, Peers(group, dst), pad_value)


def _gather_batch(batch: Any, peers: Peers, pad_value: Any) -> Any:
    everyone, own = peers.agree(lambda: descriptions.read(batch, pad_value, peers))
    if (common := common_structure([text for text, _ in everyone])) is None:
        return None
    paths = structure.leaf_paths(common)
    leaves = [Leaf()] * len(paths) if batch is None else own.leaves
    joined = {}
    for index, path in enumerate(paths):
        if each := join(path, [text and some[index] for text, some in everyone], pad_value):
            joined[index] = each

    results = _move(leaves, joined, peers, pad_value)
    tangents = _gather_tangents(leaves, joined, peers, pad_value)
    if not peers.receives(peers.rank):
        return None
    values: list[Any] = [None] * len(paths)
    for (index, each), result in zip(joined.items(), results, strict=True):
        if each.requires_grad:
            result = gradients.attach(result, leaves[index].primal, each, peers)
        if each.home != "cuda":
            result = result.cpu()
        if each.has_tangent and _in_dual_level(result):
            result = forward_ad.make_dual(result, tangents[index])
        values[index] = result
    return (structure.decode(common) if batch is None else own.structure).unflatten(values)


def _move(
    leaves: list[Leaf], joined: dict[int, Joined], peers: Peers, pad_value: Any
) -> list[Tensor]:
    """The joined leaves, on the device that they travelled on."""
    sent = [leaves[index].data for index, each in joined.items() if each.shapes[peers.rank][0]]
    on_gpu = peers.needs_gpu or any(each.home == "cuda" for each in joined.values())
    sizes = [
        sum(math.prod(each.shapes[rank]) * each.dtype.itemsize for each in joined.values())
        for rank in range(peers.num_ranks)
    ]
    messages = peers.deliver(native.pack_leaves(sent, peers.gpu if on_gpu else CPU), sizes)
    if not peers.receives(peers.rank):
        return []
    plans = [(each.dtype, each.shape, each.shapes) for each in joined.values()]
    return native.unpack_leaves(messages, plans, pad_value)


def _gather_tangents(
    leaves: list[Leaf], joined: dict[int, Joined], peers: Peers, pad_value: Any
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
    return tangents and _gather_batch(tangents, peers, None if pad_value is None else 0)


def _in_dual_level(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).primal is not tensor
