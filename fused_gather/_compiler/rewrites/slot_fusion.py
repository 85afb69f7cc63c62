"""Lets the kernel that makes a tensor write it straight into a collective's buffer."""

import functools
import math
from typing import Any

from fused_gather import _groups
from fused_gather._chunk import shape_with
from fused_gather._compiler.safety import ledger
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
    has_tail = not sizevars.statically_known_equals(rows * num_ranks, shape[dim])
    if has_tail and isinstance(_beneath_views(tensor), names.inductor("ir:Pointwise")):
        padded = _masked(tensor, dim, rows * num_ranks)
        return names.inductor("lowering:view")(padded, [slot_numel * num_ranks])
    return _with_zeros(tensor, slot_numel * num_ranks)


def _graph() -> Any:
    return names.inductor("virtualized:V").graph


def _full_rows(size: Any, num_ranks: int) -> Any:
    return names.FloorDiv(size + num_ranks - 1, num_ranks)


def _is_one_line(shape: list[Any], dim: int, rows: Any, slot_numel: Any) -> bool:
    """And whether a slot ends with a row."""
    equals = _graph().sizevars.statically_known_equals
    row_numel = math.prod(shape[dim + 1 :])
    return equals(math.prod(shape[:dim]), 1) and equals(slot_numel, rows * row_numel)


def _with_zeros(tensor: Any, numel: Any) -> Any:
    """A flat buffer that starts with the tensor. Unlike a `cat`, this has no guard on whether zeros
    follow, and the tensor's kernel keeps its loops, so it still fuses with those before it."""
    ir, graph = names.inductor("ir"), _graph()
    like = {"dtype": tensor.get_dtype(), "device": tensor.get_device()}
    used, whole = math.prod(tensor.get_size()), ir.FixedLayout(size=[numel], stride=[1], **like)
    parts = [(tensor, 0)]
    if not graph.sizevars.statically_known_equals(numel, used):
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


def _masked(tensor: Any, dim: int, length: Any) -> Any:
    """The tensor and rows of zeros after it, from one kernel."""
    ir, shape, load = names.inductor("ir"), tensor.get_size(), tensor.make_loader()
    below = names.inductor("lowering:range_mask_high")

    def element(index: Any) -> Any:
        return ir.ops.masked(below(index[dim], shape[dim]), lambda: load(index), 0.0)

    like = {"dtype": tensor.get_dtype(), "device": tensor.get_device()}
    padded = ir.Pointwise.create(inner_fn=element, ranges=shape_with(shape, dim, length), **like)
    padded.realize()
    return padded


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
