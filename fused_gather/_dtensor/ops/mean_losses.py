"""Losses that average over shards. Torch would divide by each rank's own count."""

from typing import Any

from fused_gather._dtensor import specs
from fused_gather._dtensor.ops import fallback, reductions
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import names

_NONE, _MEAN, _SUM = range(3)
# Their count is that of the elements.
_POINTWISE = {"mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"}
_POINTWISE |= {"binary_cross_entropy", "binary_cross_entropy_with_logits"}


def is_loss(op: Any) -> bool:
    return op.namespace == "aten" and "reduction" in names.argument_names(op)


def averages_over_shards(call: OpCall) -> bool:
    return call.given["reduction"] == _MEAN and any(map(specs.splits_of, call.inputs))


def average(call: OpCall) -> Any:
    given, name = call.given, call.name

    def run(**changes: Any) -> Any:
        return call.op(*(given | changes).values())

    if call.written:
        return fallback.run_whole(call)
    if name in _POINTWISE:
        terms = run(reduction=_NONE)
        return reductions.mean(terms, list(range(terms.dim())))
    if name.removesuffix("_backward") in _POINTWISE:
        gradients = run(reduction=_SUM)
        return gradients / gradients.numel()
    # Their count is the sum of the targets' weights.
    if name in ("nll_loss_forward", "nll_loss2d_forward"):
        total, weight = map(specs.gather, run(reduction=_SUM))
        return total / weight, weight
    if name in ("nll_loss_backward", "nll_loss2d_backward"):
        return run(reduction=_SUM, grad_output=given["grad_output"] / given["total_weight"])
    return fallback.run_whole(call)
