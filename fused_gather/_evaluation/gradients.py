"""A joined leaf's gradient: a reduce-scatter, in which every rank must take part.

A rank with no rows, or whose leaf is outside the graph, still adds its loss to its peers'
gradients. So all ranks then give the node an anchor.
"""

from typing import Any

import torch
from torch import Tensor

from fused_gather import _patches
from fused_gather._evaluation.joining import Joined
from fused_gather._evaluation.peers import Peers
from fused_gather._ops import anchors, ops


def attach(result: Tensor, leaf: Any, joined: Joined, peers: Peers, device: torch.device) -> Tensor:
    """The gradient travels on `device`. Autograd runs all nodes of one device on one thread, so the
    ranks' reduce-scatters keep their order."""
    if result.device.type != device.type:
        stand_for_result = torch.empty((), dtype=result.dtype, device=device).expand(result.shape)
        return _OnHost.apply(attach(stand_for_result, leaf, joined, peers, device), [result])
    anchor = None
    if not (joined.all_require_grad and all(shape[0] for shape in joined.shapes)):
        _patches.apply_for("gather_batch")
        anchor = torch.empty(0, device=result.device, requires_grad=True)
    if not (isinstance(leaf, Tensor) and leaf.requires_grad):
        leaf = None
    # In a list, so that autograd does not take the result for an input.
    return _Gathered.apply(leaf, anchor, ([result], joined, peers))


class _OnHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, on_gpu: Tensor, results: list[Tensor]) -> Tensor:
        ctx.device = on_gpu.device
        return results.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.to(ctx.device), None


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor | None, anchor: Tensor | None, call: Any) -> Tensor:
        results, ctx.joined, ctx.peers = call
        ctx.leaf = None if leaf is None else (leaf.shape, leaf.device, leaf.dtype)
        ctx.anchor = anchor
        if anchor is not None:
            anchors.nodes.add(ctx)
        return results.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.joined.all_require_grad and torch.is_grad_enabled():
            raise ValueError(
                "gather_batch has no second derivative where only some ranks' leaves require a "
                "gradient; pass one that does on every rank, such as x[:0] for no rows"
            )
        shape, sizes = ctx.joined.shapes[ctx.peers.rank], [each[0] for each in ctx.joined.shapes]
        rows = ops._reduce_scatter.default(grad, 0, shape[0], sizes, "sum", False, ctx.peers.name)
        own = None
        if ctx.leaf is not None:
            # Also with no rows: a second derivative must find the reduce-scatter on every rank.
            own = rows[tuple(map(slice, shape))].reshape(ctx.leaf[0]).to(*ctx.leaf[1:])
        return own, None if ctx.anchor is None else torch.empty_like(ctx.anchor), None
