import dataclasses
import enum
import functools
import os
import pickle
import random
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed.tensor.debug import CommDebugMode

from fused_gather import gather_batch, gather_samples, gather_unpad
from tests.collectives.test_batch_inputs import Wrapper, nested
from tests.collectives.test_batch_values import (
    ARRAY_DTYPES,
    CONTAINERS,
    SCALARS,
    Prediction,
    assert_same,
    gathered_objects,
    in_order,
    random_array,
)
from tests.support.errors import assert_group_works, assert_says, common_error, error_of
from tests.support.world import DTYPES, on_ranks


def random_sample(world, choose, depth=3, dtypes=DTYPES):
    kind, shape = (
        choose.randrange(3 + 3 * bool(depth)),
        choose.choices(range(3), k=choose.randrange(3)),
    )
    if kind == 0:
        return choose.choice([None, *SCALARS])
    if kind == 1:
        return random_array(choose, choose.choice([*ARRAY_DTYPES, ">i4"]), shape).T
    if kind == 2:
        tensor = world.data(*shape, dtype=choose.choice(dtypes), seed=choose.getrandbits(32))
        return choose.choice([tensor, tensor.cpu()]).t().conj()
    child = functools.partial(random_sample, world, choose, depth - 1, dtypes)
    if kind == 3:
        return [child() for _ in range(choose.randrange(4))]
    return choose.choice(CONTAINERS)(child(), child())


@pytest.mark.core
@on_ranks(3)
def test_random_samples(world):
    choose = random.Random(0)
    for step in range(12):
        counts = choose.choices([0, 1, 5, 40], k=3)
        lists = [[random_sample(world, choose) for _ in range(count)] for count in counts]
        interleave, dst = bool(step % 2), choose.choice([None, None, 1])
        with CommDebugMode() as mode:
            result = gather_samples(lists[world.rank], interleave=interleave, dst=dst)
        assert mode.get_total_counts() == 2
        assert_same(result, in_order(lists, interleave) if dst in (None, world.rank) else None)


@on_ranks(2, paths=("direct", "staged"))
def test_against_all_gather_object_and_accelerate(world):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from accelerate.utils import pad_across_processes

    rank = str(world.rank)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    accelerator, choose = Accelerator(cpu=True), random.Random(world.rank)
    try:
        assert accelerator.num_processes == 2
        for _ in range(5):
            # Pickle cannot load the newer dtypes, and changes numpy's byte order and trailing NULs.
            samples = [random_sample(world, choose, dtypes=DTYPES[:4]) for _ in range(9)]
            samples = pickle.loads(pickle.dumps(samples[: choose.randrange(10)]))
            ours = gather_samples(samples)
            assert_same(ours, in_order(gathered_objects(samples), False))
            assert_same(ours, accelerator.gather_for_metrics(samples, use_gather_object=True))

            ids = world.data(3, choose.randint(1, 5), seed=choose.getrandbits(32))
            batch = {"ids": ids, "more": [ids.sum(), (ids.long(),)]}
            theirs = {**batch, "ids": pad_across_processes(ids, 1, -100)}
            theirs["more"] = [ids.sum(), (pad_across_processes(ids.long(), 1, 7),)]
            ours = gather_batch(batch, pad_value={"ids": -100, "more": 7})
            assert_same(ours, accelerator.gather_for_metrics(theirs))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@on_ranks(2)
def test_samples_stay_whole_and_apart(world):
    images = [{"boxes": world.data(count, 4, seed=i)} for i, count in enumerate([2, 0, 2, 5, 2])]
    result = gather_samples(images[world.rank :: 2], interleave=True)
    assert_same(result, images)
    assert all(x["boxes"].untyped_storage().nbytes() == x["boxes"].nbytes for x in result)
    assert gather_samples([]) == gather_samples(None) == []
    assert_same(
        gather_samples([{}, [], (), Prediction([])] * world.rank), [{}, [], (), Prediction([])]
    )
    # More shapes than a byte can count, and still two collectives.
    many = [world.data(length) for length in range(300)]
    with CommDebugMode() as mode:
        assert_same(gather_samples(many if world.rank else []), many)
    assert mode.get_total_counts() == 2


@on_ranks(2)
def test_unusual_tensors_and_nesting(world):
    full = world.data(7)
    pending = gather_unpad(world.shard(full, 0), 0, 7, async_op=True)
    zero = torch._efficientzerotensor(7, device=world.device)
    result = gather_samples([pending, Wrapper(full, full), zero, full.clone().requires_grad_()])
    assert_same(result, [full, full, torch.zeros_like(full), full] * 2)
    assert not any(x.requires_grad for x in result)
    shared, deep = [1], 0
    for _ in range(128):
        deep = [deep, ""]
    samples = [nested(1, 128), deep, shared, shared]
    assert gather_samples(samples if world.rank else None) == samples


@on_ranks(2)
def test_refusals_are_the_same_error_on_all_ranks(world):
    def says(samples, *parts, kind=ValueError):
        message = common_error(gather_samples, samples if world.rank else [1], kind=kind)
        assert_says(message, *parts)

    x, cycle = world.data(2), []
    cycle += [cycle] * 50
    says({"a": x}, "on rank 1, samples is a dict", "gather_batch", kind=TypeError)
    says([{"n": [1]}, "", {"n": []}, {"n": [0.5, 2**64]}], "samples[3]['n'][1] is an integer of 65")
    says([Prediction(1), Prediction(b"")], "samples[1].left is a bytes", kind=TypeError)
    says([np.array([None])], "samples[0] has numpy's dtype object", kind=TypeError)
    says([x, x.to_sparse()], "samples[1] is not dense")
    says([nested(1, 129)], "128 deep")
    says([cycle], "holds itself")
    with forward_ad.dual_level():
        says([x, forward_ad.make_dual(x, x)], "samples[1] has a tangent", "detach()")
    message = common_error(gather_samples if world.rank else gather_batch, [x])
    assert_says(message, "rank 0: gather_batch", "rank 1: gather_samples")
    assert_group_works(world)


@on_ranks(2)
def test_classes_and_keys_that_have_no_name(world):
    Local, Key = dataclasses.make_dataclass("Local", ["x"]), enum.Enum("Key", "A")
    assert gather_samples([Local({Key.A: world.rank})]) == [Local({Key.A: r}) for r in range(2)]
    samples = [Local(1)] * world.rank
    assert_says(
        common_error(gather_samples, samples, kind=TypeError), "rank 0", "Local", "top level"
    )
    assert gather_samples(samples, dst=1) == (samples or None)
    if world.rank:
        Local.__module__ = "only_here"
        with mock.patch.dict(sys.modules, only_here=types.SimpleNamespace(Local=Local)):
            assert gather_samples(samples) == samples
    else:
        assert_says(error_of(gather_samples, [], kind=TypeError), "only_here:Local", "import")
    assert_group_works(world)
