"""Gathers and reduce-scatters along dim 1."""

import functools
import itertools
import math

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fused_gather
from bench import measure
from bench.measure import Contender
from bench.suites.cases import Cases, as_bytes, chunk_sizes, ours, redistribute

SHAPES = ["1,7,1024", "4,127,1024", "1,2047,4096", "4,2047,1024", "8,2047,4096", "256,50257"]
DIM = 1


def padded(shard: Tensor, rows: int) -> Tensor:
    return torch.nn.functional.pad(
        shard, [0, 0] * (shard.dim() - 1 - DIM) + [0, rows - shard.size(DIM)]
    )


def all_gather(slot: Tensor) -> Tensor:
    n, name = dist.get_world_size(), dist.distributed_c10d._get_default_group().group_name
    return funcol.wait_tensor(torch.ops._c10d_functional.all_gather_into_tensor(slot, n, name))


def pad_by_hand(shard: Tensor, sizes: list[int]) -> Tensor:
    slots = all_gather(padded(shard, max(sizes))).chunk(len(sizes))
    return torch.cat(
        [slot.narrow(DIM, 0, size) for slot, size in zip(slots, sizes, strict=True)], DIM
    )


def gather_a_list(shard: Tensor, sizes: list[int]) -> Tensor:
    pieces = [shard.new_empty(shard.size(0), size, *shard.shape[2:]) for size in sizes]
    dist.all_gather(pieces, shard)
    return torch.cat(pieces, DIM)


def mpi_allgatherv(shard: Tensor, sizes: list[int]) -> Tensor:
    """One call for each outer index lands in place. For many of them, one call and a cat."""
    from mpi4py import MPI

    outer, inner = shard.size(0), shard.shape[2:]
    counts = [size * math.prod(inner) * shard.itemsize for size in sizes]
    result = shard.new_empty(outer, sum(sizes), *inner)
    if outer <= 16:
        for line, mine in zip(result, shard, strict=True):
            MPI.COMM_WORLD.Allgatherv(as_bytes(mine), [as_bytes(line), counts])
        return result
    MPI.COMM_WORLD.Allgatherv(as_bytes(shard), [as_bytes(result), [outer * c for c in counts]])
    pieces = result.view(-1).split([outer * c // shard.itemsize for c in counts])
    return torch.cat([piece.view(outer, -1, *inner) for piece in pieces], DIM)


def peers(shard: Tensor, sizes: list[int]) -> dict[str, Contender]:
    if shard.is_cuda:
        return {"uneven list": Contender(functools.partial(gather_a_list, shard, sizes))}
    if measure.under_mpirun():
        return {"Open MPI": Contender(functools.partial(mpi_allgatherv, shard, sizes))}
    return {}


def gather(full: Tensor, mesh: DeviceMesh) -> Cases:
    sizes = chunk_sizes(full.size(DIM))
    sharded = distribute_tensor(full, mesh, [Shard(DIM)], src_data_rank=None)
    shard, name = sharded.to_local(), mesh.get_group().group_name
    through_dtensor = functools.partial(redistribute, sharded, Replicate())
    op = functools.partial(torch.ops.fused_gather.gather_unpad, shard, DIM, full.size(DIM), name)
    slots = [padded(piece, sizes[0]) for piece in full.split(sizes, DIM)]
    bare = functools.partial(all_gather, slots[dist.get_rank()])
    contenders = {
        "stock": Contender(through_dtensor),
        **ours(op, mesh.device_type),
        "enable()": Contender(through_dtensor, fused_gather.enabled),
        **peers(shard, sizes),
        "bare padded": Contender(bare, expected=torch.cat(slots)),
        "clone()": Contender(full.clone),
    }
    yield str(list(full.shape)), contenders, full


def compiled(full: Tensor, mesh: DeviceMesh) -> Cases:
    torch.compiler.reset()
    sharded = distribute_tensor(full, mesh, [Shard(DIM)], src_data_rank=None)
    stock = functools.partial(torch.compile(redistribute, fullgraph=True), sharded, Replicate())
    gather = torch.compile(fused_gather.gather_unpad, fullgraph=True, dynamic=True)
    op = functools.partial(gather, sharded.to_local(), DIM, full.size(DIM))
    yield str(list(full.shape)), {"stock": Contender(stock), "op": Contender(op)}, full


def scatter(full: Tensor, mesh: DeviceMesh) -> Cases:
    partial = DTensor.from_local(full, mesh, [Partial()])
    through_dtensor = functools.partial(redistribute, partial, Shard(DIM))
    contenders = {
        "stock": Contender(through_dtensor),
        **ours(functools.partial(fused_gather.reduce_scatter_unpad, full, DIM), mesh.device_type),
        "enable()": Contender(through_dtensor, fused_gather.enabled),
    }
    mine = full.split(chunk_sizes(full.size(DIM)), DIM)[dist.get_rank()]
    yield str(list(full.shape)), contenders, mine * mesh.size()


def ragged(full: Tensor, mesh: DeviceMesh) -> Cases:
    size, n = full.size(DIM), mesh.size()
    most = min(size, size * 6 // (5 * n))
    cuts = [0, *(most + (size - most) * rank // (n - 1) for rank in range(n))]
    splits = {
        "even": chunk_sizes(size),
        "mild skew": [stop - start for start, stop in itertools.pairwise(cuts)],
        "one rank": [size] + [0] * (n - 1),
    }
    for name, sizes in splits.items():
        shard = full.split(sizes, DIM)[dist.get_rank()].contiguous()
        contenders = {
            "hand padding": Contender(functools.partial(pad_by_hand, shard, sizes)),
            **ours(
                functools.partial(fused_gather.gather_ragged, shard, DIM, sizes), mesh.device_type
            ),
            "op, sizes=None": Contender(functools.partial(fused_gather.gather_ragged, shard, DIM)),
            **peers(shard, sizes),
        }
        yield f"{list(full.shape)} {name}", contenders, full
