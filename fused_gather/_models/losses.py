"""Losses of split logits, which are never gathered."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fused_gather import _groups
from fused_gather._collectives.all_reduce import all_reduce
from fused_gather._collectives.gather import gather_unpad
from fused_gather._models import shards
from fused_gather._torch import names


def cross_entropy(
    mesh: DeviceMesh,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    if input.dim() != 2 or shards.dim_of(input) is None or target.shape != input.shape[:1]:
        return NotImplemented
    has_options = weight is not None or size_average is not None or reduce is not None
    if has_options or reduction not in ("none", "sum", "mean"):
        return NotImplemented
    target, logits = shards.whole(target), shards.local(input)
    counts = target != ignore_index
    _check_labels(target, input.size(1), ignore_index)
    if shards.dim_of(input) == 0:
        own = shards.own(target, 0, mesh)
        losses = F.cross_entropy(
            logits, own, None, None, ignore_index, None, "none", label_smoothing
        )
        losses = gather_unpad(losses, 0, input.size(0), mesh, grad="slice")
    else:
        losses = _over_classes(mesh, logits, input.size(1), target, label_smoothing)
    # A product would turn an ignored infinity into NaN, as in the gradient of a mean of nothing.
    losses = losses.masked_fill(~counts, 0)
    total = losses if reduction == "none" else losses.sum()
    total = total / counts.sum() if reduction == "mean" else total
    return total if torch.is_autocast_enabled(logits.device.type) else total.to(logits.dtype)


def _check_labels(labels: Tensor, num_classes: int, ignore_index: int) -> None:
    """On all ranks, where torch's own check would fail only on the one that holds the label."""
    is_valid = (labels == ignore_index) | ((labels >= 0) & (labels < num_classes))
    names.assert_async(is_valid.all(), "a label lies outside the vocabulary")


def check_index(_: DeviceMesh, input: Tensor, dim: int, index: Tensor, *__: Any, **___: Any) -> Any:
    """The same for `gather` and `scatter`, as of labels' log-probabilities. DTensor runs them."""
    if shards.dim_of(index) is None and isinstance(dim, int) and input.dim() > 0:
        index = shards.whole(index)
        is_valid = (index >= 0) & (index < input.size(dim))
        names.assert_async(is_valid.all(), "an index lies outside the tensor that it picks from")
    return NotImplemented


def _over_classes(
    mesh: DeviceMesh, logits: Tensor, size: int, target: Tensor, smoothing: float
) -> Tensor:
    """Each rank sends two numbers for each token."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    rows, start = shards.extent(size, mesh)
    own = (target - start).clamp(0, rows - 1)
    picked = logits.gather(1, own[:, None])[:, 0].masked_fill(own != target - start, 0)
    if smoothing > 0:
        picked = picked * (1 - smoothing) + logits.sum(1) * (smoothing / size)
    # Where all of a rank's classes are masked out, the gradient would be NaN.
    logits = logits.clamp_min(torch.finfo(logits.dtype).min)
    terms = torch.stack([logits.logsumexp(1), picked])[None]
    terms = gather_unpad(terms, 0, mesh.size(), mesh, grad="slice")
    return terms[:, 0].logsumexp(0) - terms[:, 1].sum(0)


def next_token_loss(
    original: Callable[..., Tensor],
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Transformers' loss, on this rank's positions. It would merge them with the batch."""
    if shards.dim_of(logits) != 1 or logits.dim() != 3:
        options = num_items_in_batch, ignore_index, shift_labels
        return original(logits, labels, vocab_size, *options, **kwargs)
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    shift_labels, mesh = shift_labels.to(logits.device), logits.device_mesh
    _check_labels(shift_labels, vocab_size, ignore_index)
    if num_items_in_batch is None:
        num_items_in_batch = (shift_labels != ignore_index).sum()
    own = shards.own(shift_labels.reshape(logits.shape[:2]), 1, mesh)
    options = num_items_in_batch, ignore_index, own
    term = original(shards.local(logits), None, vocab_size, *options, **kwargs)
    return all_reduce(term, _groups.name_of(mesh))
