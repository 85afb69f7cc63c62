"""Losses of split logits, which are never gathered."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_gather._collectives.gather import gather_unpad
from fused_gather._models.engine import shards
from fused_gather._models.engine.grid import Grid
from fused_gather._torch import names


def cross_entropy(
    grid: Grid,
    _: Any,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    if input.dim() != 2 or not shards.is_split(input) or target.shape != input.shape[:1]:
        return NotImplemented
    has_options = weight is not None or size_average is not None or reduce is not None
    if has_options or reduction not in ("none", "sum", "mean"):
        return NotImplemented
    dims = shards.dims_of(input, grid)
    dims = (None, 1) if dims == (1, 1) else dims
    rows = tuple([0 if dim == 0 else None for dim in dims])
    target, logits = shards.whole(target, grid), shards.take(input, dims, grid)
    counts = target != ignore_index
    check_labels(target, input.size(1), ignore_index)
    own = shards.take(target, rows, grid)
    if 1 in dims:
        losses = over_classes(grid, dims.index(1), logits, input.size(1), own, label_smoothing)
    else:
        options = None, None, ignore_index, None, "none", label_smoothing
        losses = F.cross_entropy(logits, own, *options)
    losses = shards.move(losses, rows, grid.unsplit, target.shape, grid)
    # A product would turn an ignored infinity into NaN, as in the gradient of a mean of nothing.
    losses = losses.masked_fill(~counts, 0)
    total = losses if reduction == "none" else losses.sum()
    total = total / counts.sum() if reduction == "mean" else total
    return total if torch.is_autocast_enabled(logits.device.type) else total.to(logits.dtype)


def check_labels(labels: Tensor, num_classes: int, ignore_index: int) -> None:
    """On all ranks, where torch's own check would fail only on the one that holds the label."""
    is_valid = (labels == ignore_index) | ((labels >= 0) & (labels < num_classes))
    names.assert_async(is_valid.all(), "a label lies outside the vocabulary")


def over_classes(
    grid: Grid, axis: int, logits: Tensor, size: int, target: Tensor, smoothing: float
) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    total, picked = sum_and_pick(logits, own_class(grid, axis, size, target))
    picked = picked.masked_fill(~is_own_class(grid, axis, size, target), 0)
    if smoothing > 0:
        picked = picked * (1 - smoothing) + logits.sum(1) * (smoothing / size)
    return of_terms(grid, axis, total, picked)


def own_class(grid: Grid, axis: int, size: int, target: Tensor) -> Tensor:
    """Its place among this rank's classes, or any if it is none of them."""
    rows, start = grid.extent(axis, size)
    return (target - start).clamp(0, rows - 1)


def is_own_class(grid: Grid, axis: int, size: int, target: Tensor) -> Tensor:
    rows, start = grid.extent(axis, size)
    return (target >= start) & (target < start + rows)


def of_terms(grid: Grid, axis: int, total: Tensor, picked: Tensor) -> Tensor:
    """Each token's loss, for which each rank sends two numbers."""
    terms = torch.stack([total, picked])[None]
    terms = gather_unpad(terms, 0, grid.size(axis), grid.groups[axis], grad="slice")
    return terms[:, 0].logsumexp(0) - terms[:, 1].sum(0)


def sum_and_pick(logits: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's `logsumexp`, and one of its logits."""
    return _SumAndPick.apply(logits, index[:, None])


class _SumAndPick(torch.autograd.Function):
    """Its gradient takes one temporary."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        # Where all of a rank's classes are masked out, the gradient would be NaN.
        total = logits.logsumexp(1).clamp_min(torch.finfo(logits.dtype).min)
        ctx.save_for_backward(logits, index, total)
        return total, logits.gather(1, index)[:, 0]

    @staticmethod
    def backward(ctx: Any, of_total: Tensor, of_picked: Tensor) -> tuple[Tensor, None]:
        logits, index, total = ctx.saved_tensors
        shares = (logits - total[:, None]).exp_()
        # A second derivative reads them.
        shares = shares.clone() if torch.is_grad_enabled() else shares
        return shares.mul_(of_total[:, None]).scatter_add_(1, index, of_picked[:, None]), None
