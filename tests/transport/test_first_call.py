"""A group's first call sets things up. Users' modes must not see that, and mistakes show there."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fused_gather
from tests.support.errors import assert_says, common_error
from tests.support.transports import check_gather
from tests.support.world import on_ranks


def on_a_new_group(world, full):
    mesh = DeviceMesh.from_group(dist.new_group(), world.device)
    return distribute_tensor(full, mesh, [Shard(0)], src_data_rank=None)


@pytest.mark.core
@on_ranks(2)
def test_dispatch_modes_see_one_collective(world):
    fused_gather.enable()
    full = world.data(7, 3)
    x = on_a_new_group(world, full)
    with CommDebugMode() as mode:
        assert_close(x.full_tensor(), full)
    assert mode.get_total_counts() == 1

    x = on_a_new_group(world, full).requires_grad_()
    saves = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten._to_copy.default]
    )
    checkpoint(
        lambda x: x.full_tensor().double().sin(), x, use_reentrant=False, context_fn=saves
    ).sum().backward()
    assert_close(x.grad.full_tensor(), full.cos())


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2, paths=("staged", "cuda"))
def test_the_check_on_one_rank_only(world, compiled):
    os.environ["FUSED_GATHER_CHECK"] = str(world.rank)
    name = dist.new_group().group_name

    def gather(x):
        return fused_gather.gather_unpad(x, 0, 8, name)

    expected = "rank 0 has FUSED_GATHER_CHECK=0, but rank 1 has FUSED_GATHER_CHECK=1"
    with pytest.raises(Exception, match=expected):
        (torch.compile(gather) if compiled else gather)(world.data(4, 4))


@pytest.mark.core
@on_ranks(3, paths=("direct",))
def test_transports_that_differ(world):
    group = dist.new_group()
    os.environ["FUSED_GATHER_TRANSPORT"] = "staged" if world.rank == 1 else "auto"
    message = common_error(check_gather, group)
    assert_says(message, "rank 1 has FUSED_GATHER_TRANSPORT=staged", "set it alike on all ranks")
    os.environ["FUSED_GATHER_TRANSPORT"] = "staged"
    check_gather(group)


@on_ranks(2, paths=("direct", "staged"))
def test_later_calls_leave_the_store_alone(world):
    group = dist.new_group()
    check_gather(group)
    dist.barrier()
    store = group.get_group_store()
    tickets = "fused_gather/FUSED_GATHER_TRANSPORT/2"
    assert store.add(tickets, 0) == 2
    check_gather(group)
    assert store.add(tickets, 0) == 2
