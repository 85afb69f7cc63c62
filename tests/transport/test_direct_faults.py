"""The direct transport when a rank dies, stalls or is interrupted."""

import datetime
import gc
import os
import resource
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fused_gather import gather_unpad
from tests.support.ranks import Ranks
from tests.support.transports import check_gather, segments


def expect_failure(pattern, group=None):
    """Twice, because the group must stay failed."""
    for _ in range(2):
        with pytest.raises(dist.DistBackendError, match=pattern):
            check_gather(group)


def lose_rank_2(how):
    check_gather()
    dist.barrier()
    if dist.get_rank() == 2:
        if how == "killed with a forked child" and os.fork() == 0:
            time.sleep(8)
            os._exit(0)
        if how == "exits":
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    if dist.get_rank() == 0:
        time.sleep(2)  # rank 1 waits for this one first, and must still notice
    start = time.monotonic()
    expect_failure("rank 2 of 3 died")
    return time.monotonic() - start


@pytest.mark.core
@pytest.mark.parametrize("how", ["killed", "exits", "killed with a forked child"])
def test_survivors_name_a_dead_peer(how):
    with Ranks(3) as ranks:
        *waits, _ = ranks.run(lose_rank_2, {"how": how}, dying=[2])
    assert max(waits) < 2  # before rank 0 even arrived; the promise is 5 s


def lose_the_creator_in_the_middle_of_a_call():
    rank = dist.get_rank()
    shard = torch.full((2**24,), rank, dtype=torch.int32)
    gather_unpad(shard, 0, 3 * 2**24)
    if rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
    with pytest.raises(dist.DistBackendError, match="rank 0 of 3 died"):
        for _ in range(10000):
            assert gather_unpad(shard, 0, 3 * 2**24)[2**24 - 1 :: 2**24].tolist() == [0, 1, 2]


def release_the_memory():
    assert segments() != ([], [])
    dist.destroy_process_group()
    gc.collect()
    assert segments() == ([], [])


def test_the_creator_of_the_memory_dies_in_the_middle_of_a_call():
    with Ranks(3) as ranks:
        ranks.run(lose_the_creator_in_the_middle_of_a_call, dying=[0])
        ranks.run(release_the_memory, dying=[0])


def stall():
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    check_gather(group)
    if dist.get_rank() == 1:
        dist.barrier()  # until the peers have given up
    start, cpu_start = time.monotonic(), time.process_time()
    expect_failure(
        "rank 1 of 3 timed out: after 2000 ms it had posted step 1, expected step 2", group
    )
    if dist.get_rank() != 1:
        assert time.monotonic() - start > 1
        assert time.process_time() - cpu_start < 0.5  # it slept
        dist.barrier()
    check_gather()  # other groups are not affected


def test_a_stalled_peer_raises_at_the_groups_timeout():
    with Ranks(3) as ranks:
        ranks.run(stall)


def press_ctrl_c():
    check_gather()
    if dist.get_rank() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            check_gather()
    dist.barrier()
    expect_failure("rank 0 of 2 was interrupted")


@pytest.mark.core
def test_ctrl_c_interrupts_a_wait():
    with Ranks(2) as ranks:
        ranks.run(press_ctrl_c)


def destroy_on_one_rank():
    group = dist.new_group()
    check_gather(group)
    dist.barrier()
    if dist.get_rank() == 1:
        dist.destroy_process_group(group)
        del group
        gc.collect()
    else:
        expect_failure("rank 1 of 2 died, or destroyed the group", group)


def test_a_peer_that_destroyed_the_group():
    with Ranks(2) as ranks:
        ranks.run(destroy_on_one_rank)


def run_out_of_memory():
    check_gather()
    shard = torch.zeros(2**25)
    dist.barrier()
    if dist.get_rank() == 1:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**26, used + 2**26))
    with pytest.raises(RuntimeError, match=r"allocate|rank 1 of 2 was interrupted, or failed"):
        gather_unpad(shard, 0, 2**26)
    expect_failure("rank 1 of 2 was interrupted, or failed")


def test_a_peer_that_cannot_allocate_its_result():
    with Ranks(2) as ranks:
        ranks.run(run_out_of_memory)


def wait_in_a_wrapped_group():
    dist.set_debug_level(dist.DebugLevel.DETAIL)  # wraps the backend of each new group
    stall()


def test_the_timeout_under_torch_distributed_debug():
    with Ranks(3) as ranks:
        ranks.run(wait_in_a_wrapped_group)
