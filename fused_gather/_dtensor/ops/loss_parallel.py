"""Torch's `loss_parallel()`. It does the backward pass of `log_softmax` within that of `nll_loss`,
which is wrong once anything else reads the log-probabilities, as label smoothing does."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from fused_gather._chunk import shard_extent
from fused_gather._dtensor import specs
from fused_gather._dtensor.ops.call import OpCall

aten = torch.ops.aten
NLL_BACKWARDS = aten.nll_loss_backward.default, aten.nll_loss2d_backward.default
SMOOTHING = aten.masked_fill.Scalar, aten.masked_fill_.Scalar, aten.mul.Tensor
_NONE, _MEAN = range(2)


def is_smoothing(call: OpCall) -> bool:
    """That context takes plain targets and class weights for replicated. Label smoothing then masks
    its sums by the former, and multiplies the log-probabilities by the latter."""
    if NLL_BACKWARDS[0] not in DTensor._op_dispatcher._custom_op_handlers:
        return False
    tensor, other = call.args[:2]
    if not (isinstance(tensor, DTensor) and specs.is_plain(other) and other.dim() > 0):
        return False
    if call.op is not aten.mul.Tensor:
        return other.shape == tensor.shape and not specs.splits_of(tensor)
    classes = min(1, other.dim() - 1)
    return other.dim() == tensor.dim() and other.numel() == other.size(classes)


def log_softmax_backward(call: OpCall) -> Any:
    grad, output, dim, dtype = call.args
    grad = specs.place(grad, output.placements)
    total = specs.gather(aten.sum(grad, [dim], True), [])._local_tensor
    local = torch.addcmul(grad._local_tensor, output._local_tensor.exp(), total, value=-1)
    return specs.wrap(local.to(dtype), call.mesh, output.placements, output.shape)


def nll_backward(call: OpCall) -> Any:
    grad, scores, target, weight, reduction, ignored, total_weight = call.args
    dim, mesh = min(1, scores.dim() - 1), call.mesh
    placements = [
        Shard(p.dim - (p.dim > dim)) if p.is_shard() and p.dim != dim else Replicate()
        for p in scores.placements
    ]

    def own(x: Tensor, placements: Any = None) -> Tensor:
        if not isinstance(x, DTensor):
            return x
        return (specs.place(x, placements) if placements else specs.gather(x))._local_tensor

    target = own(target, placements)
    grad = own(grad, placements) if reduction == _NONE else own(grad)
    grad = grad / own(total_weight) if reduction == _MEAN else grad
    is_counted = target != ignored
    grad = grad if weight is None else grad * own(weight)[target * is_counted]
    mesh_dim = scores.placements.index(Shard(dim))
    classes, first = shard_extent(
        scores.size(dim), mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim)
    )
    is_here = is_counted & (target >= first) & (target < first + classes)
    local = torch.zeros_like(scores._local_tensor, memory_format=torch.contiguous_format)
    if classes > 0:
        values = torch.where(is_here, -grad, 0).to(local.dtype)
        local.scatter_(dim, ((target - first) * is_here).unsqueeze(dim), values.unsqueeze(dim))
    return specs.wrap(local, mesh, scores.placements, scores.shape)
