"""A mesh that has been flattened, where torch merges the redistributions of its dims."""

import itertools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.testing import assert_close

import fused_gather
from tests.support.world import on_ranks


def flattened_mesh(world):
    # Names of its own, so that other tests' meshes stay unflattened.
    mesh = init_device_mesh(world.device, (2, 2), mesh_dim_names=("outer", "inner"))
    mesh._flatten()
    return mesh


def twice_sharded(full, mesh):
    return distribute_tensor(full, mesh, [Shard(0), Shard(0)], src_data_rank=None)


@pytest.mark.core
@on_ranks(4)
def test_gathers_and_reduce_scatters(world):
    mesh = flattened_mesh(world)
    fused_gather.enable()
    compiled = torch.compile(lambda x: x.full_tensor(), fullgraph=True)
    for gather, size in [*itertools.product([DTensor.full_tensor], range(1, 14)), (compiled, 10)]:
        full = torch.arange(1.0, size + 1, device=world.device)
        x = twice_sharded(full, mesh).requires_grad_()
        result = gather(x)
        assert_close(result, full)
        result.backward(full * 2)
        assert_close(x.grad.to_local(), x.to_local() * 2)
        summed = DTensor.from_local(full, mesh, [Partial(), Partial()])
        assert_close(summed.redistribute(placements=x.placements).to_local(), x.to_local() * 4)


@pytest.mark.core
@on_ranks(4, paths=("staged",))
def test_stock_torch_returns_padding(world):
    x = twice_sharded(torch.arange(1.0, 11), flattened_mesh(world))
    assert x.full_tensor().tolist() == [1, 2, 3, 4, 5, 0, 6, 7, 8, 9]
