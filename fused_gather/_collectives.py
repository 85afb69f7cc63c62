"""The public collectives."""

from collections.abc import Sequence

import torch
import torch.distributed._functional_collectives as funcol
from torch import Tensor

from fused_gather import _groups
from fused_gather._checks import check_dim, refuse_dtensor
from fused_gather._chunk import shard_extent
from fused_gather._groups import Group
from fused_gather._ops import ops

_INT64_MAX = 2**63 - 1


def gather_unpad(
    shard: Tensor,
    dim: int,
    size: int,
    group: Group = None,
    *,
    grad: str = "sum",
    async_op: bool = False,
) -> Tensor:
    """Concatenates the ranks' `torch.chunk` pieces into a tensor exactly `size` long along `dim`.

    `grad="sum"` reduce-scatters the gradient. `grad="slice"` takes this rank's piece of a gradient
    that is already the same on every rank. With `async_op`, the result waits on first use.
    """
    refuse_dtensor(shard)
    _check_grad(grad)
    _check_length("size", size)
    name = _groups.name_of(group)
    if async_op and not torch.compiler.is_compiling():
        return funcol._maybe_wrap_tensor(ops._all_gather(shard, dim, size, [], grad, True, name))
    if grad == "sum":
        return ops.gather_unpad.default(shard, dim, size, name)
    return ops._all_gather.default(shard, dim, size, [], grad, False, name)


def reduce_scatter_unpad(
    tensor: Tensor, dim: int, group: Group = None, *, op: str = "sum", async_op: bool = False
) -> Tensor:
    """Reduces `tensor` over the ranks and returns this rank's `torch.chunk` piece along `dim`.

    `op` is "sum", "avg", "product", "min" or "max"; the first two have a gradient.
    """
    refuse_dtensor(tensor)
    name = _groups.name_of(group)
    rows = _chunk_rows_here(tensor, dim, name)
    if async_op and not torch.compiler.is_compiling():
        return funcol._maybe_wrap_tensor(ops._reduce_scatter(tensor, dim, rows, [], op, True, name))
    return ops._reduce_scatter.default(tensor, dim, rows, [], op, False, name)


def take_shard(tensor: Tensor, dim: int, group: Group = None) -> Tensor:
    """Copies this rank's `torch.chunk` piece of a tensor that is the same on every rank.

    It does not communicate. Its backward gathers, so that the gradient is again the same on
    every rank: it is the inverse of `gather_unpad(..., grad="slice")` in both directions.
    """
    refuse_dtensor(tensor)
    name = _groups.name_of(group)
    return ops._take_shard.default(tensor, dim, _chunk_rows_here(tensor, dim, name), [], name)


def gather_ragged(
    shard: Tensor,
    dim: int,
    sizes: Sequence[int] | None = None,
    group: Group = None,
    *,
    grad: str = "sum",
) -> Tensor:
    """Concatenates shards of any length along `dim`, in rank order.

    `sizes` holds every rank's length. Without it the ranks exchange them first.
    """
    refuse_dtensor(shard)
    _check_grad(grad)
    name = _groups.name_of(group)
    if sizes is None:
        sizes = exchange_lengths(_length(shard, dim), name, shard.device)
    sizes = _as_list(sizes)
    return ops._all_gather.default(shard, dim, sum(sizes), sizes, grad, False, name)


def reduce_scatter_ragged(
    tensor: Tensor, dim: int, sizes: Sequence[int], group: Group = None, *, op: str = "sum"
) -> Tensor:
    """Reduces `tensor` over the ranks and returns this rank's `sizes[rank]` rows along `dim`."""
    refuse_dtensor(tensor)
    name = _groups.name_of(group)
    sizes = _as_list(sizes)
    rank = _groups.rank_in(name)
    rows = sizes[rank] if rank < len(sizes) else 0  # the op reports a short list
    return ops._reduce_scatter.default(tensor, dim, rows, sizes, op, False, name)


def exchange_lengths(length: int, group_name: str, device: torch.device) -> list[int]:
    """Every rank's `length`. Only a group with no CPU backend has to wait for the GPU."""
    mine = torch.full(
        (1,), length, dtype=torch.int64, device="cpu" if _groups.serves_cpu(group_name) else device
    )
    lengths = ops.gather_unpad.default(mine, 0, _groups.size_of(group_name), group_name).tolist()
    if torch.compiler.is_compiling():
        for other in lengths:
            torch._check(other >= 0)
        torch._check(lengths[_groups.rank_in(group_name)] == length)
    return lengths


def _length(tensor: Tensor, dim: int) -> int:
    if torch.compiler.is_compiling():
        check_dim(tensor, dim)
    # The op reports a bad dim, and can tell the peers too.
    return tensor.size(dim) if -tensor.dim() <= dim < tensor.dim() else 0


def _chunk_rows_here(tensor: Tensor, dim: int, group_name: str) -> int:
    num_ranks, rank = _groups.size_of(group_name), _groups.rank_in(group_name)
    return shard_extent(_length(tensor, dim), num_ranks, rank)[0]


def _check_grad(grad: str) -> None:
    if grad not in ("sum", "slice"):
        raise ValueError(f"grad is {grad!r}; use 'sum' or 'slice'")


def _check_length(name: str, value: int) -> None:
    # The op checks the rest, but such a value cannot even reach it.
    if not torch.compiler.is_compiling() and type(value) is int and abs(value) > _INT64_MAX:
        raise ValueError(f"{name} is {value}, which overflows 64 bits; pass a tensor's length")


def _as_list(sizes: Sequence[int]) -> list[int]:
    if isinstance(sizes, Tensor):
        raise TypeError("sizes is a tensor; pass its tolist()")
    if len(sizes) == 0:
        raise ValueError("sizes is empty; pass one size for each rank")
    _check_length("the sum of sizes", sum(sizes))
    return list(sizes)
