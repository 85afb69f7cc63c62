"""Whole collectives on side streams and in CUDA graphs."""

import itertools

import torch
from torch.testing import assert_close

from fused_gather import gather_ragged, gather_unpad, reduce_scatter_unpad
from tests.support.world import assert_same_bytes, on_ranks


@on_ranks(2, 3, paths=("cuda",))
def test_a_side_stream_may_start_a_gather_and_another_use_it(world):
    for seed, (batch, async_op) in enumerate(itertools.product((1, 3), (False, True))):
        full = world.data(batch, 101, 1024, seed=seed)
        shard = torch.zeros_like(world.shard(full, 1))
        starter, user = torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(starter):
            torch.cuda._sleep(10**8)  # a step on the wrong stream would see the zeros
            gathered = gather_unpad(shard.copy_(world.shard(full, 1)), 1, 101, async_op=async_op)
        with torch.cuda.stream(user if async_op else starter):
            result = gathered * 1
        torch.cuda.synchronize()
        assert_same_bytes(result, full)


@on_ranks(2, paths=("cuda",))
def test_a_cuda_graph_captures_the_collectives(world):
    sizes = [1, 100]
    full = world.data(3, 101, 1024)

    def step():
        return (
            gather_unpad(world.shard(full, 1), 1, 101),
            gather_ragged(full.split(sizes, 1)[world.rank], 1, sizes),
            reduce_scatter_unpad(full, 1),
        )

    step()  # NCCL connects on first use, which cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for seed in (1, 2):
        full.copy_(world.data(*full.shape, seed=seed))
        graph.replay()
        assert_close(results, (full, full, world.shard(full, 1) * 2))


@on_ranks(2, paths=("cuda",))
def test_inductors_cuda_graphs(world):
    @torch.compile(mode="reduce-overhead", dynamic=False, fullgraph=True)
    def compiled(shard, size):
        return gather_unpad(shard.sin(), 1, size) + 1

    # For each length it warms up, records and replays.
    for seed, size in enumerate([11, 11, 11, 14, 14, 14, 11]):
        full = world.data(2, size, 3, seed=seed)
        assert_close(compiled(world.shard(full, 1).contiguous(), size), full.sin() + 1)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
