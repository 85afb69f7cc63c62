"""The row copy on its own, as the ops launch it on each device."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import fused_gather
from tests.support.world import DEVICES, assert_same_bytes, chunks, needs_gpu, random_tensor

ops = torch.ops.fused_gather


def on_gpu(test):
    for mark in needs_gpu:
        test = mark(test)
    return test


def staged(full, dim, num_ranks):
    """The reference staging buffer."""
    shards = chunks(full, num_ranks, dim)
    unit = 16 // full.itemsize
    slots = full.new_zeros(num_ranks, -(-shards[0].numel() // unit) * unit)
    for slot, shard in zip(slots, shards, strict=True):
        slot[: shard.numel()] = shard.flatten()
    return slots.flatten()


def shifted(tensor, elements):
    """A copy that starts this far from an aligned address, and ends with its allocation."""
    return tensor.new_empty(elements + tensor.numel())[elements:].view_as(tensor).copy_(tensor)


@pytest.mark.core
@pytest.mark.parametrize("device", DEVICES)
def test_against_the_reference(device):
    shapes = [(1, 1), (700, 7), (3, 0), (3, 7, 5), (2, 5, 1601), (5, 50257), (2, 33, 4096)]
    for shape, num_ranks in itertools.product(shapes, (1, 2, 3, 8)):
        full = random_tensor(shape, torch.uint8).to(device)
        staging = staged(full, 1, num_ranks)
        for shift in range(16) if num_ranks == 3 else [0]:
            assert_same_bytes(ops._unpack(shifted(staging, shift), shape, 1, num_ranks), full)
            packed = ops._pack(shifted(full, shift), 1, num_ranks, staging.numel() // num_ranks)
            assert_same_bytes(packed, staging)


@pytest.mark.parametrize("device", DEVICES)
def test_slots_that_cannot_hold_the_shards(device):
    with pytest.raises(ValueError, match=r"a slot of 4 elements must .* hold the largest shard"):
        ops._unpack(torch.zeros(8, device=device), [2, 7], 1, 2)
    with pytest.raises(ValueError, match="a multiple of 16 bytes"):
        ops._pack(torch.zeros(2, 7, device=device), 1, 2, 9)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("num_ranks", [1024, 1025])
def test_the_most_ragged_ranks(device, num_ranks):
    """The fake backend moves no data between ranks, so only our own rows can be compared."""
    dist.init_process_group("fake", store=FakeStore(), rank=1000, world_size=num_ranks)
    try:
        sizes = [rank % 4 + 1 for rank in range(num_ranks)]
        shard = random_tensor((3, sizes[1000], 5)).to(device)
        if num_ranks == 1025:
            with pytest.raises(ValueError, match="up to 1024 ranks, but the group has 1025"):
                fused_gather.gather_ragged(shard, 1, sizes)
        else:
            result = fused_gather.gather_ragged(shard, 1, sizes)
            assert_same_bytes(result.split(sizes, 1)[1000], shard)
    finally:
        dist.destroy_process_group()


def example(device="cuda", seed=0):
    full = random_tensor((64, 50257), torch.bfloat16, seed).to(device)
    return full, staged(full, 1, 8)


@on_gpu
def test_it_is_one_launch_with_no_upload():
    full, staging = example()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ops._unpack(staging, full.shape, 1, 8)
    (name,) = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert "row_copy_kernel" in name


@on_gpu
def test_it_runs_on_the_current_stream():
    full, source = example()
    staging = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # on any other stream the kernel would see the zeros
        result = ops._unpack(staging.copy_(source), full.shape, 1, 8)
    torch.cuda.synchronize()
    assert_same_bytes(result, full)


@on_gpu
def test_a_cuda_graph_captures_it():
    full, staging = example()
    ops._unpack(staging, full.shape, 1, 8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops._unpack(staging, full.shape, 1, 8)
    full, source = example(seed=1)
    staging.copy_(source)
    graph.replay()
    assert_same_bytes(result, full)


@on_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_device():
    full, staging = example("cuda:1")
    assert_same_bytes(ops._unpack(staging, full.shape, 1, 8), full)
    assert torch.cuda.current_device() == 0


@on_gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_under_compute_sanitizer():
    program = "from tests.row_copy.test_row_copy import *; test_against_the_reference('cuda')"
    options = ["--error-exitcode", "1", "--kernel-name", "kns=row_copy_kernel"]
    subprocess.run(
        ["compute-sanitizer", *options, sys.executable, "-c", program],
        # Without torch's allocator each tensor is an allocation with bounds of its own.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        check=True,
        timeout=240,
    )
