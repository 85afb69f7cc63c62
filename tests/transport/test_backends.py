"""Process groups other than plain gloo and NCCL."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.testing import assert_close
from torch.testing._internal.distributed import multi_threaded_pg

import fused_gather
from tests.support.ranks import Ranks
from tests.support.world import on_ranks, random_tensor


def threaded_rank(rank, store):
    dist.init_process_group("threaded", rank=rank, world_size=2, store=store)
    mesh, full = init_device_mesh("cpu", (2,)), random_tensor((7, 5))
    x = distribute_tensor(full, mesh, [Shard(0)], src_data_rank=None)
    assert_close(x.full_tensor(), full)
    assert_close(x.redistribute(placements=[Shard(1)]).to_local(), full.chunk(2, 1)[rank])
    summed = DTensor.from_local(full, mesh, [Partial()]).redistribute(placements=[Shard(0)])
    assert_close(summed.to_local(), x.to_local() * 2)
    skewed = random_tensor((50001, 2))
    assert_close(fused_gather.gather_ragged(skewed.split(50000)[rank], 0), skewed)


def run_threads():
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()
    fused_gather.enable()
    store, pool = dist.HashStore(), ThreadPoolExecutor(2)
    for future in [pool.submit(threaded_rank, rank, store) for rank in range(2)]:
        future.result(timeout=60)


@pytest.mark.core
def test_a_group_written_in_python():
    with Ranks(1) as process:
        process.run(run_threads)


@pytest.mark.core
@on_ranks(2, paths=("staged", "cuda"))
def test_an_eager_and_a_compiled_rank_make_the_same_call(world):
    dist.set_debug_level(dist.DebugLevel.DETAIL)  # compares each call's op, dtype and shape
    name = dist.new_group().group_name
    dist.set_debug_level(dist.DebugLevel.OFF)

    def function(shard, size):
        gathered = fused_gather.gather_unpad(shard, 1, size, name)
        return gathered, fused_gather.reduce_scatter_unpad(gathered, 1, name)

    # Under torch 2.11's checker no functional collective works, but our eager calls must.
    compiles = world.rank == 1 and torch.__version__ >= "2.12"
    run = torch.compile(function, backend="aot_eager", dynamic=False) if compiles else function
    for size, dtype in [(7, torch.float32), (8, torch.float32), (7, torch.int64)]:
        full = world.data(2, size, 4, dtype=dtype)
        assert_close(run(world.shard(full, 1), size), (full, world.shard(full, 1) * 2))
