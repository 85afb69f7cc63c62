"""Lets the kernel that makes a shard write it straight into its slot."""

import functools
import math
from typing import Any

import torch

from fused_gather._ops import ops
from fused_gather._torch import names


@functools.cache
def register() -> None:
    """Replaces the opaque `_pad_shard` by its check, and a concatenation with zeros."""
    lowering, ir, virtualized = map(names.inductor, ["lowering", "ir", "virtualized:V"])
    pad_shard = ops._pad_shard.default
    check = ops._check_shard.default

    @lowering.register_lowering(pad_shard, type_promotion_kind=None)
    def _(shard: Any, dim: int, size: Any, slot_numel: Any, group_name: str) -> Any:
        sizevars, shape, device = virtualized.graph.sizevars, shard.get_size(), shard.get_device()
        tail = slot_numel - math.prod(shape)
        # The guard holds for every valid call. It keeps an invalid one within the slot.
        if not (_is_unwritten(ir, shard) and sizevars.guard_or_false(tail >= 0)):
            return lowering.fallback_handler(pad_shard)(shard, dim, size, slot_numel, group_name)
        checked = ir.FallbackKernel.create(check, list(shape), dim, size, device, group_name)
        parts = [lowering.view(shard, [math.prod(shape)])]
        if not sizevars.statically_known_equals(tail, 0):
            parts.append(lowering.full([tail], 0, dtype=shard.get_dtype(), device=device))
        # It asks the node, which it takes for a cat's, whether any input is channels-last.
        with virtualized.graph.set_current_node(torch.fx.Graph().call_function(torch.cat, ([],))):
            slot = ir.ConcatKernel.create(parts, 0)
        # Nothing is sent before the check.
        virtualized.graph.additional_buffer_deps[slot.data.get_operation_name()].add(
            checked.get_name()
        )
        return ir.TensorBox(slot)


def _is_unwritten(ir: Any, tensor: Any) -> bool:
    """Whether Inductor computes it itself. A library's result needs the copy either way."""
    while isinstance(tensor, ir.MutableBox | ir.BaseView):
        tensor = tensor.data
    return isinstance(tensor, ir.Pointwise | ir.ComputedBuffer)
