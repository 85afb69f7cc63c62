"""Losses that average over shards. Torch would divide by each rank's own count."""

from typing import Any

import torch

from fused_gather._dtensor import fallback, reductions, specs
from fused_gather._torch import names

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)
# Their count is that of the elements.
_POINTWISE = {"mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"}
_POINTWISE |= {"binary_cross_entropy", "binary_cross_entropy_with_logits"}


def average(op: Any, args: Any, kwargs: Any) -> Any:
    if op.namespace != "aten" or "reduction" not in names.argument_names(op):
        return None
    given, name = names.bind(op, args, kwargs), op.overloadpacket.__name__
    if given["reduction"] != _MEAN or not any(map(specs.splits_of, specs.dtensors_in(given))):
        return None

    def run(**changes: Any) -> Any:
        return op(*(given | changes).values())

    if op._schema.is_mutable:
        raise fallback.refusal(op, specs.dtensors_in(given))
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
    return fallback.run_whole(op, args, kwargs)
