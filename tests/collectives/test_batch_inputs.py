"""Inputs that cannot be read as plain memory, or recursed into, or that lie on another GPU."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from fused_gather import gather_batch, gather_unpad
from fused_gather._evaluation.peers import Peers
from tests.support.errors import assert_group_works, assert_says, common_error
from tests.support.world import assert_same_bytes, on_ranks


class Wrapper(torch.Tensor):
    """It has no memory of its own. With `inner=None` it supports no op."""

    @staticmethod
    def __new__(cls, like, inner):
        wrapper = cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*pytree.tree_map_only(cls, lambda x: x.inner, args), **(kwargs or {}))


def nested(leaf, depth):
    for level in range(depth):
        leaf = {"a": leaf} if level % 2 else [leaf]
    return leaf


@pytest.mark.core
@on_ranks(2)
def test_tensors_with_no_memory_of_their_own(world):
    full = world.data(7, 3)
    pending = gather_unpad(world.shard(full, 0), 0, 7, async_op=True)
    zero = torch._efficientzerotensor((8, 3), device=world.device)
    result = gather_batch([pending, Wrapper(full, full), zero[1:]])
    for actual, expected in zip(result, [full, full, torch.zeros_like(full)], strict=True):
        assert type(actual) is torch.Tensor
        assert_same_bytes(actual, expected.repeat(2, 1))


@on_ranks(2)
def test_the_gradient_of_an_async_result(world):
    shard = world.shard(world.data(7), 0).requires_grad_()
    gather_batch(gather_unpad(shard, 0, 7, async_op=True)).sum().backward()
    assert_close(shard.grad, torch.full_like(shard, 4))


@on_ranks(2)
def test_tensors_with_no_values(world):
    x, freed = world.data(2), world.data(2)
    freed.untyped_storage().resize_(0)
    for leaf, kind, part in [
        (Wrapper(x, None), TypeError, "is a Wrapper"),
        (FakeTensorMode().from_tensor(x), TypeError, "is a FakeTensor"),
        (freed, ValueError, "has had its storage freed"),
    ]:
        message = common_error(gather_batch, [leaf if world.rank else x], kind=kind)
        assert_says(message, f"on rank 1, batch[0] {part}")
    assert_group_works(world)


@on_ranks(2)
def test_nesting(world):
    x = world.data(2)
    assert_close(gather_batch(nested(x, 128) if world.rank else None), nested(x, 128))
    cycle = []
    cycle += [cycle, cycle]
    for deep in (nested(x, 129), nested(x, 5000), cycle):
        assert_says(common_error(gather_batch, deep if world.rank else None), "rank 1", "128 deep")
    assert_group_works(world)


@on_ranks(2, paths=("staged",))
def test_the_gpu_of_a_rank_with_no_cuda_leaf(world):
    group = dist.new_group()
    assert Peers(group, None).gpu == torch.device("cuda")
    Peers(group, None).use_gpu(torch.device("cuda:3"))
    assert Peers(group, None).gpu == torch.device("cuda:3")
    group.bound_device_id = torch.device("cuda:2")
    assert Peers(group, None).gpu == torch.device("cuda:2")
    group.bound_device_id = None
    dist.destroy_process_group(group)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@on_ranks(2, paths=("cuda",))
def test_another_gpu_is_current(world):
    x = world.data(3)
    with torch.cuda.device(1 - x.device.index):
        assert_same_bytes(gather_batch(x), x.repeat(2))
        assert_same_bytes(gather_batch(x if world.rank else None), x)
