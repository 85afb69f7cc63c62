"""`window` and `documents`, against the whole mask."""

import functools
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing import assert_close

from fused_gather import attention
from fused_gather._collectives.attention import tiles
from tests.attention.test_attention import check, own, total
from tests.support.errors import assert_group_works, assert_says, error_of
from tests.support.gpu_kernels import gpu_branches
from tests.support.models import Tensors
from tests.support.world import on_ranks

PATHS = "staged", "cuda"


def small_tiles():
    return mock.patch.multiple(tiles, _ROWS_ON_CPU=16, _ROWS_ON_GPU=16)


def documents_of(world, batch, size, seed, rate=0.15):
    starts = torch.rand(batch, size, generator=torch.Generator().manual_seed(seed)) < rate
    return starts.cumsum(1).to(world.device)


def check_limits(world, heads, size, window, documents, run=attention, **options):
    """The reference gets their mask."""
    places = torch.arange(total(size), device=world.device)
    is_seen = (places[:, None] - places).abs() < (window or len(places))
    if documents is not None:
        is_seen = is_seen & (documents[:, None, :, None] == documents[:, None, None, :])

    def by_limits(*args, attn_mask, **rest):
        return run(*args, window=window, documents=documents, **rest)

    check(world, heads, size, run=by_limits, attn_mask=is_seen, **options)


@pytest.mark.core
@on_ranks(2, slow=[3], paths=PATHS)
def test_any_window_and_any_documents(world):
    draw = random.Random(0)
    with small_tiles():
        for seed in range(60):
            size, heads = (
                draw.choice([1, 2, 5, 37, 70]),
                draw.choice([(1, 1), (9, 3), (6, 6), (4, 2)]),
            )
            rate = draw.choice([0, 0.03, 0.15, 0.9])
            documents = draw.choice(
                [None, *(documents_of(world, x, size, seed, rate) for x in (1, 2))]
            )
            window = draw.choice([1, 3, 20, 99, *[None] * 3 * (documents is not None)])
            check_limits(world, heads, size, window, documents, is_causal=seed % 3 > 0, value_d=4)


@pytest.mark.core
@on_ranks(2, paths=PATHS)
def test_on_the_branches_of_a_gpu(world):
    with small_tiles(), gpu_branches(world):
        for heads, dtype, window in itertools.product(
            [(5, 1), (6, 2)], (torch.bfloat16, torch.float32), (None, 9)
        ):
            documents = documents_of(world, 2, 70, 1, 0.05)
            check_limits(world, heads, 70, window, documents, is_causal=True, dtype=dtype)


@on_ranks(2, paths=PATHS)
def test_with_a_learned_mask_and_fewer_keys(world):
    query, key = world.data(2, 3, 40, 8), world.data(2, 3, 21, 8, seed=1)
    bias = world.data(2, 1, 40, 21, seed=2).requires_grad_()
    is_near = (torch.arange(40)[:, None] - torch.arange(21)).abs().to(world.device) < 5
    expected = F.scaled_dot_product_attention(
        query, key, key, bias.masked_fill(~is_near, -torch.inf)
    )
    with small_tiles():
        operands = own(world, query, 40), *[own(world, key, 21)] * 2
        actual = attention(*operands, 40, key_size=21, attn_mask=bias, window=5)
        assert_close(actual, own(world, expected, 40))
        grads = [torch.autograd.grad(x.square().sum(), bias)[0] for x in (actual, expected)]
    assert_close(*grads, atol=1e-4, rtol=1e-4)


@on_ranks(2, paths=PATHS)
def test_dropout_has_the_same_mask_in_both_passes(world):
    """The result is linear in the values, so it equals their product with their gradient."""
    query, key, value = (own(world, world.data(1, 3, 40, 8, seed=x), 40) for x in range(3))
    run = functools.partial(attention, query, key, value.requires_grad_(), 40, window=9)
    with small_tiles():
        result = run(dropout_p=0.5)
        assert not torch.allclose(result, run())
        sums = torch.stack(
            [result.sum(), (torch.autograd.grad(result.sum(), value)[0] * value).sum()]
        )
    torch.distributed.all_reduce(sums := sums.detach())
    assert_close(*sums, atol=1e-3, rtol=1e-3)


def cost(world, heads, size, **options):
    """The largest tensor, and the pairs of a query and a key that the kernel was given."""
    query = own(world, world.data(1, heads, size, 8), size).requires_grad_()
    pairs, kernel, made = [], F.scaled_dot_product_attention, Tensors()

    def count(query, key, value, mask, dropout_p, is_causal, **rest):
        pairs.append(query.shape[1:3].numel() * key.size(2) // (2 if is_causal else 1))
        held = 0 if mask is None else mask.untyped_storage().nbytes()
        made.sizes.append(held)  # a mode does not see within an op
        return kernel(query, key, value, mask, dropout_p, is_causal, **rest)

    with mock.patch.object(F, "scaled_dot_product_attention", count), made:
        attention(query, query, query, size, is_causal=True, **options).sum().backward()
    return max(made.sizes), sum(pairs)


@pytest.mark.parametrize("heads", [2, 3])
@on_ranks(2, paths=("staged",))
def test_no_tensor_is_of_length_by_length_and_hidden_blocks_are_skipped(world, heads):
    def in_documents(count):
        return lambda size: {"documents": torch.arange(size)[None] * count // size}

    for options in (lambda _: {}, lambda _: {"window": 300}, in_documents(3), in_documents(200)):
        small, large = (cost(world, heads, size, **options(size))[0] for size in (2048, 4096))
        assert large <= 2 * small + 64, (small, large)
    one, many = (cost(world, heads, 4096, **in_documents(x)(4096))[1] for x in (1, 64))
    assert many < one / 10


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@on_ranks(2, paths=PATHS)
def test_new_documents_and_lengths_take_no_graph(world, backend):
    run = torch.compile(attention, backend=backend, dynamic=True, fullgraph=True)
    before = counters["stats"]["unique_graphs"]
    for size in (37, 50, 23):
        documents = documents_of(world, 2, size, size)
        check_limits(world, (9, 3), size, 11, documents, run, is_causal=True)
    assert counters["stats"]["unique_graphs"] == before + 1


@on_ranks(2, paths=PATHS)
def test_mistakes_are_refused_before_anything_is_sent(world):
    query = own(world, world.data(2, 3, 7, 8), 7)
    numbers = torch.tensor([[0, 0, 1, 1, 1, 2, 2], [0, 1, 1, 0, 2, 2, 2]], device=world.device)
    for options, *words in [
        ({"window": 0}, "window is 0"),
        ({"documents": numbers}, "falls from 1 to 0 at [1, 3]"),
        ({"documents": numbers[:, :4]}, "[2, 4]", "as [2, 7]"),
        ({"documents": numbers.float()}, "float32", "integers"),
        ({"window": 2, "attend": F.scaled_dot_product_attention}, "within attend"),
    ]:
        assert_says(error_of(attention, query, query, query, 7, **options), *words)
    assert_group_works(world)
