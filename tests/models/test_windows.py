"""Convolutions, pads, pools, resizes and norms on shards, beside torch's on the whole image."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fused_gather import context_parallel
from fused_gather._models.engine import shards
from tests.models.families import both, check_step, logged_gathers
from tests.support import inside
from tests.support.compiling import one_graph_after
from tests.support.counting import Sent, kept_by
from tests.support.world import on_ranks

PATHS = "staged", "cuda"


def _each(rng, count, *values):
    return [rng.choice(values) for _ in range(count)]


def convolution(rng, count, data):
    groups, stride = rng.choice([1, 2, 4]), _each(rng, count, 1, 1, 2, 3)
    weight = data(rng.choice([4, 8]), 4 // groups, *_each(rng, count, 1, 2, 3, 5))
    padding = rng.choice([_each(rng, count, 0, 1, 2, 4), "valid", "same"])
    options = 1 if padding == "same" else stride, padding, _each(rng, count, 1, 1, 2), groups
    function = getattr(F, f"conv{count}d")
    return lambda x, w, b: function(x, w, b, *options), weight, data(len(weight))


def transposed(rng, count, data):
    groups, stride = rng.choice([1, 2, 4]), _each(rng, count, 1, 2, 3)
    weight, extra = data(4, 1, *_each(rng, count, 1, 2, 3, 4)), [rng.randrange(x) for x in stride]
    options = stride, _each(rng, count, 0, 1, 2), extra, groups, _each(rng, count, 1, 2)
    function = getattr(F, f"conv_transpose{count}d")
    return lambda x, w, b: function(x, w, b, *options), weight, data(groups)


def pad(rng, count, _):
    mode = rng.choice(["constant", "reflect", "replicate", "circular"])
    widths = _each(rng, 2 * count, 0, 1, 3, -1 if mode == "constant" else 2)
    return (lambda x: F.pad(x, widths, mode, 0.5 if mode == "constant" else None),)


def pool(rng, count, _):
    kernel, is_max = _each(rng, count, 1, 2, 3, 4), rng.random() < 0.5
    options = {"stride": _each(rng, count, 1, 2, 3), "ceil_mode": rng.random() < 0.5}
    options["padding"] = [rng.randrange(each // 2 + 1) for each in kernel]
    options |= (
        {"dilation": rng.choice([1, 2])} if is_max else {"count_include_pad": rng.random() < 0.5}
    )
    function = getattr(F, f"{'max' if is_max else 'avg'}_pool{count}d")
    return (lambda x: function(x, kernel, **options),)


def resize(rng, count, _):
    smooth = ["linear", rng.choice(["bilinear", "bicubic"]), "trilinear"][count - 1]
    options = {"mode": rng.choice(["nearest", "nearest-exact", smooth, smooth])}
    if rng.random() < 0.5:
        options["size"] = _each(rng, count, 1, 3, 7, 17, 30)
    else:
        options["scale_factor"] = _each(rng, count, 0.3, 0.5, 1.0, 1.5, 2.0, 3.0)
        options["recompute_scale_factor"] = rng.random() < 0.3
    options |= {"align_corners": rng.random() < 0.5} if options["mode"] == smooth else {}
    return (functools.partial(F.interpolate, **options),)


def rearrangement(rng, count, _):
    shifts, dims = _each(rng, count, -9, -1, 2, 30), list(range(2, 2 + count))
    choices = [lambda x: x.roll(shifts, dims)]
    if count == 2:
        choices += [lambda x: F.pixel_shuffle(x, 2), lambda x: F.pixel_unshuffle(x, 2)]
    return (rng.choice(choices),)


def norm(rng, _, data):
    is_training, groups = rng.random() < 0.7, rng.choice([1, 2, 4])
    function = rng.choice([F.group_norm, F.batch_norm, F.instance_norm])

    def run(x, weight, bias):
        if function is F.group_norm:
            return F.group_norm(x, groups, weight, bias)
        stats = [torch.full((4,), each, dtype=x.dtype, device=x.device) for each in (0.2, 1.3)]
        result = function(x, *stats, weight, bias, is_training, 0.3)
        return result + (stats[0] + 2 * stats[1]).view(4, *[1] * (x.dim() - 2))

    return run, data(4), data(4)


def _derivatives(result, operands):
    firsts = torch.autograd.grad(result.sin().sum(), operands, create_graph=True)
    seconds = torch.autograd.grad(sum(x.square().sum() for x in firsts), operands)
    return result, *firsts, *seconds


@pytest.mark.core
@pytest.mark.parametrize("make", [convolution, transposed, pad, pool, resize, rearrangement, norm])
@on_ranks(3, 4, paths=PATHS)
def test_values_and_two_derivatives(world, make):
    """Shards are often empty or thinner than the window. On 4 ranks two dims are split."""
    model, rng, num_run, num_split = inside.model_of(world), random.Random(0), 0, 0

    def data(*shape):
        return world.data(*shape, dtype=torch.float64, seed=rng.randrange(99)).requires_grad_()

    def on_shards(x, *weights):
        result = function(inside.split_along(x, dims), *weights)
        return inside.whole(result), shards.is_split(result)

    for case in range(40):
        count = rng.choice([1, 2, 2, 3])
        image = data(2, 4, *_each(rng, count, 2, 4, 5, 10, 13))
        function, *weights = make(rng, count, data)
        dims = (rng.randrange(2, 2 + count), rng.choice([None, *range(2 + count)]))[
            : world.size - 2
        ]
        try:
            expected = _derivatives(function(image, *weights), [image, *weights])
        except (RuntimeError, ValueError):
            continue
        if not all(each.isfinite().all() for each in expected):
            continue
        result, is_split = model(on_shards, image, *weights)
        assert_close(
            _derivatives(result, [image, *weights]), expected, msg=lambda m, c=case: f"{c}: {m}"
        )
        num_run, num_split = num_run + 1, num_split + is_split
    assert num_run >= 15 and num_split >= 0.8 * num_run, (num_run, num_split)


@on_ranks(3, paths=PATHS)
def test_norms_are_accurate_in_half_precision(world):
    """The mean is far from zero, and the squares would overflow float16."""
    model = inside.model_of(world)
    for dtype in (torch.bfloat16, torch.float16):
        image = (world.data(2, 8, 101, 64) * 300 + 3000).to(dtype).requires_grad_()
        grad, exact = (
            world.data(*image.shape, seed=1).to(dtype),
            image.detach().double().requires_grad_(),
        )
        for function in (functools.partial(F.group_norm, num_groups=2), F.instance_norm):
            ours = model(lambda x, f=function: f(inside.split_along(x, (2,))), image)
            pairs = [(ours, image), (function(exact), exact)]
            ours, truth = ([y, *torch.autograd.grad(y, x, grad.to(y.dtype))] for y, x in pairs)
            for one, other in zip(ours, truth, strict=True):
                assert one.dtype == dtype
                assert (one - other).norm() <= torch.finfo(dtype).eps * other.norm()


class Net(nn.Module):
    """A small UNet, with no list of blocks."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = (
            nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
            nn.GroupNorm(2, 4),
        )
        self.down, self.batch = nn.Conv2d(4, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4)
        self.up, self.last = nn.ConvTranspose2d(4, 4, 4, 2, 1), nn.Conv2d(8, 3, 1)

    def forward(self, image):
        skip = F.silu(self.norm(self.first(image)))
        low = F.avg_pool2d(self.batch(self.down(skip)).relu_(), 2)
        high = F.interpolate(self.up(low), size=skip.shape[2:])
        return (self.last(torch.cat([high, skip], 1)),)


@on_ranks(4, paths=PATHS)
def test_only_the_edges_travel(world):
    model, unsharded = both(world, context_parallel, Net())
    totals = []
    for height in (203, 811):
        inputs = {"image": world.data(1, 3, height, 16)}
        with logged_gathers() as log:
            check_step(model, unsharded, inputs)
        assert not log, log
        assert_close(model.state_dict(), unsharded.state_dict())
        with Sent(world.rank, world.size) as sent, torch.no_grad():
            result = model(**inputs)[0]
        totals.append(sent.total - result.numel() * (1 - 1 / world.size))
        unsharded(**inputs)
    assert max(totals) <= 16 * 4 * 16, totals  # rows, channels and columns
    assert kept_by(model, inputs) <= 1.3 * kept_by(unsharded, inputs) / world.size


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.variant)]
)
@on_ranks(2, paths=PATHS)
def test_one_graph_serves_all_heights(world, backend):
    model, unsharded = both(world, context_parallel, Net())
    model.compile(backend=backend, fullgraph=True)
    for step, height in enumerate((67, 64, 70, 81)):
        inputs = {"image": world.data(1, 3, height, 20)}
        torch._dynamo.maybe_mark_dynamic(inputs["image"], 2)
        with one_graph_after(step), logged_gathers() as log:
            check_step(model, unsharded, inputs)
        assert not log, log
