"""gather_batch: the ranks exchange descriptions of their batches, and then one message each."""

import math
from typing import Any

import torch
from torch import Tensor

from fused_gather import _groups
from fused_gather._batch import descriptions, structure
from fused_gather._batch.joining import Joined, join
from fused_gather._groups import Group
from fused_gather._native import native
from fused_gather._ops import ops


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
    name = _groups.name_of(group)
    rank, num_ranks = native.member_of(name)
    own, leaves = structure.flatten(batch)
    needs_gpu = native.serves_only_gpus(name)
    gpu = next((x.device for x in leaves if isinstance(x, Tensor) and x.is_cuda), "cuda")

    mine = descriptions.describe(own, leaves, pad_value, dst, num_ranks)
    everyone = descriptions.exchange(mine, name, num_ranks, gpu if needs_gpu else "cpu")
    common, joined = join(everyone, pad_value)
    if common is None:
        return None
    if batch is None:
        leaves = [None] * len(joined)
    present = [(leaf, each) for leaf, each in zip(leaves, joined, strict=True) if each is not None]

    sent = [leaf for leaf, each in present if each.shapes[rank][0] > 0]
    on_gpu = needs_gpu or any(each.is_cuda for _, each in present)
    message = native.pack_leaves(sent, torch.device(gpu if on_gpu else "cpu"))
    sizes = [
        sum(math.prod(each.shapes[peer]) * each.dtype.itemsize for _, each in present)
        for peer in range(num_ranks)
    ]
    messages = _deliver(message, sizes, mine.dst, rank, name)
    if mine.dst not in (None, rank):
        return None

    plans = [(each.dtype, each.shape, each.shapes) for _, each in present]
    results = native.unpack_leaves(messages, plans, pad_value)
    for index, (leaf, each) in enumerate(present):
        if on_gpu and not each.is_cuda:
            results[index] = results[index].cpu()
        if each.requires_grad:
            results[index] = _with_gradient(results[index], leaf, each, rank, name)
    remaining = iter(results)
    values = [None if each is None else next(remaining) for each in joined]
    return (structure.decode(common) if batch is None else own).unflatten(values)


def _deliver(message: Tensor, sizes: list[int], dst: int | None, rank: int, name: str) -> Tensor:
    if dst is None:
        return ops._all_gather.default(message, 0, sum(sizes), sizes, "sum", False, name)
    sent = [sizes[rank] if peer == dst else 0 for peer in range(len(sizes))]
    received = sizes if rank == dst else [0] * len(sizes)
    total = sum(received)
    return ops._all_to_all.default(message, 0, total, 0, total, sent, received, False, name)


def _with_gradient(result: Tensor, leaf: Any, joined: Joined, rank: int, name: str) -> Tensor:
    shape = joined.shapes[rank]
    if leaf is None or not leaf.requires_grad:
        # This rank's loss still adds to its peers' gradients.
        leaf = result.new_empty(0).requires_grad_()
    return _Gathered.apply(leaf, [result], [each[0] for each in joined.shapes], shape, name)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, leaf: Tensor, results: list[Tensor], sizes: list[int], shape: list[int], name: str
    ) -> Tensor:
        ctx.call = leaf.shape, sizes, shape, name
        return results.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        leaf_shape, sizes, shape, name = ctx.call
        rows = ops._reduce_scatter.default(grad, 0, shape[0], sizes, "sum", False, name)
        if leaf_shape.numel() == 0:
            return rows.new_empty(leaf_shape), None, None, None, None
        return rows[tuple(map(slice, shape))].reshape(leaf_shape), None, None, None, None
