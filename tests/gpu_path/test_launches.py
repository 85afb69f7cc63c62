"""Our own launch code and eager calls, on the stand-in: launches and waits, and no values."""

import pytest
import torch

import fused_gather
from bench.lengths import counts_of
from bench.measure import join_fake_group
from fused_gather._native import native
from fused_gather._torch import TORCH_VERSION
from tests.support.errors import assert_says, error_of
from tests.support.world import on_ranks, on_the_stand_in

pytestmark = pytest.mark.core
ops = torch.ops.fused_gather


@on_the_stand_in
def test_the_stand_in_sees_a_wait_and_refuses_one_under_capture(world):
    x = torch.ones(3, device="cuda")
    assert counts_of(x.tolist)["waits"] == 1
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        message = error_of(torch.cuda.current_stream().synchronize, kind=RuntimeError)
    assert_says(message, "under capture")


@on_the_stand_in
def test_each_copy_is_one_valid_launch(world):
    shapes = [(8, 2047, 4096), (4194304, 15), (16384, 4099), (3, 1, 5), (3, 2**20 + 1, 2**10)]
    try:
        for kind in (None, 0, 1, 2):
            native.force_kernel(kind)
            for shape in shapes:
                full = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
                slot_numel = native.Staging(shape, 1, 2, 8).slot_numel

                def copy():
                    ops._unpack(ops._pack(full, 1, 8, slot_numel), shape, 1, 8)  # noqa: B023

                assert counts_of(copy) == {"launches": 2, "own_launches": 2}
    finally:
        native.force_kernel(None)


@pytest.mark.parametrize("rank", [0, 6, 7])
@on_the_stand_in
def test_collectives_never_wait_and_can_be_captured(world, rank):
    """Rank 6 has the short shard, and rank 7 none."""
    if rank == 6 and TORCH_VERSION in ((2, 13), (2, 14)):
        pytest.skip("this torch's fake group cannot receive in an all-to-all that sends nothing")
    join_fake_group(8, rank)
    full = torch.empty(3, 13, 11, device="cuda", requires_grad=True)

    def step():
        shard = fused_gather.reduce_scatter_unpad(full, 1)
        moved = fused_gather.all_to_all_unpad(shard, 1, 13, 2)
        ragged = fused_gather.gather_ragged(shard, 1, [2] * 6 + [1, 0], async_op=True)
        torch.autograd.grad((fused_gather.gather_unpad(moved, 2, 11) * ragged).sum(), full)

    step()
    counts = counts_of(step)
    assert counts["waits"] == 0 and counts["own_launches"] >= 6, counts
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        step()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "mixed", "gradient"])
@on_ranks(2, paths=("stand-in",))
def test_the_waits_of_a_batch_do_not_grow_with_its_leaves(world, kind):
    """CPU leaves, on a group that serves only CUDA."""

    def leaf(index, rank):
        return torch.full((2 + 2 * rank, 4), 10.0 * index + rank, requires_grad=kind == "gradient")

    def waits(num_leaves):
        batch = {index: leaf(index, world.rank) for index in range(num_leaves)}
        batch |= {"gpu": torch.empty(3, 4, device="cuda")} if kind == "mixed" else {}
        result = fused_gather.gather_batch(batch)
        assert result[1].is_cpu and result[1].shape == (6, 4)
        if kind == "gradient":
            assert torch.autograd.grad(result[1].sum(), batch[1])[0].is_cpu
        return counts_of(lambda: fused_gather.gather_batch(batch))["waits"]

    assert waits(2) == waits(12)
