"""`attention` against torch's own on the whole tensors."""

import functools
import itertools
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_gather import attention, gather_ragged
from fused_gather._collectives.attention import kernels
from tests.support.compiling import one_graph_after
from tests.support.errors import assert_group_works, assert_says, error_of
from tests.support.pipelines import sent_by
from tests.support.world import chunks, on_ranks

PATHS = "staged", "cuda"


def own(world, tensor, size):
    pieces = tensor.split(size, 2) if isinstance(size, list) else chunks(tensor, world.size, 2)
    return pieces[world.rank].detach().clone(memory_format=torch.contiguous_format)


def total(size):
    return sum(size) if isinstance(size, list) else size


def reference(query, key, value, attn_mask=None, is_causal=False, scale=None):
    key, value = (x.repeat_interleave(query.size(1) // key.size(1), 1) for x in (key, value))
    scores = query @ key.mT * (scale or query.size(3) ** -0.5)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -torch.inf) if is_bool else scores + attn_mask
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    return scores.softmax(-1) @ value


def check(
    world,
    heads,
    size,
    key_size=None,
    mask=None,
    batch=2,
    value_d=8,
    run=attention,
    d=8,
    dtype=torch.float32,
    **options,
):
    """`mask` is a dtype and, for each of the last dims, whether the mask has it in full."""
    splits = size, *[size if key_size is None else key_size] * 2
    shapes = zip((heads[0], heads[1], heads[1]), map(total, splits), (d, d, value_d), strict=True)
    wholes = [world.data(batch, *each, dtype=dtype, seed=i) for i, each in enumerate(shapes)]
    mine = [own(world, x, split).requires_grad_() for x, split in zip(wholes, splits, strict=True)]
    wholes = [each.float().requires_grad_() for each in wholes]
    learned = []
    if mask is not None:
        full = batch, heads[0], total(size), total(splits[1])
        shape = [n if has else 1 for n, has in zip(full[-len(mask[1]) :], mask[1], strict=True)]
        options["attn_mask"] = bias = world.data(*shape, dtype=dtype, seed=7)
        if mask[0] == torch.bool:
            options["attn_mask"] = (bias > 0) | (torch.arange(shape[-1], device=bias.device) == 0)
        elif dtype == torch.float32:
            learned = [bias.requires_grad_()]
    attend = options.get("attend")
    expected = attend(*wholes) if attend else reference(*wholes, **options)
    actual = run(*mine, size, key_size=key_size, **options)
    assert actual.dtype == dtype
    actual = actual.float()
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    grad = world.data(*expected.shape, seed=9)
    wanted = torch.autograd.grad(expected, wholes + learned, grad)
    assert_close(
        [actual, *torch.autograd.grad(actual, mine + learned, own(world, grad, size))],
        [own(world, x, s) for x, s in zip((expected, *wanted[:3]), (size, *splits), strict=True)]
        + list(wanted[3:]),
        atol=tolerance,
        rtol=tolerance,
        check_dtype=dtype == torch.float32,
    )


HEADS = (1, 1), (4, 4), (9, 3), (12, 2), (12, 3), (6, 6)


@pytest.mark.core
@on_ranks(1, 2, 3, 4, paths=PATHS)
def test_any_length_and_any_heads(world):
    for heads, size, is_causal in itertools.product(HEADS, (0, 1, 3, 5, 37), (False, True)):
        check(world, heads, size, is_causal=is_causal)


@pytest.mark.slow
@on_ranks(8, paths=PATHS)
def test_eight_ranks(world):
    for heads, size, is_causal in itertools.product([(12, 2), (9, 3)], (5, 67), (False, True)):
        check(world, heads, size, is_causal=is_causal)


@on_ranks(2, 3, 4)
def test_random_calls(world):
    choose = random.Random(world.size)

    def split():
        ragged = [choose.choice([0, 1, 2, 7]) for _ in range(world.size - 1)] + [3]
        return choose.choice([choose.randrange(1, 20), choose.sample(ragged, world.size)])

    for _ in range(60):
        dims = [choose.random() < 0.6 for _ in range(choose.randrange(2, 5))]
        check(
            world,
            choose.choice(HEADS),
            split(),
            choose.choice([None, split()]),
            choose.choice([None, (torch.bool, dims), (torch.float32, dims)]),
            batch=choose.choice([1, 3]),
            value_d=choose.choice([8, 4]),
            is_causal=choose.random() < 0.5,
            scale=choose.choice([None, 0.7]),
        )


@on_ranks(2, 3, paths=PATHS)
def test_a_kernel_of_the_users(world):
    def attend(query, key, value):
        assert query.size(1) > 0 and query.size(2) == 7
        return reference(query, key, value, is_causal=True).tanh()

    for heads in HEADS:
        check(world, heads, 7, attend=attend)
        check(world, heads, 7, [4] * world.size, attend=attend)


@on_ranks(2, paths=PATHS)
def test_autocast(world):
    wholes = [world.data(2, heads, 9, 8, seed=heads) for heads in (9, 3, 3)]
    with torch.autocast(world.device, torch.bfloat16):
        query, key, value = (own(world, x, 9) for x in wholes)
        actual = attention(query, key, value.bfloat16(), 9, attn_mask=world.data(9, 9))
    assert actual.dtype == torch.bfloat16
    expected = own(world, reference(*wholes, world.data(9, 9)), 9)
    assert_close(actual.float(), expected, atol=0.05, rtol=0.05)


@on_ranks(3, paths=("staged",))
def test_two_collectives_in_each_direction(world):
    for heads, key_size, is_causal in itertools.product(HEADS, (None, 11), (False, True)):
        sent = sent_by(functools.partial(check, world, heads, 20, key_size, is_causal=is_causal))
        assert 2 <= len(sent) <= 4, (heads, sent)


@pytest.mark.parametrize(("is_causal", "limit"), [(False, 1.05), (True, 1.15)])
@on_ranks(2, 3, 4, paths=("staged",))
def test_no_rank_idles(world, is_causal, limit):
    """A kernel computes every score that it is given, but for those that `is_causal` hides."""
    size, scores = 4099, []

    def count(query, key, value, mask, dropout_p, is_causal, **options):
        scores.append(query.size(1) * query.size(2) * key.size(2) / (2 if is_causal else 1))
        return query

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels.F, "scaled_dot_product_attention", count)
        for heads in range(1, 14):
            scores.clear()
            query = own(world, torch.empty(1, heads, size, 1), size)
            attention(query, query[:, :1], query[:, :1], size, is_causal=is_causal)
            share = heads * size**2 / world.size / (2 if is_causal else 1)
            assert 0.9 <= sum(scores) / share <= limit, (heads, sum(scores) / share)


@pytest.mark.parametrize(
    ("heads", "options", "backend"),
    [
        pytest.param((9, 3), {"is_causal": True}, "inductor", marks=pytest.mark.slow),
        pytest.param((4, 2), {"is_causal": True}, "aot_eager", marks=pytest.mark.core),
        pytest.param(
            (3, 3),
            {"mask": (torch.float32, [1] * 4)},
            "aot_eager",
            marks=pytest.mark.slow,
        ),
        pytest.param((3, 1), {"attend": reference}, "aot_eager", marks=pytest.mark.slow),
    ],
)
@on_ranks(2, paths=PATHS)
def test_one_graph(world, heads, options, backend):
    compiled = torch.compile(attention, dynamic=True, fullgraph=True, backend=backend)
    for step, size in enumerate((37, 64, 50, 131)):
        with one_graph_after(step):
            check(
                world, heads, size, batch=1 if backend == "inductor" else 5, run=compiled, **options
            )


@pytest.mark.parametrize(
    "how", ["eager", "checkpoint", pytest.param("compiled", marks=pytest.mark.slow)]
)
@on_ranks(2, paths=PATHS)
def test_dropout(world, how):
    """With equal scores and the identity as its values, the result shows what was kept."""

    def run(query, value, is_causal):
        arguments = query, query, value, 41
        call = functools.partial(attention, dropout_p=0.25, is_causal=is_causal)
        return (
            call(*arguments)
            if how == "eager"
            else checkpoint(call, *arguments, use_reentrant=False)
        )

    run = torch.compile(run, fullgraph=True) if how == "compiled" else run
    for heads, is_causal in [(3, False)] if how == "compiled" else [(3, True), (2, False)]:
        query = own(world, torch.zeros(1, heads, 41, 8, device=world.device), 41)
        value = own(world, torch.eye(41, device=world.device).expand(1, heads, 41, 41), 41)
        result = run(query, value.requires_grad_(), is_causal)
        (grad,) = torch.autograd.grad(result.sum(), value)
        weights = gather_ragged(result.detach(), 2)
        assert_close(grad[..., 0], own(world, weights.sum(2), 41))
        allowed = torch.ones(41, 41, device=world.device)
        allowed = allowed.tril() if is_causal else allowed
        kept = weights != 0
        assert_close(weights, kept * allowed / allowed.sum(1, keepdim=True) / 0.75)
        assert 0.7 < kept.sum() / allowed.sum() / heads < 0.8
        assert not torch.equal(kept[:, 0], kept[:, 1])
        assert not torch.equal(run(query, value, is_causal), result)
        draws = [None] * world.size
        dist.all_gather_object(draws, torch.rand(3, device=world.device).tolist())
        assert draws[0] == draws[1]


@on_ranks(2, paths=PATHS)
def test_mistakes(world):
    x = world.data(2, 4, 3, 8)

    def says(*words, given=(x, x, x, 6), kind=ValueError, **options):
        assert_says(error_of(attention, *given, kind=kind, **options), *words)

    says("[4, 3, 8]", "[batch, heads, positions, d]", given=(x[0], x, x, 6))
    says("[2, 3, 3, 8]", "must divide", given=(x, x[:, :3], x[:, :3], 6))
    says("[2, 2, 3, 8]", "only in their last dim", given=(x, x, x[:, :2], 6))
    says("same batch and d", given=(x, x[..., :4], x, 6))
    says("float64", "one floating-point dtype", given=(x, x, x.double(), 6))
    says("query is [2, 4, 3, 8]", "4 of the positions [4, 4]", given=(x, x, x, 8))
    says("key is [2, 4, 3, 8]", "key_size", key_size=[1, 1])
    says("size is [3, 3, 0]", "each of the 2 ranks", given=(x, x, x, [3, 3, 0]))
    says("size is -6", given=(x, x, x, -6))
    says("tolist()", given=(x, x, x, torch.tensor([3, 3])), kind=TypeError)
    says("[3, 6]", "[2, 4, 6, 6]", "whole sequence", attn_mask=world.data(3, 6))
    says("int64", "bool", attn_mask=world.data(6, 6).long())
    says("dropout_p is 1.5", dropout_p=1.5)
    says("within attend", attend=F.scaled_dot_product_attention, is_causal=True)
    says("attend returned", "[2, 2, 6, 8]", attend=lambda query, key, value: query[0])
    assert_group_works(world)
