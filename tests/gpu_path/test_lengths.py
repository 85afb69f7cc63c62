"""What a new length costs on the stand-in: bench/lengths.py's counts."""

import collections
import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.functional import scaled_dot_product_attention

import fused_gather
from bench.lengths import FIRST_LENGTHS, RANKS, counts_of, fresh_lengths, make_step
from bench.measure import join_fake_group
from tests.models.families import tiny
from tests.stand_in import symmetric_memory
from tests.support.compiling import graphs_so_far
from tests.support.pipelines import count_pipelines, running_on
from tests.support.world import on_the_stand_in

core = pytest.mark.core
LENGTHS = fresh_lengths(30)


def counts_at_fresh_lengths(variant, batch, rank, async_tp=False, lengths=LENGTHS):
    join_fake_group(RANKS, rank)
    step, before = make_step(variant, batch, async_tp), graphs_so_far()
    for length in FIRST_LENGTHS:
        step(length)
    counts = [counts_of(functools.partial(step, length)) for length in lengths]
    assert graphs_so_far() == before + 1
    return step, counts, sum(counts, collections.Counter())


@pytest.mark.slow
@on_the_stand_in
def test_a_block_beside_padding(world):
    _, ours, total = counts_at_fresh_lengths("ours", 1, RANKS - 1)
    assert total["waits"] == total["modules"] == 0, total
    # One for each direction, in each multiple of 128.
    assert 0 < total["plans"] <= 2 * len({math.ceil(length / 128) for length in LENGTHS})
    fused_gather.disable()
    dist.destroy_process_group()
    torch.compiler.reset()
    _, (padded,), _ = counts_at_fresh_lengths("padded to 8", 1, RANKS - 1, lengths=[4097])
    assert max(each["launches"] for each in ours) <= 1.1 * padded["launches"], (ours, padded)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, pytest.param(RANKS - 1, marks=core)])
@on_the_stand_in
def test_a_batch_takes_one_graph_on_every_rank(world, rank):
    lengths = [*LENGTHS, *range(4090, 4104), 8185, 8192]
    _, counts, total = counts_at_fresh_lengths("ours", 4, rank, lengths=lengths)
    assert total["waits"] == total["modules"] == 0, total
    # The block's other 13 packs and unpacks are within Inductor's kernels.
    assert {each["own_launches"] for each in counts} == {5}


@pytest.mark.slow
@core
@on_the_stand_in
def test_a_block_under_async_tp(world):
    """The guide's recipe, with nothing but the option."""
    with running_on(world, fewest_rows=512):
        step, _, total = counts_at_fresh_lengths("ours", 1, RANKS - 1, async_tp=True)
        assert total["waits"] == total["modules"] == 0, total
        # A slot has from 512 to 1,024 rows, and a reduce-scatter needs room for two.
        assert 0 < total["workspaces"] <= 3
        assert count_pipelines(functools.partial(step, 4089)) == (5, 5)
        assert count_pipelines(functools.partial(step, 4088)) == (0, 0)
    assert symmetric_memory.counts["workspaces"] > 0


@pytest.mark.slow
@core
@pytest.mark.parametrize("lengths", [(101, 20001), (20001, 101)], ids=["few", "many"])
@pytest.mark.parametrize("is_ours", [False, True])
@on_the_stand_in
def test_a_norm_with_few_rows_and_with_many(world, is_ours, lengths):
    """Stock torch compiles again, in a graph that holds none of our ops."""

    def function(x, weight):
        return torch.rms_norm(fused_gather.take_shard(x, 0) if is_ours else x, [1024], weight)

    join_fake_group(2)
    fused_gather.enable()
    compiled, before = torch.compile(function, fullgraph=True), graphs_so_far()
    for rows in lengths:
        x, weight = (torch.empty(n, device="cuda").requires_grad_() for n in [(rows, 1024), 1024])
        torch._dynamo.maybe_mark_dynamic(x, 0)
        result = compiled(x, weight)
        result.backward(result.detach())
    assert graphs_so_far() - before == (1 if is_ours else 2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@on_the_stand_in
def test_causal_attention_with_odd_heads(world, dtype):
    """9 heads on 2 ranks, so each takes an early and a late piece of the queries."""

    def step(size):
        shapes = [(1, heads, size // 2, 64) for heads in (9, 3, 3)]
        inputs = [torch.empty(each, dtype=dtype, device="cuda").requires_grad_() for each in shapes]
        result = compiled(*inputs, size, is_causal=True)
        result.backward(result.detach())

    join_fake_group(2, rank=1)
    compiled = torch.compile(fused_gather.attention, dynamic=True, fullgraph=True)
    step(4099)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    counts = counts_of(lambda: [step(size) for size in (1000, 4102, 130003)])
    assert counts["graphs"] == counts["waits"] == counts["modules"] == 0, counts
    # Even a mask of single bytes for one piece would be larger.
    assert torch.cuda.max_memory_allocated() - before < 130003**2 / 4


@pytest.mark.parametrize("call", [fused_gather.context_parallel, fused_gather.tensor_parallel])
@on_the_stand_in
def test_a_split_model_with_odd_heads_never_waits(world, call):
    def step(length):
        tokens = torch.zeros(1, length, dtype=torch.long, device="cuda")
        model(input_ids=tokens, labels=tokens).loss.backward()

    join_fake_group(2, rank=1)
    model = tiny("phi3", (9, 3), resid_pdrop=0.1, sliding_window=None).to("cuda", torch.bfloat16)
    call(model, init_device_mesh("cuda", (2,)))
    step(101)
    counts = counts_of(lambda: step(4099))
    assert counts["launches"] > 0 and counts["waits"] == 0, counts


@core
@on_the_stand_in
def test_float32_attention_on_head_shards(world):
    join_fake_group(2)
    fused_gather.enable()
    mesh, before = init_device_mesh("cuda", (2,)), graphs_so_far()
    attend = torch.compile(scaled_dot_product_attention, dynamic=True, fullgraph=True)
    for length in (23, 33, 64):
        full = torch.empty(2, 8, length, 64, device="cuda")
        heads = distribute_tensor(full, mesh, [Shard(1)], src_data_rank=None).requires_grad_()
        result = attend(heads, heads, heads)
        result.backward(result.detach())
        assert result.placements == heads.grad.placements == (Shard(1),)
        assert heads.grad.to_local().shape == (2, 4, length, 64)
    assert graphs_so_far() == before + 1
