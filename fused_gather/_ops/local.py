"""The rows of the ops that do not communicate."""

from torch import Tensor

from fused_gather import _groups
from fused_gather._ops.reduce_scatter import shard_fake
from fused_gather._ops.row import Call, Row, ops


def _gather_gradient(call: Call, grad: Tensor) -> Tensor:
    size = call.input_shape[call.dim]
    return ops._all_gather.default(
        grad, call.dim, size, call.sizes, "slice", False, call.group_name
    )


def _slots_fake(call: Call) -> Tensor:
    return call.input.new_empty(_groups.size_of(call.group_name) * call.slot_numel)


ROWS = [
    Row(ops._take_shard.default, shard_fake, dims=("dim",), adjoint=_gather_gradient),
    Row(ops._pad_shard.default, lambda call: call.input.new_empty(call.slot_numel)),
    Row(ops._pack.default, lambda call: call.input.new_empty(call.num_ranks * call.slot_numel)),
    Row(ops._pack_shards.default, _slots_fake),
    Row(ops._unpack.default, lambda call: call.input.new_empty(call.shape)),
]
