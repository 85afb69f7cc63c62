"""Ways to see what the transports did."""

import math
import os
import re
from pathlib import Path

import torch
import torch.distributed as dist

from fused_gather import gather_unpad
from tests.support.world import assert_same_bytes, chunks, random_tensor

MARK = "memfd:fused_gather"


def check_gather(group=None, seed=0):
    full = random_tensor((3, 1001, 5), seed=seed)
    shard = chunks(full, dist.get_world_size(group), 1)[dist.get_rank(group)]
    assert_same_bytes(gather_unpad(shard, 1, 1001, group), full)


def transport_of(group=None):
    with torch.profiler.profile() as profile:
        check_gather(group)
    (name,) = {event.name for event in profile.events()} & {
        "fused_gather::direct",
        "fused_gather::staged",
    }
    return name.removeprefix("fused_gather::")


def segments():
    """The descriptors of this process's segments, and the sizes of its mappings of them."""
    descriptors = [
        path for path in Path("/proc/self/fd").iterdir() if MARK in os.path.realpath(path)
    ]
    ranges = re.findall(rf"^(\w+)-(\w+) .*{MARK}", Path("/proc/self/maps").read_text(), re.M)
    return descriptors, [int(end, 16) - int(start, 16) for start, end in ranges]


def profiled_names(function):
    with torch.profiler.profile() as profile:
        function()
    return [event.name for event in profile.events()]


def allocated_bytes(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    return sum(
        max(event.self_cpu_memory_usage, event.self_device_memory_usage, 0)
        for event in profile.events()
    )


def copied_numels(function):
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    copies = [event for event in profile.events() if event.name == "aten::copy_"]
    # An accumulating matmul "copies" its result onto itself, which moves nothing.
    real = (each for each in copies if getattr(each.cpu_parent, "name", "") != "aten::baddbmm_")
    return [math.prod(event.input_shapes[0]) for event in real]
