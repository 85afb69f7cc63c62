"""Lets the kernel that makes a tensor write it straight into a collective's buffer."""

import functools
import math
from typing import Any

import torch

from fused_gather import _groups
from fused_gather._chunk import shape_with
from fused_gather._ops import ops
from fused_gather._torch import compiler, names


@functools.cache
def register() -> None:
    lowering = names.inductor("lowering")
    for op, lower in [(ops._pad_shard.default, _pad_shard), (ops._pack_shards.default, _pack)]:
        opaque = lowering.fallback_handler(op)
        lowering.register_lowering(op, type_promotion_kind=None)(
            lambda *args, lower=lower, opaque=opaque: lower(*args) or opaque(*args)
        )


def _pad_shard(shard: Any, dim: int, size: Any, slot_numel: Any, group_name: str) -> Any:
    """Its check, and a concatenation with zeros."""
    ir, graph, shape = names.inductor("ir"), _graph(), shard.get_size()
    # The guard holds for every valid call. It keeps an invalid one within the slot.
    if not (_is_unwritten(shard) and graph.sizevars.guard_or_false(slot_numel >= math.prod(shape))):
        return None
    check = ops._check_shard.default, list(shape), dim, size, shard.get_device(), group_name
    checked = ir.FallbackKernel.create(*check)
    rows = _full_rows(size, _groups.size_of(group_name))
    if not _is_one_line(shape, dim, rows, slot_numel):
        shard, dim, rows = _flat(shard, math.prod(shape)), 0, slot_numel
    slot = _with_zeros(shard, dim, rows)
    # Nothing is sent before the check.
    graph.additional_buffer_deps[slot.data.data.get_operation_name()].add(checked.get_name())
    return _flat(slot, slot_numel)


def _pack(tensor: Any, dim: int, own_rows: Any, slot_numel: Any, group_name: str) -> Any:
    """With one line, a pack only adds rows of zeros."""
    (rank, num_ranks), shape = _groups.place_in(group_name), tensor.get_size()
    rows, sizevars = _full_rows(shape[dim], num_ranks), _graph().sizevars
    if not (_is_one_line(shape, dim, rows, slot_numel) and _is_unwritten(tensor)):
        return None
    # A saved program may hold another rank's rows, and then needs the op's check.
    is_own = sizevars.statically_known_equals(own_rows, shape[dim] - rank * rows)
    is_own = is_own and sizevars.guard_or_false(own_rows <= rows)
    if not is_own and sizevars.statically_known_equals(own_rows, rows):
        is_own = sizevars.guard_or_false(shape[dim] >= (rank + 1) * rows)
    # A backward graph takes them from a shard that the forward one has checked.
    if not (is_own or _graph().is_backward) or compiler.is_packaging():
        return None
    return _flat(_with_zeros(tensor, dim, rows * num_ranks), slot_numel * num_ranks)


def _graph() -> Any:
    return names.inductor("virtualized:V").graph


def _full_rows(size: Any, num_ranks: int) -> Any:
    return names.FloorDiv(size + num_ranks - 1, num_ranks)


def _is_one_line(shape: list[Any], dim: int, rows: Any, slot_numel: Any) -> bool:
    """And whether a slot ends with a row."""
    equals = _graph().sizevars.statically_known_equals
    row_numel = math.prod(shape[dim + 1 :])
    return equals(math.prod(shape[:dim]), 1) and equals(slot_numel, rows * row_numel)


def _flat(tensor: Any, numel: Any) -> Any:
    return names.inductor("lowering:view")(tensor, [numel])


def _with_zeros(tensor: Any, dim: int, length: Any) -> Any:
    """Unlike a `cat`, this has no guard on whether there are any."""
    ir, shape, parts = names.inductor("ir"), tensor.get_size(), [tensor]
    if not _graph().sizevars.statically_known_equals(length, shape[dim]):
        like = {"dtype": tensor.get_dtype(), "device": tensor.get_device()}
        tail = shape_with(shape, dim, length - shape[dim])
        parts.append(names.inductor("lowering:full")(tail, 0, **like))
    # It asks the node, which it takes for a cat's, whether any input is channels-last.
    with _graph().set_current_node(torch.fx.Graph().call_function(torch.cat, ([],))):
        return ir.TensorBox(ir.ConcatKernel.create(parts, dim))


def _is_unwritten(tensor: Any) -> bool:
    """Whether Inductor can still say where it goes. Any other needs the copy either way."""
    ir = names.inductor("ir")
    if isinstance(getattr(tensor.data, "data", None), ir.ExternKernelOut):
        return ir.ConcatKernel.can_realize_into_without_copy(tensor)
    while isinstance(tensor, ir.MutableBox | ir.BaseView):
        tensor = tensor.data
    return isinstance(tensor, ir.Pointwise | ir.ComputedBuffer)
