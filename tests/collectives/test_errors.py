"""Bad input gets a clear error, on every rank where the transport can tell them."""

import os
import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import fused_gather
from fused_gather import (
    gather_ragged,
    gather_unpad,
    reduce_scatter_ragged,
    reduce_scatter_unpad,
    take_shard,
)
from tests.support.errors import assert_group_works, assert_says, common_error, error_of, tell_peers
from tests.support.world import assert_same_bytes, on_ranks

raw_gather = torch.ops.fused_gather.gather_unpad


@pytest.mark.core
@on_ranks(2)
def test_bad_arguments(world):
    x = world.data(4, 3)
    dim_error = "dim 2 is out of range for shape [4, 3]; use a dim from -2 to 1"
    for call, expected in [
        (lambda: gather_unpad(x, 2, 8), dim_error),
        (lambda: reduce_scatter_unpad(x, 2), dim_error),
        (lambda: take_shard(x, 2), dim_error),
        (lambda: gather_ragged(x, 2), dim_error),
        (lambda: gather_unpad(x, -3, 8), "dim -3 is out of range"),
        (lambda: gather_unpad(x[0, 0], 0, 2), "a 0-d tensor has no dim 0"),
        (lambda: gather_unpad(x, 0, -1), "size is -1; pass the full length"),
        (lambda: gather_unpad(x, 0, 2**61), f"along dim 0 of shape [{2**61}, 3] overflows"),
        (lambda: gather_unpad(x, 0, 2**63 - 1), "overflows"),
        (lambda: gather_unpad(x, 0, 2**64), f"size is {2**64}, which overflows"),
        (lambda: gather_unpad(x, 0, 2**50), f"torch.chunk of {2**50} gives it {2**49}"),
        (
            lambda: gather_unpad(x, 0, 4),
            "holds 4 rows along dim 0, but torch.chunk of 4 gives it 2",
        ),
        (lambda: gather_unpad(x.to_sparse(), 0, 8), "expected a dense tensor"),
        (lambda: gather_unpad(x.to_sparse_csr(), 0, 8), "to_dense()"),
        (lambda: gather_unpad(x, 0, 8, "nowhere"), "no process group named 'nowhere'"),
        (lambda: take_shard(x, 0, "nowhere"), "no process group named 'nowhere'"),
        (lambda: gather_unpad(x, 0, 8, grad="mean"), "grad is 'mean'; use 'sum' or 'slice'"),
        (lambda: gather_unpad(x, 0, 8, (world.mesh, 1)), "the mesh has no dim 1"),
        (lambda: gather_unpad(x, 0, 8, world.mesh_2d), "pass (mesh, mesh_dim)"),
        (lambda: reduce_scatter_unpad(x, 0, op="xor"), "op is 'xor'; use 'sum'"),
        (lambda: reduce_scatter_unpad(x > 0, 0), "cannot reduce bool with op 'sum'"),
        (lambda: reduce_scatter_unpad(x.long(), 0, op="avg"), "cannot reduce int64 with op 'avg'"),
        (lambda: gather_ragged(x, 0, []), "sizes is empty"),
        (lambda: gather_ragged(x, 0, [4]), "sizes has 1 entries, but the group has 2 ranks"),
        (lambda: reduce_scatter_ragged(x, 0, [4]), "sizes has 1 entries"),
        (lambda: gather_ragged(x, 0, [4, -1]), "sizes[1] is -1"),
        (lambda: gather_ragged(x, 0, [3, 3]), "holds 4 rows along dim 0, but sizes gives it 3"),
        (
            lambda: reduce_scatter_ragged(x, 0, [1, 1]),
            "sizes add up to 2, but the full tensor has 4",
        ),
    ]:
        assert_says(error_of(call), expected)
    assert_says(error_of(gather_unpad, x, 0, 8, 1.5, kind=TypeError), "group is 1.5; pass a")
    assert_says(error_of(gather_ragged, x, 0, torch.tensor([4, 4]), kind=TypeError), "tolist()")
    assert_group_works(world)


@pytest.mark.core
@on_ranks(2, paths=("staged", "cuda"))
def test_a_wrong_shard_raises_before_any_allocation_or_communication(world):
    x = world.data(2, 3)
    if world.rank == 0:  # alone: a collective would hang
        with torch.profiler.profile() as profile:
            message = error_of(raw_gather, x, 0, 7, world.name)
        assert message == (
            "rank 0 of 2 holds 2 rows along dim 0, but torch.chunk of 7 gives it 4; "
            "for other splits use gather_ragged"
        )
        assert not [event for event in profile.events() if re.match("aten|c10d", event.name)]
    assert_group_works(world)


@pytest.mark.core
@on_ranks(2, paths=("direct",))
def test_dtensor_input(world):
    x = world.distribute(world.data(4, 3), Shard(0))
    for call in (
        lambda: gather_unpad(x, 0, 4),
        lambda: raw_gather(x, 0, 4, world.name),
        lambda: reduce_scatter_unpad(x, 0),
        lambda: take_shard(x, 0),
        lambda: gather_ragged(x, 0),
        lambda: reduce_scatter_ragged(x, 0, [2, 2]),
    ):
        assert_says(error_of(call, kind=TypeError), "got a DTensor", "to_local()")


@on_ranks(3)
def test_a_rank_outside_the_group(world):
    group, mesh = dist.new_group([0, 2]), DeviceMesh(world.device, [0, 2])
    full = world.data(5)
    for members in (group, mesh):
        if world.rank == 1:
            assert_says(error_of(gather_unpad, full, 0, 5, members), "rank 1 is not a member")
        else:
            assert_same_bytes(gather_unpad(full.chunk(2)[world.rank // 2], 0, 5, members), full)


@on_ranks(2, paths=("direct",))
def test_bad_settings(world):
    for name, value in [("FUSED_GATHER_CHECK", "yes"), ("FUSED_GATHER_TRANSPORT", "fast")]:
        os.environ |= {"FUSED_GATHER_TRANSPORT": "staged", name: value}
        assert_says(error_of(gather_unpad, torch.ones(1), 0, 2), f"{name} is '{value}'; use")


def test_no_default_group():
    assert_says(error_of(gather_unpad, torch.ones(1), 0, 1), "init_process_group")


@pytest.mark.core
@on_ranks(3)
def test_ranks_that_disagree_all_raise_the_same_error(world):
    tell_peers(world)
    x = world.data(2, 2)
    usual = f"ranks 0-1: gather of {world.device} float32[2, 2] along dim 0 to size 6"
    for odd_call, expected in [
        (lambda: gather_unpad(x[:1], 0, 5), "float32[1, 2] along dim 0 to size 5"),
        (lambda: gather_unpad(x.int(), 0, 6), "int32[2, 2]"),
        (lambda: gather_unpad(x, 1, 6), "along dim 1"),
        (lambda: gather_unpad(x, 0, 6, grad="slice"), "grad='slice'"),
        (lambda: gather_unpad(x, 5, 6), "dim 5 is out of range"),
        (lambda: gather_unpad(x[:, :1], 0, 6), "float32[2, 1]"),
        (lambda: gather_unpad(x[..., None], 0, 6), "float32[2, 2, 1]"),
        (lambda: gather_unpad(x[:0], 0, 0), "to size 0"),
        (lambda: gather_unpad(world.data(2, 500000), 0, 6), "float32[2, 500000]"),
        (lambda: gather_ragged(x, 0, [3, 1, 2]), "with sizes [3, 1, 2]"),
        (lambda: gather_ragged(x, 0, [2**50, 2, 2]), f"with sizes [{2**50}, 2, 2]"),
        (lambda: reduce_scatter_unpad(world.data(6, 2), 0), "reduce-scatter (sum)"),
    ]:
        call = odd_call if world.rank == 2 else lambda: gather_unpad(x, 0, 6)
        assert_says(common_error(call), usual, "rank 2: ", expected)
        assert_group_works(world)
    op = "max" if world.rank == 1 else "sum"
    assert_says(common_error(reduce_scatter_unpad, x, 0, op=op), "rank 1: reduce-scatter (max)")
    assert_same_bytes(gather_unpad(x, -2 if world.rank else 0, 6), x.repeat(3, 1))


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(3)
def test_dtensor_shards_that_are_not_chunks(world, compiled):
    tell_peers(world)
    fused_gather.enable()
    local = torch.tensor([[1, 2, 3], [4, 5], [6, 7]][world.rank], device=world.device).float()
    wrapped = DTensor.from_local(local, world.mesh, [Shard(0)], shape=torch.Size([7]), stride=(1,))

    def gather(x):
        return x.full_tensor()

    assert_says(
        common_error(torch.compile(gather) if compiled else gather, wrapped),
        "rank 1 of 3 holds 2 rows along dim 0, but torch.chunk of 7 gives it 3",
        "rank 2 of 3 holds 2 rows along dim 0, but torch.chunk of 7 gives it 1",
        "gather_ragged",
    )
    assert gather_ragged(local, 0).tolist() == [1, 2, 3, 4, 5, 6, 7]


@on_ranks(2)
def test_a_compiled_wrong_shard_raises(world):
    for dynamic in (False, True):
        compiled = torch.compile(lambda x: gather_unpad(x, 0, 8) + 1, dynamic=dynamic)
        assert_says(error_of(compiled, world.data(3, 4)), "holds 3 rows along dim 0")
        torch.compiler.reset()
    assert_group_works(world)
