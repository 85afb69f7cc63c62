"""Lets the kernel that makes or reads a tensor use a collective's buffer in place of it."""

import functools
import math
from typing import Any

import torch
from torch import fx

from fused_gather import _groups
from fused_gather._chunk import shape_with
from fused_gather._compiler.rewrites import slot_indexing
from fused_gather._compiler.rewrites.rows import aten, readers
from fused_gather._compiler.safety import ledger
from fused_gather._ops import ops
from fused_gather._torch import compiler, names


@functools.cache
def register() -> None:
    lowering = names.inductor("lowering")
    for op, lower in [
        (ops._pad_shard.default, _pad_shard),
        (ops._pack_shards.default, _pack),
        (ops._unpack.default, _unpack),
    ]:
        opaque = lowering.fallback_handler(op)
        lowering.register_lowering(op, type_promotion_kind=None)(
            lambda *args, lower=lower, opaque=opaque: lower(*args) or opaque(*args)
        )


def _pad_shard(shard: Any, dim: int, size: Any, slot_numel: Any, group_name: str) -> Any:
    """Its check, and the shard followed by zeros."""
    ir, graph, shape = names.inductor("ir"), _graph(), shard.get_size()
    # The guard holds for every valid call. It keeps an invalid one within the slot.
    if not (_is_unwritten(shard) and graph.sizevars.guard_or_false(slot_numel >= math.prod(shape))):
        return None
    if ledger.checks_shard(graph, shape[dim]):
        return _with_zeros(shard, slot_numel)
    check = ops._check_shard.default, list(shape), dim, size, shard.get_device(), group_name
    checked, slot = ir.FallbackKernel.create(*check), _with_zeros(shard, slot_numel)
    # Nothing is sent before the check.
    graph.additional_buffer_deps[slot.data.data.get_operation_name()].add(checked.get_name())
    return slot


def _pack(tensor: Any, dim: int, own_rows: Any, slot_numel: Any, group_name: str) -> Any:
    """With one line, a pack only adds rows of zeros."""
    (rank, num_ranks), shape = _groups.place_in(group_name), tensor.get_size()
    rows = slot_indexing.full_rows(shape[dim], num_ranks)
    is_one_line = _equals(math.prod(shape[:dim]), 1)
    is_pointwise = isinstance(_beneath_views(tensor), names.inductor("ir:Pointwise"))
    is_fusible = is_pointwise and slot_indexing.suits(shape, dim, tensor.get_dtype())
    if not (
        _equals(slot_numel, math.prod(shape_with(shape, dim, rows)))
        and (_is_unwritten(tensor) if is_one_line else is_fusible)
        and _needs_no_check(own_rows, shape[dim], rows, rank)
    ):
        return None
    if not is_one_line:
        slots = slot_indexing.pack(tensor, dim, num_ranks)
    elif is_pointwise and not _equals(rows * num_ranks, shape[dim]):
        slots = slot_indexing.pad(tensor, dim, rows * num_ranks)
    else:
        return _with_zeros(tensor, slot_numel * num_ranks)
    slots.realize()
    return names.inductor("lowering:view")(slots, [slot_numel * num_ranks])


def _needs_no_check(own_rows: Any, size: Any, rows: Any, rank: int) -> bool:
    """A saved program may hold another rank's rows, and then needs the op's check."""
    holds = _graph().sizevars.guard_or_false
    is_own = _equals(own_rows, size - rank * rows) and holds(own_rows <= rows)
    if not is_own and _equals(own_rows, rows):
        is_own = holds(size >= (rank + 1) * rows)
    # A backward graph takes them from a shard that the forward one has checked.
    return (is_own or _graph().is_backward) and not compiler.is_packaging()


def _unpack(staging: Any, shape: list[Any], dim: int, num_ranks: int) -> Any:
    """A matmul's result, as narrow_copies.py leaves it."""
    padded = shape_with(shape, dim, slot_indexing.full_rows(shape[dim], num_ranks) * num_ranks)
    if (
        isinstance(_beneath_views(staging), names.inductor("ir:ExternKernelOut"))
        and slot_indexing.suits(shape, dim, staging.get_dtype())
        and _equals(staging.get_numel(), math.prod(padded))
        and _is_read_pointwise(_graph().current_node)
    ):
        return slot_indexing.unpack(staging, shape, dim, num_ranks)
    return None


def _is_read_pointwise(node: fx.Node) -> bool:
    def is_fused(user: Any) -> bool:
        if getattr(user.target, "is_view", False):
            return _is_read_pointwise(user)
        is_copy = user.target in (aten.constant_pad_nd.default, aten.cat.default)
        return is_copy or torch.Tag.pointwise in getattr(user.target, "tags", ())

    return all(map(is_fused, readers(node)))


def _graph() -> Any:
    return names.inductor("virtualized:V").graph


def _equals(left: Any, right: Any) -> bool:
    return _graph().sizevars.statically_known_equals(left, right)


def _with_zeros(tensor: Any, numel: Any) -> Any:
    """A flat buffer that starts with the tensor. Unlike a `cat`, this has no guard on whether zeros
    follow, and the tensor's kernel keeps its loops, so it still fuses with those before it."""
    ir, graph = names.inductor("ir"), _graph()
    like = {"dtype": tensor.get_dtype(), "device": tensor.get_device()}
    used, whole = math.prod(tensor.get_size()), ir.FixedLayout(size=[numel], stride=[1], **like)
    parts = [(tensor, 0)]
    if not _equals(numel, used):
        parts.append((names.inductor("lowering:full")([numel - used], 0, **like), used))
    concat = ir.ConcatKernel(name=None, layout=whole, inputs=[])
    storage = ir.StorageBox(concat)
    for part, offset in parts:
        strides = ir.FlexibleLayout.contiguous_strides(part.get_size())
        layout = ir.FixedLayout(size=part.get_size(), stride=strides, offset=offset, **like)
        place = ir.ReinterpretView(data=storage, layout=layout)
        concat.inputs.append(concat.realize_into(part, place))
    concat.name, concat.inputs = graph.register_buffer(concat), concat.unwrap_storage(concat.inputs)
    graph.register_operation(concat)
    return ir.TensorBox(storage)


def _is_unwritten(tensor: Any) -> bool:
    """Whether Inductor can still say where it goes. Any other needs the copy either way."""
    ir = names.inductor("ir")
    if isinstance(getattr(tensor.data, "data", None), ir.ExternKernelOut):
        return ir.ConcatKernel.can_realize_into_without_copy(tensor)
    return isinstance(_beneath_views(tensor), ir.Pointwise | ir.ComputedBuffer)


def _beneath_views(tensor: Any) -> Any:
    ir = names.inductor("ir")
    while isinstance(tensor, ir.MutableBox | ir.BaseView):
        tensor = tensor.data
    return tensor
