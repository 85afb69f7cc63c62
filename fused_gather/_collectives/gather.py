"""The gathers, and their local inverse."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from fused_gather import _arguments, _groups
from fused_gather._groups import Group
from fused_gather._native import native
from fused_gather._ops import ops, run, run_into


def gather_unpad(
    shard: Tensor,
    dim: int,
    size: int,
    group: Group = None,
    *,
    grad: str = "sum",
    async_op: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Joins the ranks' `torch.chunk` pieces into a tensor exactly `size` long along `dim`.

    Args:
        shard: This rank's piece. Its other dims are the same on all ranks.
        dim: The dim that is split.
        size: The length of the whole along `dim`.
        group: A process group, a 1-D mesh, `(mesh, mesh_dim)`, a group's name, or the default
            group.
        grad: "sum" reduce-scatters the gradient. "slice" takes this rank's piece of a gradient that
            is already the same on every rank.
        async_op: Whether to return at once, with a result that waits on first use.
        out: A buffer for the result, of exactly its shape, dtype and device. It may hold `shard` at
            this rank's rows. The call then has no gradient.

    Returns:
        A new, contiguous tensor: `shard`'s shape, with `size` along `dim`.

    Example:
        On 2 ranks that hold [2, 4, 8] and [2, 3, 8], `gather_unpad(shard, 1, 7)` is [2, 7, 8].
    """
    name = _groups.name_of(group)
    is_public_op = grad == "sum" and not async_op and out is None
    if is_public_op and not is_compiling():
        result = native.gather_unpad_if_plain(shard, dim, size, name)
        if result is not None:
            return result
    _arguments.check_tensor(shard)
    _arguments.check_grad(grad)
    size = _arguments.as_length("size", size)
    if is_public_op:
        return ops.gather_unpad.default(shard, dim, size, name)
    return _gather((shard, dim, size, [], grad), out, async_op, name)


def gather_ragged(
    shard: Tensor,
    dim: int,
    sizes: Sequence[int] | None = None,
    group: Group = None,
    *,
    grad: str = "sum",
    async_op: bool = False,
    out: Tensor | None = None,
    return_sizes: bool = False,
) -> Any:
    """Joins shards of any length along `dim`, in rank order.

    Args:
        shard: This rank's rows, which may be none. Its other dims are the same on all ranks.
        dim: The dim to join along.
        sizes: Every rank's length along `dim`. Without them the ranks exchange them first.
        group: As for `gather_unpad`.
        grad: As for `gather_unpad`.
        async_op: Whether to return once the sizes are known, with a result that waits on first use.
        out: As for `gather_unpad`.
        return_sizes: Whether to return `(result, sizes)`.

    Returns:
        A new, contiguous tensor: `shard`'s shape, with the sum of the sizes along `dim`.

    Example:
        On 2 ranks that hold [2, 8] and [5, 8], `gather_ragged(shard, 0)` is [7, 8].
    """
    _arguments.check_tensor(shard)
    _arguments.check_grad(grad)
    name = _groups.name_of(group)
    if sizes is None:
        lengths = ops._all_gather_lengths.default(shard.detach(), dim, grad, name)
        sizes = _arguments.received_sizes(lengths, shard.size(dim), name)
    sizes = _arguments.as_sizes("sizes", sizes)
    result = _gather((shard, dim, _arguments.total(sizes), sizes, grad), out, async_op, name)
    return (result, sizes) if return_sizes else result


def _gather(arguments: Sequence[Any], out: Tensor | None, async_op: bool, name: str) -> Tensor:
    op = ops._all_gather.default
    if out is None:
        return run(op, arguments, async_op, name)
    return run_into(out, op, ops._all_gather_into.default, arguments, async_op, name)


def take_shard(tensor: Tensor, dim: int, group: Group = None) -> Tensor:
    """Copies this rank's `torch.chunk` piece of a tensor that is the same on every rank.

    It does not communicate. Its backward gathers, so that the gradient is again the same on every
    rank: it is the inverse of `gather_unpad(..., grad="slice")` in both passes. So what made
    `tensor` already has its whole gradient, and summing that over the group, as one does for
    parameters applied to shards, multiplies it by the number of ranks.

    Args:
        tensor: The whole.
        dim: The dim to split.
        group: As for `gather_unpad`.

    Returns:
        A new, contiguous tensor, which may have no rows along `dim`.

    Example:
        On 2 ranks, `take_shard(torch.arange(7), 0)` is 0 to 3 on the first and 4 to 6 on the
        second.
    """
    _arguments.check_tensor(tensor)
    name = _groups.name_of(group)
    rows = _arguments.chunk_rows_here(_arguments.length_along(tensor, dim), name)
    return ops._take_shard.default(tensor, dim, rows, [], name)
