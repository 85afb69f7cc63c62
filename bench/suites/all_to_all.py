"""All-to-alls: from dim 1 to dim 2 as in Ulysses attention, and a token exchange."""

import functools
import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import fused_gather
from bench import measure
from bench.measure import Contender
from bench.suites.cases import Cases, as_bytes, chunk_sizes, ours, redistribute

HEAD_SHAPES = ["1,15,9,64", "2,2047,31,128"]
TOKEN_SHAPES = ["64,1024", "4096,2048"]
# Takes the output, the input, and each one's lengths along dim 0.
Exchange = Callable[[Tensor, Tensor, list[int], list[int]], object]


def mpi_alltoallv(output: Tensor, sent: Tensor, received: list[int], sizes: list[int]) -> None:
    from mpi4py import MPI

    row_bytes = math.prod(sent.shape[1:]) * sent.itemsize
    MPI.COMM_WORLD.Alltoallv(
        [as_bytes(sent), [size * row_bytes for size in sizes]],
        [as_bytes(output), [size * row_bytes for size in received]],
    )


def by_hand(run: Callable[[Exchange], Tensor], device: str) -> dict[str, Contender]:
    exchanges: dict[str, Exchange] = {"by hand": dist.all_to_all_single}
    if device == "cpu" and measure.under_mpirun():
        exchanges["Open MPI"] = mpi_alltoallv
    return {name: Contender(functools.partial(run, each)) for name, each in exchanges.items()}


def heads(full: Tensor, mesh: DeviceMesh) -> Cases:
    rows, columns, rank = chunk_sizes(full.size(1)), chunk_sizes(full.size(2)), dist.get_rank()
    sharded = distribute_tensor(full, mesh, [Shard(1)], src_data_rank=None)
    shard, expected = sharded.to_local(), full.split(columns, 2)[rank].contiguous()
    shapes = [piece.shape for piece in expected.split(rows, 1)]
    received = [shape.numel() for shape in shapes]

    def with_copies(exchange: Exchange) -> Tensor:
        """One pass to pack and one to unpack."""
        pieces = shard.split(columns, 2)
        sizes = [piece.numel() for piece in pieces]
        sent, output = shard.new_empty(shard.numel()), shard.new_empty(expected.numel())
        for slot, piece in zip(sent.split(sizes), pieces, strict=True):
            slot.view(piece.shape).copy_(piece)
        exchange(output, sent, received, sizes)
        slots = zip(output.split(received), shapes, strict=True)
        return torch.cat([slot.view(shape) for slot, shape in slots], 1)

    through_dtensor = functools.partial(redistribute, sharded, Shard(2))
    op = functools.partial(fused_gather.all_to_all_unpad, shard, 1, full.size(1), 2)
    contenders = {
        **by_hand(with_copies, mesh.device_type),
        "stock": Contender(through_dtensor),
        **ours(op, mesh.device_type),
        "enable()": Contender(through_dtensor, fused_gather.enabled),
        "clone()": Contender(expected.clone),
    }
    yield str(list(full.shape)), contenders, expected


def tokens(full: Tensor, mesh: DeviceMesh) -> Cases:
    """Each rank holds as many tokens as `full` has rows."""
    count, n, rank = len(full), mesh.size(), dist.get_rank()
    few = count // (10 * (n - 1))
    splits = {"even": chunk_sizes(count), "90% to one": [count - few * (n - 1)] + [few] * (n - 1)}
    for name, sizes in splits.items():
        expected = torch.cat([full.split(sizes)[rank] + peer for peer in range(n)])
        yield f"{list(full.shape)} {name}", _token_contenders(full + rank, sizes), expected


def _token_contenders(sent: Tensor, sizes: list[int]) -> dict[str, Contender]:
    received = [sizes[dist.get_rank()]] * len(sizes)

    def without_copies(exchange: Exchange) -> Tensor:
        output = sent.new_empty(sum(received), *sent.shape[1:])
        exchange(output, sent, received, sizes)
        return output

    op = functools.partial(fused_gather.all_to_all_ragged, sent, 0, 0, sizes)
    return {
        **by_hand(without_copies, sent.device.type),
        **ours(functools.partial(op, received), sent.device.type),
        "op, recv_sizes=None": Contender(op),
    }
