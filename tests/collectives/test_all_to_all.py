"""The values, gradients and errors of all_to_all_unpad and all_to_all_ragged."""

import itertools
import random

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing import assert_close

from fused_gather import all_to_all_ragged, all_to_all_unpad
from tests.support.errors import assert_group_works, assert_says, common_error, error_of, tell_peers
from tests.support.transports import allocated_bytes, profiled_names
from tests.support.world import DTYPES, assert_same_bytes, on_ranks, token_exchange


def check_unpad(world, full, gather_dim, scatter_dim):
    strided = world.shard(full, gather_dim)
    for shard in (strided, strided.contiguous()):
        result = all_to_all_unpad(shard, gather_dim, full.size(gather_dim), scatter_dim)
        assert_same_bytes(result, world.shard(full, scatter_dim))
        assert result.is_contiguous() and not result._is_view()
        assert result.numel() == 0 or not torch._C._is_alias_of(result, shard)


def check_tokens(world, counts, *shape, dim=0, dtype=torch.float32):
    sent, expected, send_sizes, recv_sizes = token_exchange(world, counts, shape, dim, dtype)
    assert_same_bytes(all_to_all_ragged(sent, dim, dim, send_sizes, recv_sizes), expected)
    result, sizes = all_to_all_ragged(sent, dim, dim, send_sizes, return_sizes=True)
    assert_same_bytes(result, expected)
    assert sizes == recv_sizes
    assert_same_bytes(all_to_all_ragged(result, dim, dim, sizes, send_sizes), sent)


@pytest.mark.core
@on_ranks(1, 2, 3, 4)
def test_every_pair_of_dims(world):
    for shape, dims in itertools.product(
        [(7, 5, 3), (8, 4, 12), (1, 2, 9), (0, 3, 2), (1, 1, 1)],
        itertools.product(range(3), range(-3, 0)),
    ):
        check_unpad(world, world.data(*shape), *dims)


@on_ranks(3)
def test_every_dtype_and_lazy_inputs(world):
    for dtype in DTYPES:
        check_unpad(world, world.data(2, 7, 5, 3, dtype=dtype), 1, 2)
    full = world.data(4, 7, 8, dtype=torch.complex64)
    for view in (full.permute(2, 0, 1), full[:, ::2], full[:1].expand(5, 7, 8), full.conj().imag):
        check_unpad(world, view, 2, 0)
    check_unpad(world, full.conj(), 0, 1)


@on_ranks(2, 3)
def test_random_shapes_and_sizes(world):
    generator = random.Random(0)
    for seed in range(80):
        shape = generator.choices([0, 1, 2, 3, 5, 17, 33], k=generator.randint(2, 4))
        gather_dim, scatter_dim = generator.sample(range(len(shape)), 2)
        dtype = generator.choice(DTYPES)
        check_unpad(world, world.data(*shape, dtype=dtype, seed=seed), gather_dim, scatter_dim)

        send, recv = (generator.choices([0, 1, 4, 21], k=world.size) for _ in range(2))
        shape[scatter_dim], shape[gather_dim] = sum(send), sum(recv)
        full = world.data(*shape, dtype=dtype, seed=seed)
        shard = full.split(recv, gather_dim)[world.rank]
        for given in (recv, None):
            result = all_to_all_ragged(shard, gather_dim, scatter_dim, send, given)
            assert_same_bytes(result, full.split(send, scatter_dim)[world.rank])

        counts = [generator.choices([0, 0, 1, 9], k=world.size) for _ in range(world.size)]
        check_tokens(world, counts, *shape[:2], dim=seed % 2, dtype=dtype)


@on_ranks(2, 3)
def test_pieces_larger_than_a_shared_slot(world):
    check_unpad(world, world.data(2, 1001, 7, 65, dtype=torch.bfloat16), 1, 2)
    check_unpad(world, world.data(3, 2047, 5, 1001, dtype=torch.uint8), 2, 1)  # streams
    for busy in itertools.product(range(world.size), repeat=2):
        # One piece takes many steps, and ranks that have no part in it must keep in step.
        counts = [[3001 if (q, r) == busy else q for r in range(3)] for q in range(3)]
        check_tokens(world, [row[: world.size] for row in counts[: world.size]], 0, 67)


@pytest.mark.core
@on_ranks(3)
def test_gradients(world):
    full, weight = world.data(2, 7, 2).requires_grad_(), world.data(2, 7, 2, seed=1)
    (first,) = torch.autograd.grad((full.sin() * weight).sum(), full, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), full)
    for (a, b), async_op in itertools.product([(1, 2), (2, 1), (0, 1), (1, 1)], (False, True)):
        shard = world.shard(full, a).detach().requires_grad_()
        moved = all_to_all_unpad(shard, a, full.size(a), b, async_op=async_op)
        loss = (moved.sin() * world.shard(weight, b)).sum()
        (actual,) = torch.autograd.grad(loss, shard, create_graph=True)
        assert_close(actual, world.shard(first, a))
        assert_close(torch.autograd.grad(actual.square().sum(), shard)[0], world.shard(second, a))

    sent, received, sizes, _ = token_exchange(world, [[2, 0, 1], [0, 0, 0], [3, 0, 4]], (0, 3))
    result = all_to_all_ragged(sent.requires_grad_(), 0, 0, sizes)
    assert_close(torch.autograd.grad(result, sent, received)[0], sent)


@on_ranks(3)
def test_async_results_wait_on_first_use(world):
    full = world.data(2, 7, 5)
    sent, received, sizes, _ = token_exchange(world, [[2, 0, 1], [1, 0, 5], [3, 0, 4]], (0, 3))
    moved = all_to_all_unpad(world.shard(full, 1), 1, 7, 2, async_op=True)
    routed = all_to_all_ragged(sent, 0, 0, sizes, async_op=True)
    assert type(moved) is type(routed) is AsyncCollectiveTensor
    assert_same_bytes(routed * 1, received)
    assert_same_bytes(moved * 1, world.shard(full, 2))


@on_ranks(2, paths=("staged", "cuda"))
def test_a_copy_is_skipped_where_the_layout_allows(world):
    full = world.data(7, 5, 3)
    for dims, copies in [((1, 2), ["pack", "unpack"]), ((0, 1), ["pack"]), ((1, 0), ["unpack"])]:
        arguments = world.shard(full, dims[0]).contiguous(), dims[0], full.size(dims[0]), dims[1]
        names = profiled_names(lambda: all_to_all_unpad(*arguments))  # noqa: B023
        assert [name.split("::")[1] for name in names if name.endswith("pack")] == copies


@on_ranks(2)
def test_nothing_is_allocated_for_padding(world):
    full = world.data(2, 1025, 3, 64)
    shard, result = world.shard(full, 1).contiguous(), world.shard(full, 2)
    all_to_all_unpad(shard, 1, 1025, 2)
    expected = result.nbytes if world.path == "direct" else shard.nbytes + 2 * result.nbytes
    assert 0 <= allocated_bytes(lambda: all_to_all_unpad(shard, 1, 1025, 2)) - expected < 2048


@on_ranks(2)
def test_bad_arguments(world):
    x = world.data(4, 3)
    for call, expected in [
        (lambda: all_to_all_unpad(x, 2, 8, 1), "dim 2 is out of range for shape [4, 3]"),
        (lambda: all_to_all_unpad(x, 0, 8, -3), "dim -3 is out of range for shape [4, 3]"),
        (lambda: all_to_all_unpad(x[0, 0], 0, 2, 0), "a 0-d tensor has no dim 0"),
        (lambda: all_to_all_unpad(x, 0, -1, 1), "size is -1"),
        (lambda: all_to_all_unpad(x, 0, 2**64, 1), "overflows"),
        (
            lambda: all_to_all_unpad(x, 0, 4, 1),
            "gives it 2; for other splits use all_to_all_ragged",
        ),
        (lambda: all_to_all_unpad(x.to_sparse(), 0, 8, 1), "expected a dense tensor"),
        (lambda: all_to_all_ragged(x, 0, 0, []), "send_sizes is empty"),
        (lambda: all_to_all_ragged(x, 0, 0, [4]), "send_sizes has 1 entries, but the group has 2"),
        (lambda: all_to_all_ragged(x, 0, 0, [5, -1]), "send_sizes[1] is -1"),
        (lambda: all_to_all_ragged(x, 0, 0, [1, 1]), "send_sizes add up to 2, but the full tensor"),
        (lambda: all_to_all_ragged(x, 0, 0, [2, 2], [2]), "recv_sizes has 1 entries"),
        (lambda: all_to_all_ragged(x, 0, 0, [2, 2], [3, 3]), "sends itself 2 rows, but recv_sizes"),
        (lambda: all_to_all_ragged(x, 0, 1, [2, 1], [3, 3]), "but recv_sizes gives it 3"),
    ]:
        assert_says(error_of(call), expected)
    assert_says(error_of(all_to_all_ragged, x, 0, 0, x[0], kind=TypeError), "tolist()")
    assert_group_works(world)


@on_ranks(2)
def test_ranks_that_disagree_all_raise_the_same_error(world):
    x, odd = world.data(4, 3), world.rank == 1
    message = common_error(all_to_all_ragged, x.double() if odd else x, 0, 0, [2, 2])
    assert_says(message, "rank 0: all-to-all of", "float32[4, 3]", "float64[4, 3]")
    message = common_error(all_to_all_ragged, x, 0, 1, [1, 2] if odd else [2, 1])
    assert_says(message, "send_sizes [2, 1]", "send_sizes [1, 2]", "the same send_sizes")
    assert_group_works(world)

    tell_peers(world)
    message = common_error(all_to_all_ragged, x, 0, 0, [2, 2], [3, 2] if odd else [2, 2])
    assert_says(message, "recv_sizes [3, 2]", "rank q's send_sizes[r] must equal")
    message = common_error(all_to_all_unpad, x[:3] if odd else x, 0, 7 if odd else 8, 1)
    assert_says(message, "to size 8", "to size 7")
    assert_group_works(world)
