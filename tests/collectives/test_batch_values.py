"""gather_batch of what an evaluation loop holds beside tensors."""

import collections
import dataclasses
import itertools
import random
import types
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.data import DistributedSampler

from fused_gather import gather_batch
from fused_gather._evaluation import moving
from tests.collectives.test_batch import Pair, padded
from tests.support.errors import assert_group_works, assert_says, common_error
from tests.support.world import DTYPES, assert_same_bytes, on_ranks

TEXTS = ["", "\0", "a\0\0b", "plain", "é", "猫", "🙂", "\ud83d", "\ude42", "\ud83d\ude42", "\r\n"]
NUMBERS = [True, False, 0, -(2**63), 2**63 - 1, 0.1, -0.0, float("nan"), float("inf"), 1 - 2j]
SCALARS = [*TEXTS, *NUMBERS, np.float32(0.1), np.uint64(2**64 - 1), np.bool_(1), np.str_("a\0")]
ARRAY_DTYPES = ["?", "i1", "u2", "i8", "u8", "f2", "f4", "f8", "c8"]


@dataclasses.dataclass(frozen=True, slots=True)
class Prediction:
    left: object
    right: object = None


@dataclasses.dataclass
class Registered:
    logits: object
    loss: object = None


pytree.register_dataclass(Registered)


class Keywords(dict):
    def __init__(self, left, right=None):
        super().__init__(left=left, right=right)


# Each takes two children.
CONTAINERS = [
    Pair,
    Prediction,
    Keywords,
    lambda a, b: (a, b),
    lambda a, b: {"a": a, (1, 2): b},
    lambda a, b: {"\0\ud83d\ude42": a, np.int64(3): b},
    lambda a, b: collections.UserDict({3: a, None: b}),
    lambda a, b: collections.defaultdict(list, a=a, b=b),
]


def assert_same(actual, expected):
    """In every type and bit."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert_same_bytes(actual, expected)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes() and actual.flags.writeable
    elif isinstance(expected, collections.abc.Mapping):
        assert_same(list(actual.items()), list(expected.items()))
    elif dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            assert_same(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
    else:
        assert repr(actual) == repr(expected)


def gathered_objects(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def in_order(lists, interleave):
    if not interleave:
        return [item for each in lists for item in each]
    turns = range(max(map(len, lists)))
    return [each[turn] for turn in turns for each in lists if turn < len(each)]


def random_array(choose, dtype, shape):
    return np.asarray(np.random.default_rng(choose.getrandbits(32)).random(shape) * 100, dtype)


def random_leaf(world, shared, own, interleave):
    """This rank's leaf, and all ranks' joined by way of all_gather_object."""
    kind, rows, width = shared.randrange(4), own.randrange(4), shared.randint(1, 3)
    if kind == 0:
        leaf = own.choice(SCALARS)
        return leaf, gathered_objects(leaf)
    if kind == 1:
        leaf = own.choices(shared.choice([TEXTS, TEXTS[3:], NUMBERS, SCALARS]), k=rows)
        return leaf, in_order(gathered_objects(leaf), interleave)
    rows += world.rank == 1
    if kind == 2:
        leaf = random_array(own, shared.choice(ARRAY_DTYPES), (rows, width))[::-1]
        return leaf, np.stack(in_order(gathered_objects(leaf), interleave))
    dtype = shared.choice(DTYPES)
    leaf = world.data(rows, width, dtype=dtype, seed=own.getrandbits(32))
    whole = torch.stack(in_order(gathered_objects(leaf.cpu().view(torch.uint8)), interleave))
    return leaf, whole.view(dtype).to(world.device)


@pytest.mark.core
@on_ranks(3)
def test_random_batches_against_all_gather_object(world):
    shared, own = random.Random(0), random.Random(world.rank + 1)

    def tree(depth, interleave):
        if shared.random() * 3 > depth:
            return random_leaf(world, shared, own, interleave)
        children = zip(tree(depth - 1, interleave), tree(depth - 1, interleave), strict=True)
        return tuple(itertools.starmap(shared.choice(CONTAINERS), children))

    for step in range(30):
        interleave, dst = bool(step % 2), shared.choice([None, None, 2])
        batch, expected = tree(3, interleave)
        result = gather_batch(batch, interleave=interleave, dst=dst)
        assert_same(result, expected if dst in (None, world.rank) else None)


@on_ranks(2)
def test_a_rank_with_nothing_rebuilds_each_container(world):
    for container in CONTAINERS:
        batch = container(np.arange(3), TEXTS)
        with CommDebugMode() as mode:
            assert_same(gather_batch(batch if world.rank else None), batch)
        assert mode.get_total_counts() == 2
    for nothing in (None, [], torch.empty(0), np.zeros((0, 5))):
        batch = {"text": ["a"], "array": np.ones((1, 2), "i4"), "tensor": torch.ones(1)}
        assert_same(gather_batch(batch if world.rank else dict.fromkeys(batch, nothing)), batch)
    assert_same(gather_batch({"a": [], "b": [None]}), {"a": [], "b": [None]})


@on_ranks(2)
def test_other_containers_and_arrays(world):
    @dataclasses.dataclass
    class Local:
        values: list
        count: int = dataclasses.field(init=False)

        def __post_init__(self):
            self.values, self.count = [2 * x for x in self.values], len(self.values)

    assert vars(gather_batch(Local([1] * world.rank))) == {"values": [2], "count": [0, 1]}
    assert_same(gather_batch(types.MappingProxyType({1: 2})), types.MappingProxyType({1: [2, 2]}))
    assert_same(gather_batch(Prediction(1, "a" if world.rank else None)), Prediction([1, 1], ["a"]))
    assert_same(gather_batch(np.array(world.rank)), np.arange(2))
    assert_same(gather_batch(np.broadcast_to(np.array(3, ">i4"), (2,))), np.full(4, 3, "i4"))


@on_ranks(2, paths=("direct", "cuda"))
def test_transformers_containers(world):
    from transformers import BatchEncoding
    from transformers.modeling_outputs import CausalLMOutput

    ids = [world.data(2 - rank, 3 + rank, dtype=torch.int64) for rank in range(2)]
    mine = BatchEncoding({"input_ids": ids[world.rank], "labels": ids[world.rank]})
    result = gather_batch(mine, pad_value={"input_ids": 0, "labels": -100})
    assert_same(result, BatchEncoding({"input_ids": padded(ids, 0), "labels": padded(ids, -100)}))
    # Rank 0 has never made one, so it has not registered the class either.
    output = gather_batch(CausalLMOutput(logits=ids[0]) if world.rank else None)
    assert_same(output, CausalLMOutput(logits=ids[0]))


@on_ranks(2)
def test_a_pad_value_for_each_leaf(world):
    xs = [world.data(2, 3, 1), world.data(1, 2, 4, seed=1)]
    x, array = xs[world.rank], xs[world.rank].cpu().numpy()
    batch = {"a": Prediction(x, array), "b": [x, x.bool()], "c": (x, x), "d": ["text"]}
    expected = {
        "a": Prediction(padded(xs, -100), padded(xs, -0.0).cpu().numpy()),
        "b": [padded(xs, 0), padded([each.bool() for each in xs], True)],
        "c": (padded(xs, 7), padded(xs, 7)),
        "d": ["text", "text"],
    }
    fields = [Prediction(-100, -0.0), {"right": -0.0, "left": -100}][world.rank]
    assert_same(gather_batch(batch, pad_value={"a": fields, "b": [0, True], "c": 7}), expected)


@on_ranks(2, 3)
def test_interleaving_undoes_a_distributed_sampler(world):
    full, weight = world.data(5, 2), world.data(5, 2, seed=1)
    dealt = list(DistributedSampler(range(5), shuffle=False))
    x = full[dealt].requires_grad_()
    result = gather_batch({"x": x, "index": dealt}, interleave=True)
    assert result["index"] == [0, 1, 2, 3, 4, 0]
    assert_same_bytes(result["x"][:5], full)
    (result["x"][:5] * weight).sum().backward()
    expected = torch.cat([weight, 0 * weight[:1]])[world.rank :: world.size]
    assert_close(x.grad, world.size * expected)
    for dtype in DTYPES:
        full = world.data(7, 2, dtype=dtype)
        assert_same_bytes(gather_batch(full[world.rank :: world.size], interleave=True), full)


@on_ranks(2)
def test_refusals_are_the_same_error_on_all_ranks(world):
    def says(first, second, *parts, kind=ValueError, **options):
        message = common_error(gather_batch, second if world.rank else first, kind=kind, **options)
        assert_says(message, *parts)

    class Named(dict):
        def __init__(self, name, items):
            super().__init__(items)

    x, wide = world.data(2, 3), world.data(2, 4)
    says(None, {"n": [1, 2**63]}, "rank 1, batch['n'][1] is an integer of 64 bits", "string")
    says(None, Prediction(-(2**63) - 1), "batch.left is an integer")
    says(None, [np.array([{}])], "batch[0] has numpy's dtype object", "tolist()", kind=TypeError)
    says(None, np.ma.array([1]), "batch is a MaskedArray", kind=TypeError)
    says(None, {"s": {1}}, "batch['s'] is a set", "convert it", kind=TypeError)
    says(None, {"s": ["a", None]}, "batch['s'] has None at index 1", kind=TypeError)
    says(None, [Named("", {1: x})], "batch[0] cannot be rebuilt: a Named", "dict()", kind=TypeError)
    says(x, x.cpu().numpy(), "numpy float32[2, 3]", "kind of leaf")
    says(x[0], [1.0], "Python values")
    says([{"a": x}], [{"a": x}] * 2, "differ in structure", "gather_samples")
    says(Registered(x), Registered(x, x), "leaves out a field that is None", "empty tensor")
    assert_same(gather_batch(Registered(x, x[: 2 * world.rank])), Registered(x.repeat(2, 1), x))
    says({"a": x}, {"a": x}, "pad_value['b'] matches no leaf", "batch['a']", pad_value={"b": 0})
    says([x, x], [x, wide], "cannot join batch[1]", "pad_value", pad_value=[0, None])
    says([x], [x], "pad_value[0] is 'a'", kind=TypeError, pad_value=["a"])
    says([x], [x], "pad_value[0]=0", "pad_value[0]=1", pad_value=[world.rank])
    says(x, x, "interleave=False", "interleave=True", interleave=bool(world.rank))
    says(x, x, "interleave is 'no'", kind=TypeError, interleave="no")
    assert_group_works(world)


@pytest.mark.parametrize("dst", [None, 1])
@on_ranks(3, paths=("staged",))
def test_host_leaves_that_travel_on_another_device(world, dst):
    """As on a group that serves only CUDA. Rank 0 has no rows, and "large" travels alone."""

    def batch_of(rank):
        large = world.data(rank, 1 << 18, dtype=torch.float64, seed=rank)
        return {"ids": torch.full((rank, 3), rank, dtype=torch.int8), "large": large}

    whole = {key: torch.cat([batch_of(rank)[key] for rank in range(3)]) for key in batch_of(0)}
    with mock.patch.object(moving, "device_of", return_value=torch.device("cpu", 0)):
        for keys in (["ids"], ["ids", "large"]):
            result = gather_batch([batch_of(world.rank)[key] for key in keys], dst=dst)
            assert_close(
                result, [whole[key] for key in keys] if dst in (None, world.rank) else None
            )
