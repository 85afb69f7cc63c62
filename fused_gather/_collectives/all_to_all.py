"""The all-to-alls: split along one dim, join along another."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_gather import _arguments, _groups
from fused_gather._groups import Group
from fused_gather._ops import ops, run


def all_to_all_unpad(
    shard: Tensor,
    gather_dim: int,
    size: int,
    scatter_dim: int,
    group: Group = None,
    *,
    async_op: bool = False,
) -> Tensor:
    """Turns a `torch.chunk` piece along `gather_dim` into the piece along `scatter_dim`.

    Its gradient is the same call with the dims swapped.

    Args:
        shard: This rank's piece along `gather_dim`. Its other dims are the same on all ranks.
        gather_dim: The dim that is split now, and whole in the result.
        size: The length of the whole along `gather_dim`.
        scatter_dim: The dim that is whole now, and split in the result.
        group: As for `gather_unpad`.
        async_op: Whether to return at once, with a result that waits on first use.

    Returns:
        A new, contiguous tensor: `shard`'s shape, with `size` along `gather_dim` and this rank's
        rows along `scatter_dim`.

    Example:
        On 2 ranks that hold [4, 5] and [3, 5], `all_to_all_unpad(shard, 0, 7, 1)` is [7, 3] on the
        first and [7, 2] on the second.
    """
    _arguments.check_tensor(shard)
    size = _arguments.as_length("size", size)
    name = _groups.name_of(group)
    if _is_one_dim(shard, gather_dim, scatter_dim):
        rows = _arguments.chunk_rows_here(size, name)
    else:
        rows = _arguments.chunk_rows_here(_arguments.length_along(shard, scatter_dim), name)
    arguments: Any = shard, gather_dim, size, scatter_dim, rows, [], []
    return run(ops._all_to_all.default, arguments, async_op, name)


def all_to_all_ragged(
    shard: Tensor,
    gather_dim: int,
    scatter_dim: int,
    send_sizes: Sequence[int],
    recv_sizes: Sequence[int] | None = None,
    group: Group = None,
    *,
    async_op: bool = False,
    return_sizes: bool = False,
) -> Any:
    """Sends rank `r` the next `send_sizes[r]` rows along `scatter_dim`, and joins what arrives
    along `gather_dim`, in rank order.

    With one dim for both this is a token exchange, and each rank has its own `send_sizes`. With
    two, `send_sizes` and `recv_sizes` are the same on all ranks. The gradient is the same call with
    the dims and the sizes swapped.

    Args:
        shard: What this rank sends. Only its length along `gather_dim` may differ between ranks.
        gather_dim: The dim to join along.
        scatter_dim: The dim to split.
        send_sizes: How many rows each rank gets. They add up to `shard.size(scatter_dim)`.
        recv_sizes: The length along `gather_dim` of what each rank sends here. Without them the
            ranks exchange them first.
        group: As for `gather_unpad`.
        async_op: Whether to return once the sizes are known, with a result that waits on first use.
        return_sizes: Whether to return `(result, recv_sizes)`.

    Returns:
        A new, contiguous tensor, with the sum of `recv_sizes` along `gather_dim`.

    Example:
        Tokens go to their experts' ranks, and come back:

            routed, sizes = all_to_all_ragged(tokens, 0, 0, counts, return_sizes=True)
            tokens = all_to_all_ragged(expert(routed), 0, 0, sizes, counts)
    """
    _arguments.check_tensor(shard)
    name = _groups.name_of(group)
    send_sizes = _arguments.as_sizes("send_sizes", send_sizes)
    own_rows = _arguments.own_entry(send_sizes, name)
    is_one_dim = _is_one_dim(shard, gather_dim, scatter_dim)
    if recv_sizes is None:
        lengths = ops._all_to_all_lengths.default(
            shard.detach(), gather_dim, scatter_dim, send_sizes, name
        )
        own_length = own_rows if is_one_dim else shard.size(gather_dim)
        recv_sizes = _arguments.received_sizes(lengths, own_length, name)
    recv_sizes = _arguments.as_sizes("recv_sizes", recv_sizes)
    size = _arguments.total(recv_sizes)
    rows = size if is_one_dim else own_rows
    arguments = shard, gather_dim, size, scatter_dim, rows, send_sizes, recv_sizes
    result = run(ops._all_to_all.default, arguments, async_op, name)
    return (result, recv_sizes) if return_sizes else result


def _is_one_dim(tensor: Tensor, a: int, b: int) -> bool:
    return abs(a - b) in (0, tensor.dim())
