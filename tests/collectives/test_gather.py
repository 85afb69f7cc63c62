"""The values of gather_unpad, reduce_scatter_unpad and take_shard."""

import functools
import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing import assert_close

from fused_gather import gather_unpad, reduce_scatter_unpad, take_shard
from tests.support.world import DTYPES, assert_same_bytes, chunks, on_ranks, terms


def check_gather(world, full, dim, shard=None):
    shard = world.shard(full, dim).contiguous() if shard is None else shard
    result = torch.ops.fused_gather.gather_unpad(shard, dim, full.size(dim), world.name)
    assert_same_bytes(result, full)
    assert result.is_contiguous() and not result._is_view() and result.storage_offset() == 0
    assert not result.is_conj() and not result.is_neg()
    assert result.numel() == 0 or not torch._C._is_alias_of(result, shard)
    return result


@pytest.mark.core
@on_ranks(1, 2, 3, 4)
def test_every_length_along_every_dim(world):
    for size, dim in itertools.product([*range(11), 64, 101], range(-3, 3)):
        shape = [2, 3, 5]
        shape[dim] = size
        check_gather(world, world.data(*shape), dim)
        inputs = terms(world, *shape)
        scattered = reduce_scatter_unpad(inputs[world.rank], dim)
        assert_close(scattered, world.shard(sum(inputs), dim), atol=0, rtol=0)
        taken = take_shard(inputs[0], dim)
        assert_same_bytes(taken, world.shard(inputs[0], dim))
        assert scattered.is_contiguous() and taken.is_contiguous()
        assert taken.numel() == 0 or not torch._C._is_alias_of(taken, inputs[0])


@pytest.mark.core
@on_ranks(3)
def test_every_dtype(world):
    for dtype, (shape, dim) in itertools.product(
        DTYPES, [((7,), 0), ((3, 11), 1), ((2, 7, 16), 1)]
    ):
        check_gather(world, world.data(*shape, dtype=dtype), dim)


@on_ranks(2, 3)
def test_random_shapes(world):
    generator = random.Random(0)
    for seed in range(150):
        shape = generator.choices([0, 1, 1, 2, 3, 5, 8, 17, 33], k=generator.randint(1, 4))
        dim, dtype = generator.randrange(len(shape)), generator.choice(DTYPES)
        check_gather(world, world.data(*shape, dtype=dtype, seed=seed), dim)


@on_ranks(2, 3)
def test_shards_larger_than_a_shared_slot(world):
    for shape, dim in [
        ((1, 1001, 1024), 1),
        ((5, 333, 515), 1),
        ((37, 50257), 1),
        ((300007, 5), 1),
    ]:
        full = world.data(*shape, dtype=torch.bfloat16)
        check_gather(world, full, dim)
        check_gather(world, full, dim, world.shard(full, dim))
        inputs = terms(world, *shape)
        assert_close(reduce_scatter_unpad(inputs[world.rank], dim), world.shard(sum(inputs), dim))


@on_ranks(2, paths=("direct", "staged"))
def test_with_several_threads(world):
    torch.set_num_threads(3)
    try:
        test_shards_larger_than_a_shared_slot(world)
    finally:
        torch.set_num_threads(1)


@on_ranks(2, 3)
def test_strided_misaligned_and_lazy_inputs(world):
    full = world.data(4, 6, 8, dtype=torch.complex64)
    for view, dim in itertools.product(
        [
            full.permute(2, 0, 1),
            full[:, ::2],
            full[:1].expand(5, 6, 8),
            full.conj(),
            full.conj().imag,
        ],
        range(3),
    ):
        check_gather(world, view, dim, world.shard(view, dim))
        assert_close(reduce_scatter_unpad(view, dim), world.shard(view, dim) * world.size)
    flat = world.data(97, dtype=torch.bfloat16)[1:]
    check_gather(world, flat, 0, world.shard(flat, 0))
    assert_close(reduce_scatter_unpad(flat, 0), world.shard(flat, 0) * world.size)


@on_ranks(3)
def test_results_are_independent_and_their_slack_is_zero(world):
    fulls = [world.data(1, 7, 16, seed=seed) for seed in range(4)]
    results = [check_gather(world, full, 1) for full in fulls]
    for result, full in zip(results, fulls, strict=True):
        assert_same_bytes(result, full)
        storage = result.new_empty(0).set_(result.untyped_storage())
        # The staged transport gathers into the result's own storage here.
        assert storage.numel() == (7 if world.path == "direct" else 9) * 16
        assert not storage[result.numel() :].any()


@on_ranks(4)
def test_every_reduction(world):
    combiners = {"sum": torch.add, "product": torch.mul, "min": torch.minimum, "max": torch.maximum}
    real = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for dtype in [*real, torch.int8, torch.uint8, torch.int32, torch.int64]:
        inputs = [(term % 3 + 1).to(dtype) for term in terms(world, 3, 7, 5)]
        for op, combine in combiners.items():
            expected = world.shard(functools.reduce(combine, inputs), 1)
            assert_same_bytes(reduce_scatter_unpad(inputs[world.rank], 1, op=op), expected)
    for dtype in [*real, torch.complex64]:
        inputs = terms(world, 3, 7, 5, dtype=dtype)
        expected = world.shard(sum(inputs) / 4, 1)
        assert_close(reduce_scatter_unpad(inputs[world.rank], 1, op="avg"), expected)


@on_ranks(4, paths=("direct",))
def test_direct_sums_are_in_rank_order_and_float32(world):
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        inputs = [world.data(9, 4099, dtype=dtype, seed=rank) for rank in range(4)]
        inputs[1][:, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
        expected = functools.reduce(torch.add, [term.float() for term in inputs]).to(dtype)
        actual = reduce_scatter_unpad(inputs[world.rank], 0)
        assert_close(actual, world.shard(expected, 0), atol=0, rtol=0, equal_nan=True)


@pytest.mark.core
@on_ranks(4)
def test_every_way_to_name_a_group(world):
    full = world.data(2, 7)
    for group in (None, dist.group.WORLD, world.name, world.mesh, (world.mesh, 0)):
        assert_same_bytes(gather_unpad(world.shard(full, 1), 1, 7, group), full)
    mesh = world.mesh_2d
    for mesh_dim, name in enumerate(("dp", "tp")):
        full = world.data(2, 7, seed=mesh.get_local_rank(1 - mesh_dim))
        shard = chunks(full, 2, 1)[mesh.get_local_rank(name)]
        for group in ((mesh, mesh_dim), (mesh, name), mesh[name], mesh.get_group(name)):
            assert_same_bytes(gather_unpad(shard, 1, 7, group), full)
            assert_same_bytes(take_shard(full, 1, group), shard)


@pytest.mark.core
@on_ranks(3)
def test_async_results_wait_on_first_use(world):
    pending = torch._C._distributed_c10d._get_work_registry_size()
    fulls = [world.data(batch, 7, 4, seed=batch) for batch in (1, 2, 3)]
    gathers = [gather_unpad(world.shard(full, 1), 1, 7, async_op=True) for full in fulls]
    scatters = [reduce_scatter_unpad(full, 1, async_op=True) for full in fulls]
    for full, gathered, scattered in reversed(list(zip(fulls, gathers, scatters, strict=True))):
        assert type(gathered) is type(scattered) is AsyncCollectiveTensor
        assert_same_bytes(gathered * 1, full)
        assert_close(gather_unpad(scattered, 1, 7), full * 3)
    assert torch._C._distributed_c10d._get_work_registry_size() == pending


@on_ranks(2)
def test_inference_mode_and_autocast(world):
    full = world.data(2, 7, 3)
    with torch.inference_mode(), torch.autocast(world.device, torch.bfloat16):
        check_gather(world, full * 1, 1)
        assert_same_bytes(gather_unpad(world.shard(full, 1) * 1, 1, 7, async_op=True) * 1, full)
        assert_close(reduce_scatter_unpad(full * 1, 1), world.shard(full, 1) * 2)


@on_ranks(3, paths=("direct",))
@pytest.mark.parametrize("size", [7, 383, 1001, 50257, 13 * 2**20 + 1])
def test_outputs_large_enough_to_stream(world, size):
    """Odd lines of bytes start at every offset within a cache line."""
    full = world.data(-(-13 * 2**20 // size), size, dtype=torch.uint8)
    check_gather(world, full, 1)
    check_gather(world, full, 1, world.shard(full, 1))  # strided


@pytest.mark.slow
@on_ranks(2)
def test_more_than_two_to_the_31_bytes(world):
    size = 2**27 + 3
    assert 2 * size * 8 > 2**31

    def columns(start, stop):
        offsets = torch.tensor([[0], [size]], device=world.device)
        return torch.arange(start, stop, device=world.device) + offsets

    half = size // 2 + 1
    result = gather_unpad(columns(world.rank * half, min(size, (world.rank + 1) * half)), 1, size)
    assert result.shape == (2, size)
    for start in range(0, size, 2**20):
        stop = min(size, start + 2**20)
        assert torch.equal(result[:, start:stop], columns(start, stop)), f"wrong after {start}"


@on_ranks(2, paths=("direct", "staged"))
def test_the_cpu_transports_agree_on_extreme_values(world):
    large = torch.full((5,), 40000.0, dtype=torch.float16)
    compiled = torch.compile(reduce_scatter_unpad, backend="aot_eager", fullgraph=True)
    for function in (reduce_scatter_unpad, compiled if world.rank else reduce_scatter_unpad):
        assert_same_bytes(function(large, 0, op="avg"), world.shard(large, 0))
    values = torch.tensor([1.0, torch.nan] * 2).roll(world.rank)
    for op in ("min", "max"):
        assert reduce_scatter_unpad(values, 0, op=op).isnan().all()
