"""The all-to-all's rows of the table."""

from typing import Any

from torch import Tensor

from fused_gather import _groups
from fused_gather._chunk import shape_with, shard_extent
from fused_gather._ops.all_gather import checked_size, lengths_fake
from fused_gather._ops.row import Call, Row, ops
from fused_gather._torch import names

_DIMS = "gather_dim", "scatter_dim"


def _fake(call: Call) -> Tensor:
    shape = shape_with(call.input_shape, call.gather_dim, checked_size(call, call.gather_dim))
    return call.input.new_empty(shape_with(shape, call.scatter_dim, call.rows))


def _adjoint(call: Call, grad: Tensor) -> Tensor:
    # Along one dim, torch.chunk's split moves nothing, and the whole is longer than the input.
    moves_nothing = not call.send_sizes and (call.gather_dim - call.scatter_dim) % grad.dim() == 0
    swapped = call.arguments(
        input=grad,
        gather_dim=call.scatter_dim,
        size=call.size if moves_nothing else call.input_shape[call.scatter_dim],
        scatter_dim=call.gather_dim,
        rows=call.input_shape[call.gather_dim],
        send_sizes=call.recv_sizes,
        recv_sizes=call.send_sizes,
        async_op=False,
    )
    return ops._all_to_all.default(*swapped)


def _stands_for(call: Call) -> tuple[Any, tuple[Any, ...]]:
    n = _groups.size_of(call.group_name)

    def chunks(size: int) -> list[int]:
        return [shard_extent(size, n, rank)[0] for rank in range(n)]

    received = call.recv_sizes or chunks(call.size)
    sent = call.send_sizes or chunks(call.input_shape[call.scatter_dim])
    return names.c10d.all_to_all_single.default, (received, sent, call.group_name)


def _lengths_stand_for(call: Call) -> tuple[Any, tuple[Any, ...]]:
    ones = [1] * _groups.size_of(call.group_name)
    return names.c10d.all_to_all_single.default, (ones, ones, call.group_name)


ROW = Row(
    ops._all_to_all.default,
    _fake,
    dims=_DIMS,
    adjoint=_adjoint,
    stands_for=_stands_for,
    started=ops._all_to_all.started,
)
LENGTHS = Row(
    ops._all_to_all_lengths.default,
    lengths_fake,
    dims=_DIMS,
    result_is_batched=False,
    stands_for=_lengths_stand_for,
    started=ops._all_to_all_lengths.started,
)
