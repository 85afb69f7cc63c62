"""The branches that only GPUs take, beside the unsharded result. CPU ranks use references."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_gather import attention
from fused_gather._torch import names
from tests.attention.test_attention import check
from tests.models.families import (
    Block,
    assert_equal_on_all_ranks,
    both,
    check_step,
    each_call,
    plan_for,
    text,
    tiny,
)
from tests.support import gpu_kernels
from tests.support.gpu_kernels import calls, gpu_branches
from tests.support.models import whole
from tests.support.world import on_ranks

PATHS = "staged", "cuda"
HALF_AND_SINGLE = torch.bfloat16, torch.float32


@on_ranks(1, paths=("cuda",))
def test_the_references_are_the_kernels(world):
    query, key, value = [world.data(2, 4, n, 16, dtype=torch.bfloat16, seed=n) for n in (5, 9, 9)]
    grouped, turned = (
        (query, key[:, :2], -key[:, 2:]),
        [x.transpose(1, 2) for x in (query, key, -value)],
    )
    pairs = [
        [
            run(*grouped, 0.0, True, scale=0.3)[0]
            for run in (names.flash_attention, gpu_kernels.flash)
        ]
    ]
    for mask_type in (0, 1, 2):
        runs = names.efficient_attention, gpu_kernels.efficient
        pairs.append([run(*turned, *[None] * 5, 0.0, mask_type, True)[0] for run in runs])
    for pair in pairs:
        assert_close(*pair, atol=0.03, rtol=0.03)


@pytest.mark.core
@on_ranks(2, 3, paths=PATHS)
def test_late_causal_queries(world):
    widths = (8, 8), (12, 12), (16, 4)
    with gpu_branches(world):
        for heads, (d, value_d), dtype in itertools.product(
            [(5, 1), (5, 5)], widths, HALF_AND_SINGLE
        ):
            for size, scale in [(37, None), (5, 0.3)]:
                options = {"d": d, "value_d": value_d, "dtype": dtype, "scale": scale}
                check(world, heads, size, is_causal=True, **options)
    assert world.device == "cuda" or min(calls["flash"], calls["efficient"]) > 0, calls


@pytest.mark.core
@on_ranks(2, 3, paths=PATHS)
def test_masks_that_are_cut_at_any_address(world):
    shapes = [1, 1, 1, 1], [0, 1, 1], [1, 0, 0, 1], [1, 1, 0]
    with gpu_branches(world):
        for dims, dtype, is_causal in itertools.product(shapes, HALF_AND_SINGLE, (False, True)):
            for heads, kind in itertools.product([(5, 1), (6, 2)], (torch.bool, dtype)):
                check(world, heads, 37, mask=(kind, dims), dtype=dtype, is_causal=is_causal)
    assert world.device == "cuda" or calls["masked"] > 0


@pytest.mark.slow
@on_ranks(2, paths=("staged",))
def test_keys_that_are_padded_for_a_learned_mask(world):
    compiled = torch.compile(attention, dynamic=True, fullgraph=True, backend="aot_eager")
    with gpu_branches(world):
        for size in (37, 48):
            check(world, (3, 3), size, mask=(torch.float32, [1] * 4), batch=5, run=compiled)
    assert calls["masked"] > 0


@each_call
@on_ranks(2, paths=PATHS)
def test_a_model_with_odd_heads(world, call):
    base = tiny("llama", (3, 1), num_hidden_layers=1, initializer_range=0.05)
    for dtype, tolerance in [(torch.float32, 1e-3), (torch.bfloat16, 0.05)]:
        models = both(world, call, base.to(dtype))
        with gpu_branches(world):
            check_step(*models, text(2, 13, world.device), tolerance)
        assert world.device == "cuda" or calls["flash" if dtype == torch.bfloat16 else "efficient"]


class Dropping(nn.Sequential):
    def __init__(self, how):
        super().__init__(Block())
        self.how = how

    def drop(self, x):
        ones = x * 0 + 1
        if self.how == "in place":
            return F.dropout(ones, 0.25, inplace=True) * x
        return torch.native_dropout(ones, 0.25, True)[0] * x

    def forward(self, x):
        x = super().forward(x) * 0 + x
        return (
            checkpoint(self.drop, x, use_reentrant=False) if self.how == "again" else self.drop(x)
        )


@pytest.mark.core
@each_call
@pytest.mark.parametrize("how", ["fused", "in place", "again"])
@on_ranks(2, paths=PATHS)
def test_each_rank_draws_the_mask_of_its_own_shard(world, call, how):
    model, _ = both(world, call, Dropping(how), *plan_for(call))
    x, masks = torch.ones(8, 41, 4, device=world.device, requires_grad=True), []
    with gpu_branches(world):
        for _ in range(2):
            result = whole(model(x))
            assert_close(torch.autograd.grad(result.sum(), x)[0], result)
            masks.append(result != 0)
            assert_close(result, masks[-1] / 0.75)
            assert_equal_on_all_ranks(torch.rand(3, device=world.device))
    assert all(0.7 < half.float().mean() < 0.8 for half in masks[0].chunk(2, 1))
    assert not torch.equal(masks[0][:, :20], masks[0][:, 21:]) and not torch.equal(*masks)
