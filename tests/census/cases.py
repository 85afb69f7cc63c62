"""One family's step on these ranks, beside its unsplit self."""

import copy
import json
import logging
import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

import fused_gather
from tests.census import of_diffusers, of_transformers
from tests.models.families import assert_near, logged_gathers
from tests.support.counting import Arithmetic, Kept, Sent
from tests.support.world import World

CALLS = "context_parallel", "tensor_parallel"
# Of the busiest rank's arithmetic and weights, beside an even share.
MOST_SHARE = {"convolution": 1.3}
USUAL_MOST_SHARE = 1.2


def kinds():
    return {x: y[0] for x, y in of_transformers.names().items()} | of_diffusers.names()


class Step(NamedTuple):
    results: list
    arithmetic: int
    kept: int
    sent: float


def _take_step(model, inputs):
    model.zero_grad()
    torch.manual_seed(0)
    np.random.seed(0)
    sent = Sent(dist.get_rank(), dist.get_world_size())
    with sent, Arithmetic() as arithmetic:
        with (kept := Kept(model)):
            output = model(**copy.deepcopy(inputs))
        if getattr(output, "loss", None) is not None:
            results = [output.loss]
        else:
            found = tree_leaves(list(output.values()) if isinstance(output, dict) else output)
            results = [x for x in found if isinstance(x, torch.Tensor) and x.requires_grad]
        sum(each.float().sin().mean() for each in results).backward()
    return Step(results, arithmetic.total, kept.total, sent.total)


def build(name, heads=(4, 2)):
    """The model, its inputs and its step, with the first inputs that it takes."""
    if name in of_diffusers.names():
        model, choices = of_diffusers.build(name, 64 * dist.get_world_size())
    else:
        model, choices = of_transformers.build(name, heads)
    for each in model.parameters():  # a gate of zeros would hide most of the model
        if each.is_floating_point() and not each.any():
            torch.nn.init.normal_(each, std=0.05)
    for each in model.modules():  # the old `weight_norm` leaves one that cannot be copied
        if isinstance(vars(each).get("weight"), torch.Tensor):
            each.weight = each.weight.detach()
    errors = []
    for inputs in choices:
        try:
            inputs, trial = inputs() if callable(inputs) else inputs, copy.deepcopy(model.train())
            step = _take_step(trial, inputs)
            assert all(x.grad is None or x.grad.isfinite().all() for x in trial.parameters())
            return model, trial, inputs, step
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}"[:120])
    raise ValueError("; ".join(x for x in dict.fromkeys(errors) if "to unpack" not in x))


def _check(model, step, unsplit, expected):
    for ours, theirs in zip(step.results, expected.results, strict=True):
        assert type(ours) is torch.Tensor
        assert_near(ours, theirs, tolerance=1e-4 if theirs.dim() == 0 else 1e-3)
    # The gradient of a bias before a norm is only rounding, on the scale of the others.
    grads = [each.grad for each in unsplit.parameters() if each.grad is not None]
    floor = 1e-2 * max(each.abs().max().item() for each in grads if each.numel())
    for ours, (name, theirs) in zip(model.parameters(), unsplit.named_parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, name, least_scale=max(floor, 1e-3))
    for ours, (name, theirs) in zip(model.buffers(), unsplit.named_buffers(), strict=True):
        if "running" in name:
            assert_near(ours, theirs, name)


_built = {}


def verdict_on(name, call, heads=(4, 2)):
    """Raises if the split model is wrong."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _verdict_on(name, call, tuple(heads))
    finally:
        logging.disable(logging.NOTSET)


def _verdict_on(name, call, heads):
    if (name, heads) not in _built:
        _built.clear()
        try:
            _built[name, heads] = build(name, heads)
        except Exception as error:
            _built[name, heads] = json.dumps(str(error)[:400])
    if isinstance(_built[name, heads], str):
        return {"verdict": "does not build", "why": _built[name, heads]}
    base, unsplit, inputs, theirs = _built[name, heads]
    count = dist.get_world_size()
    model = getattr(fused_gather, call)(copy.deepcopy(base), World(count, "staged").mesh)
    with logged_gathers() as log:
        ours = _take_step(model, inputs)
    try:
        _check(model, ours, unsplit, theirs)
    except AssertionError:
        # Deep norms and kinks can blow a rounding up. A wrong rule stays wrong in float64.
        wide = tree_map_only(
            torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs
        )
        pair = [copy.deepcopy(base).double() for _ in range(2)]
        getattr(fused_gather, call)(pair[0], World(count, "staged").mesh)
        _check(pair[0], _take_step(pair[0], wide), pair[1], _take_step(pair[1], wide))
    held = sum(getattr(each, "_local_tensor", each).numel() for each in model.parameters())
    shares = [ours.arithmetic / theirs.arithmetic, ours.kept / theirs.kept]
    shares += [held / sum(each.numel() for each in base.parameters())]
    figures = torch.tensor([*(count * each for each in shares), 4 * ours.sent / 1024])
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    found = dict(zip(("arithmetic", "kept", "weights", "KiB sent"), figures.tolist(), strict=True))
    if call != "tensor_parallel":
        del found["weights"]
    most = MOST_SHARE.get(kinds()[name], USUAL_MOST_SHARE)
    is_split = max(found["arithmetic"], found.get("weights", 0)) <= most
    found = {key: round(value, 2) for key, value in found.items()}
    lines = [each.rpartition("/")[2].replace(" fused_gather", "") for each in log]
    return {"verdict": "split" if is_split else "right", **found, "log": lines}
