import collections
import dataclasses
import random

import pytest
import torch
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from fused_gather import gather_batch
from tests.support.errors import assert_group_works, assert_says, common_error, error_of
from tests.support.transports import allocated_bytes
from tests.support.world import DTYPES, assert_same_bytes, on_ranks

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


pytree.register_dataclass(Output)


def batch_of(world, rank, rows):
    def data(*shape, dtype=torch.float32):
        return world.data(*shape, dtype=dtype, seed=rank)

    return {
        "mask": data(rows, 3, dtype=torch.bool),
        "loss": data(dtype=torch.float64),
        "more": [Pair(data(rows, 2, 5).transpose(1, 2), None), (Output(data(2 * rows)),)],
        (1, 2): collections.OrderedDict({7: data(rows, dtype=torch.complex64).conj()}),
    }


def joined(batches):
    def join(*leaves):
        return None if leaves[0] is None else torch.cat([torch.atleast_1d(x) for x in leaves])

    return pytree.tree_map(join, *batches)


def assert_same_batch(actual, expected):
    assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
    for ours, theirs in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
        assert ours is None if theirs is None else assert_same_bytes(ours, theirs) is None


def padded(tensors, value):
    widths = [max(lengths) for lengths in zip(*(x.shape[1:] for x in tensors), strict=True)]
    results = [x.new_full((len(x), *widths), value) for x in tensors]
    for result, x in zip(results, tensors, strict=True):
        result[tuple(map(slice, x.shape))] = x
    return torch.cat(results)


@pytest.mark.core
@pytest.mark.parametrize("idle", [None, 0, 2])
@on_ranks(3)
def test_a_nested_batch(world, idle):
    batches = [None if r == idle else batch_of(world, r, 2 * r + 1) for r in range(3)]
    expected = joined([batch for batch in batches if batch is not None])
    with CommDebugMode() as mode:
        assert_same_batch(gather_batch(batches[world.rank]), expected)
    assert mode.get_total_counts() == 2
    for dst in range(3):
        result = gather_batch(batches[world.rank], dst=dst)
        assert_same_batch(result, expected if world.rank == dst else None)


@on_ranks(2)
def test_nothing_at_all(world):
    assert gather_batch(None) is None
    assert gather_batch({}) == {}
    empty = [torch.tensor([]), world.data(0, 4, dtype=torch.int32)]
    assert_same_bytes(gather_batch(empty[world.rank]), empty[1])


@on_ranks(2)
def test_an_empty_leaf_of_any_kind(world):
    full = world.data(3, 4, dtype=torch.int16)
    for empty in (None, torch.tensor([]), world.data(0, 9, 9), world.data(2, 0)):
        assert_same_bytes(gather_batch([[empty], [full]][world.rank])[0], full)
    # But these are two sequences of no tokens.
    leaves = [full[:2, :0], full]
    assert_same_bytes(gather_batch(leaves[world.rank], pad_value=-1), padded(leaves, -1))


@on_ranks(2)
def test_keys_in_another_order(world):
    a, b = world.data(4), world.data(4, seed=1)
    batch = [{"a": a[:2], "b": b[:2]}, {"b": b[2:], "a": a[2:]}][world.rank]
    result = gather_batch(batch)
    assert list(result) == list(batch)
    assert_close(result, {"a": a, "b": b})


@on_ranks(3)
def test_random_padded_batches(world):
    choose = random.Random(0)
    for _ in range(25):
        kinds = [(choose.choice(DTYPES), choose.randint(1, 4)) for _ in range(choose.randint(1, 5))]
        leaves = [
            [
                world.data(*choose.choices(range(1, 5), k=ndim), dtype=dtype, seed=r)
                for r in range(3)
            ]
            for dtype, ndim in kinds
        ]
        result = gather_batch([each[world.rank] for each in leaves], pad_value=1)
        assert_same_batch(result, [padded(each, 1) for each in leaves])


@on_ranks(2)
def test_long_descriptions(world):
    full = {f"a key of some length, {i}": world.data(2, seed=i) for i in range(300)}
    with CommDebugMode() as mode:
        assert_same_batch(gather_batch(full if world.rank else None), full)
    assert mode.get_total_counts() == 3


@pytest.mark.core
@on_ranks(3)
def test_gradients(world):
    def leaves(rank):
        shape = (3, 2) if rank else (1, 4)
        return [world.data(*each, seed=rank).requires_grad_() for each in (shape, ())]

    def loss(rows, scalars, rank):
        return (rows * world.data(4, 4, seed=rank)).sum() + scalars.prod() * (rank + 1)

    first, last = leaves(0), leaves(2)
    whole = padded([first[0], last[0]], 5), torch.stack([first[1], last[1]])
    sum(loss(*whole, rank) for rank in range(3)).backward()
    mine = None if world.rank == 1 else leaves(world.rank)
    loss(*gather_batch(mine, pad_value=5), world.rank).backward()
    if mine is not None:
        assert_close([x.grad for x in mine], [x.grad for x in (last if world.rank else first)])


@on_ranks(3)
def test_the_largest_leaf_travels_alone(world):
    wide = world.data(5, 1 << 16, dtype=torch.complex64)
    whole = {"large": wide.conj(), "as large": wide[:, 1:], "small": world.data(5)}
    mine = {key: x.split([1, 0, 4])[world.rank] for key, x in whole.items()}
    with CommDebugMode() as mode:
        assert_same_batch(gather_batch(None if world.rank == 1 else mine), whole)
    assert mode.get_total_counts() == 3
    result = gather_batch(mine, dst=1)
    assert_same_batch(result, whole if world.rank == 1 else None)
    x = world.data(world.rank, 1 << 18).requires_grad_()
    gather_batch(x).sum().backward()
    assert_close(x.grad, torch.full_like(x, 3))


@on_ranks(2)
def test_only_dst_allocates_the_result(world):
    leaf = world.data([1 << 18, 4][world.rank])
    allocated = allocated_bytes(lambda: gather_batch(leaf, dst=0))
    assert (allocated < 1 << 16) == (world.rank == 1)


@on_ranks(2)
def test_mistakes_are_the_same_error_on_all_ranks(world):
    def says(batches, *parts, options=({}, {}), kind=ValueError):
        message = common_error(gather_batch, batches[world.rank], kind=kind, **options[world.rank])
        assert_says(message, *parts)
        assert_group_works(world)

    x, wide = world.data(2, 3), world.data(2, 4)
    says([{"a": [x]}, {"a": [wide]}], "batch['a'][0]", "float32[2, 3]", "[2, 4]", "pad_value")
    says([Pair(x, x), Pair(x, x.double())], "batch.right", "rank 1: ", "float64", "same dtype")
    says([x, x[0]], "[2, 3]", "[3]", "number of dims")
    says([{"a": x}, {"b": x}], "differ in structure", "dict('a': *)", "dict('b': *)")
    says([[x], (x,)], "list(*)", "tuple(*)")
    says([[x], [b"text"]], "on rank 1, batch[0] is a bytes", "convert it", kind=TypeError)
    says([x, x.to_sparse()], "on rank 1, batch is not dense")
    says([x, x], "dst=0", "dst=1", options=({"dst": 0}, {"dst": 1}))
    says([x, x], "dst is 2", "0 to 1", options=({}, {"dst": 2}))
    says([x, x], "pad_value=None", "pad_value=0", options=({}, {"pad_value": 0}))
    says([x.bool(), wide.bool()], "cannot hold pad_value=-100", options=[{"pad_value": -100}] * 2)


@on_ranks(2)
def test_containers_that_an_idle_rank_cannot_look_up(world):
    x = world.data(2)
    Local = collections.namedtuple("Local", "value")
    assert_same_bytes(gather_batch(Local(x) if world.rank else None).value, x)
    if world.rank:
        assert_same_bytes(gather_batch({frozenset(): x})[frozenset()], x)
    else:
        assert_says(error_of(gather_batch, None, kind=TypeError), "frozenset", "same containers")
    assert_group_works(world)
