"""The reduce-scatters."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_gather import _arguments, _groups
from fused_gather._groups import Group
from fused_gather._ops import ops, run, run_into


def reduce_scatter_unpad(
    tensor: Tensor,
    dim: int,
    group: Group = None,
    *,
    op: str = "sum",
    async_op: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Reduces `tensor` over the ranks and returns this rank's `torch.chunk` piece along `dim`.

    Args:
        tensor: This rank's term. Its shape is the same on all ranks.
        dim: The dim to split.
        group: As for `gather_unpad`.
        op: "sum", "avg", "product", "min" or "max". The first two have a gradient.
        async_op: Whether to return at once, with a result that waits on first use.
        out: A buffer for the result, of exactly its shape, dtype and device. It may be this rank's
            rows of `tensor`. The call then has no gradient.

    Returns:
        A new, contiguous tensor, which may have no rows along `dim`.

    Example:
        On 2 ranks, `reduce_scatter_unpad(torch.ones(7), 0)` is four twos on the first and three on
        the second.
    """
    _arguments.check_tensor(tensor)
    name = _groups.name_of(group)
    rows = _arguments.chunk_rows_here(_arguments.length_along(tensor, dim), name)
    return _reduce_scatter((tensor, dim, rows, [], op), out, async_op, name)


def reduce_scatter_ragged(
    tensor: Tensor,
    dim: int,
    sizes: Sequence[int],
    group: Group = None,
    *,
    op: str = "sum",
    async_op: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Reduces `tensor` over the ranks and returns this rank's `sizes[rank]` rows along `dim`.

    Args:
        tensor: This rank's term. Its shape is the same on all ranks.
        dim: The dim to split.
        sizes: How many rows each rank gets. They add up to `tensor.size(dim)`.
        group: As for `gather_unpad`.
        op: As for `reduce_scatter_unpad`.
        async_op: As for `reduce_scatter_unpad`.
        out: As for `reduce_scatter_unpad`.

    Returns:
        A new, contiguous tensor: `tensor`'s shape, with `sizes[rank]` along `dim`.

    Example:
        On 2 ranks, `reduce_scatter_ragged(torch.ones(7), 0, [2, 5])` is two twos on the first and
        five on the second.
    """
    _arguments.check_tensor(tensor)
    name = _groups.name_of(group)
    sizes = _arguments.as_sizes("sizes", sizes)
    rows = _arguments.own_entry(sizes, name)
    return _reduce_scatter((tensor, dim, rows, sizes, op), out, async_op, name)


def _reduce_scatter(
    arguments: Sequence[Any], out: Tensor | None, async_op: bool, name: str
) -> Tensor:
    op = ops._reduce_scatter.default
    if out is None:
        return run(op, arguments, async_op, name)
    return run_into(out, op, ops._reduce_scatter_into.default, arguments, async_op, name)
