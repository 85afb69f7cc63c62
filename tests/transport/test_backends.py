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
from fused_gather import _groups
from tests.support.errors import assert_says, error_of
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


@on_ranks(2, paths=("staged",))
def test_no_graph_gives_gloo_torchs_gather_of_a_gpu_tensor(world):
    """The decisions alone, which need no GPU."""
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    assert _groups.is_plain_collective(cpu, torch.float32, world.name)
    assert not _groups.is_plain_collective(cuda, torch.float32, world.name)
    message = error_of(torch.ops.fused_gather._check_shard, [4, 3], 0, 8, cuda, world.name)
    assert_says(message, "gloo cannot run on cuda tensors", "nccl")


@pytest.mark.parametrize("backend", ["gloo", "cuda:gloo"])
@on_ranks(2, paths=("cuda",))
def test_gpu_tensors_on_gloo(world, backend):
    name = dist.new_group(backend=backend).group_name

    def function(shard, term):
        return (
            fused_gather.gather_unpad(shard, 1, term.size(1), name),
            fused_gather.gather_ragged(shard, 1, None, name),
            fused_gather.all_to_all_unpad(shard, 1, term.size(1), 2, name),
            fused_gather.reduce_scatter_unpad(term, 1, name),
            fused_gather.reduce_scatter_unpad(term, 1, name, op="max"),
        )

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False)
    for size in (7, 8):
        full, other = world.data(2, size, 4), world.data(2, size, 4, seed=1)
        other[0] = torch.nan
        reduced = world.shard(full + other, 1), world.shard(torch.maximum(full, other), 1)
        for run in (function, compiled, (function, compiled)[world.rank]):
            results = run(world.shard(full, 1), (full, other)[world.rank])
            assert_close(results, (full, full, world.shard(full, 2), *reduced), equal_nan=True)
