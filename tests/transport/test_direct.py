"""The direct transport's set-up, memory and life cycle."""

import ctypes
import gc
import os
import random
import resource
import stat
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from fused_gather import gather_ragged, gather_unpad, reduce_scatter_unpad
from tests.support.programs import build_and_run
from tests.support.ranks import Ranks
from tests.support.transports import check_gather, segments, transport_of
from tests.support.world import World, assert_same_bytes, on_ranks


def live_through_groups():
    group = dist.new_group()
    assert transport_of(group) == "direct"
    gather_unpad(torch.zeros(2**22), 0, 2**23, group)
    (descriptor,), (size,) = segments()
    assert size <= 2 * 4 * 2**20
    status = descriptor.stat()
    assert stat.S_IMODE(status.st_mode) == 0o600 and status.st_nlink == 0
    assert status.st_blocks * 512 >= status.st_size  # reserved, so no SIGBUS later
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert segments() == ([], [])


@pytest.mark.core
def test_memory_is_fixed_private_nameless_and_released_with_the_group():
    with Ranks(2) as ranks:
        ranks.run(live_through_groups)


def remake_the_default_group(folder):
    rank, names = dist.get_rank(), set()
    for generation, size in enumerate((3, 3, 2)):
        dist.destroy_process_group()
        assert segments() == ([], [])
        if rank >= size:
            return
        dist.init_process_group("gloo", f"file://{folder}/{generation}", rank=rank, world_size=size)
        names.add(dist.group.WORLD.group_name)
        check_gather(seed=generation)
        assert len(segments()[1]) == 1
    assert len(names) == 1


@pytest.mark.core
def test_a_group_made_again_under_the_same_name(tmp_path):
    with Ranks(3) as ranks:
        ranks.run(remake_the_default_group, {"folder": tmp_path})


def expect_fallback(reason):
    assert transport_of() == "staged" and segments() == ([], [])
    os.environ["FUSED_GATHER_TRANSPORT"] = "direct"
    with pytest.raises(RuntimeError, match=f"cannot share memory \\({reason}.*auto or staged"):
        check_gather()


def with_no_room():
    if dist.get_rank() == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
    expect_fallback("rank 0: no room")


def enter_a_container(path, options):
    """Mounts a tmpfs over `path`, for this process alone."""
    libc = ctypes.CDLL(None, use_errno=True)
    new_mounts, new_user, recursive_private = 0x20000, 0x10000000, 0x44000
    return (
        (libc.unshare(new_mounts) == 0 or libc.unshare(new_user | new_mounts) == 0)
        and libc.mount(None, b"/", None, recursive_private, None) == 0
        and libc.mount(b"tmpfs", path.encode(), b"tmpfs", 0, options.encode()) == 0
    )


def hide_rank_0():
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    if dist.get_rank() != 2:
        return True
    # As on another host: the same process number, but another process, with other files.
    folder = Path(f"/proc/{pids[0]}")
    if not enter_a_container(str(folder), "size=1m"):
        return False
    (folder / "fd").mkdir()
    (folder / "other").write_bytes(b"")
    for descriptor in range(256):
        (folder / "fd" / str(descriptor)).symlink_to(folder / "other")
    return True


def test_all_fall_back_together_without_room():
    with Ranks(3) as ranks:
        ranks.run(with_no_room)


def test_all_fall_back_together_when_one_rank_is_elsewhere():
    with Ranks(3) as ranks:
        if not all(ranks.run(hide_rank_0)):
            pytest.skip("needs the right to make a mount namespace")
        ranks.run(expect_fallback, {"reason": "rank 2: cannot reach rank 0's memory"})


def gather_128_mib():
    assert transport_of() == "direct"
    result = gather_unpad(torch.full((2**24,), float(dist.get_rank())), 0, 2**25)
    assert result.sum(dtype=torch.float64) == 2**24


def test_a_small_dev_shm_is_no_limit():
    with Ranks(2) as ranks:
        if not all(ranks.run(enter_a_container, {"path": "/dev/shm", "options": "size=64m"})):
            pytest.skip("needs the right to make a mount namespace")
        ranks.run(gather_128_mib)


@on_ranks(3, paths=("direct",))
def test_several_groups_from_several_threads(world):
    groups = [dist.new_group(members) for members in ([0, 1], [1, 2], [0, 1, 2], [0, 1, 2])]
    mine = [group for group in groups if isinstance(group, dist.ProcessGroup)]
    finished = []

    def work(group):
        for seed in range(30):
            check_gather(group, seed)
        finished.append(group)

    threads = [threading.Thread(target=work, args=(group,)) for group in mine]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(finished) == len(mine)


@on_ranks(2, paths=("direct",))
def test_backward_on_another_thread(world):
    """Autograd has its own threads only for accelerators, so start one."""
    full = world.data(2, 7)
    shard = world.shard(full, 1).clone().requires_grad_()
    thread = threading.Thread(target=gather_unpad(shard, 1, 7).backward, args=(full,))
    thread.start()
    thread.join()
    assert_close(shard.grad, 2 * shard)


class LooksAround(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        with pytest.raises(RuntimeError, match="forked child"):
            check_gather()
        return segments() == ([], [])


@on_ranks(2, paths=("direct",))
def test_forked_data_loaders_neither_hold_nor_use_the_memory(world):
    check_gather()
    loader = torch.utils.data.DataLoader(
        LooksAround(), num_workers=2, multiprocessing_context="fork"
    )
    for seed, is_clean in enumerate(loader):
        assert is_clean
        check_gather(seed=seed)
    check_gather()


def soak(calls):
    world = World(dist.get_world_size(), "direct")
    common, own = random.Random(0), random.Random(1 + world.rank)
    for seed in range(calls):
        if own.random() < 0.2:
            time.sleep(own.choice([1e-5, 3e-4, 3e-3]))
        size = common.choice([0, 1, 7, 130, 2500])
        full = world.data(common.choice([1, 3]), size, 33, dtype=torch.int32, seed=seed)
        kind = common.random()
        if kind < 0.4:
            assert_same_bytes(gather_unpad(world.shard(full, 1), 1, size), full)
        elif kind < 0.7:
            expected = world.shard(full, 1) * sum(range(world.size))
            assert_same_bytes(reduce_scatter_unpad(full * world.rank, 1), expected)
        elif kind < 0.9:
            cuts = sorted(common.randint(0, size) for _ in range(world.size - 1))
            assert_same_bytes(gather_ragged(full.tensor_split(cuts, 1)[world.rank], 1), full)
        else:
            with pytest.raises(ValueError, match="cannot run this collective"):
                gather_unpad(world.shard(full, 1), 1, size + (world.rank == 1))


@pytest.mark.slow
@pytest.mark.parametrize("num_ranks", [2, 8])
def test_a_soak_of_mixed_calls_with_random_delays(num_ranks):
    with Ranks(num_ranks) as ranks:
        ranks.run(soak, {"calls": 4000 // num_ranks}, {"FUSED_GATHER_TRANSPORT": "direct"})


@pytest.mark.slow
def test_the_shared_memory_protocol_under_tsan(tmp_path):
    sources = "tests/transport/channel_race.cpp", "csrc/transport/direct/channel.cpp"
    assert build_and_run(tmp_path, "thread", *sources) == "5000 steps\n"
