"""The path that a GPU takes where there is no kernel, on CPU tensors."""

import itertools
import os

import torch

import fused_gather as fg
from fused_gather._native import native
from tests.support.ranks import Ranks
from tests.support.world import World, assert_same_bytes


def beside_a_rank_with_the_kernel(folder):
    world = World(3, "staged")
    os.environ |= world.environment
    native.explain_missing_kernel("found no nvcc")
    native.pretend_kernel_is_missing_on_cpu(world.rank > 0)
    log = folder / str(world.rank)
    with log.open("w") as errors:
        os.dup2(errors.fileno(), 2)
        for dtype, shape in itertools.product(
            (torch.uint8, torch.bfloat16, torch.float64), [(2, 7, 5), (3, 2, 4), (2, 9001, 3)]
        ):
            full, size = world.data(*shape, dtype=dtype), shape[1]
            shard, sizes = world.shard(full, 1).contiguous(), [size - 1, 0, 1]
            piece = full.split(sizes, 1)[world.rank]
            assert_same_bytes(fg.gather_unpad(shard, 1, size), full)
            assert_same_bytes(fg.gather_ragged(piece, 1), full)
            assert_same_bytes(fg.reduce_scatter_unpad(full, 1, op="max"), shard)
            assert_same_bytes(fg.reduce_scatter_ragged(full, 1, sizes, op="max"), piece)
            term = full if world.rank == 1 else torch.zeros_like(full)
            assert_same_bytes(fg.reduce_scatter_unpad(term, 1), shard)
            assert_same_bytes(fg.reduce_scatter_ragged(term, 1, sizes), piece)
            assert_same_bytes(fg.all_to_all_unpad(shard, 1, size, 2), world.shard(full, 2))
    return [line for line in log.read_text().splitlines() if "fused_gather copies" in line]


def test_torchs_ops_send_the_same_bytes_and_warn_once(tmp_path):
    with Ranks(3) as ranks:
        with_kernel, *without = ranks.run(beside_a_rank_with_the_kernel, {"folder": tmp_path})
    assert with_kernel == []
    for (message,) in without:
        assert "slower than its kernel: found no nvcc" in message
