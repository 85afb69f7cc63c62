"""Moves a pack or an unpack across the matmuls beside it, where their other side is narrower.

A matmul treats all rows alike, so `unpack(slots) @ w` is `unpack(slots @ w)` and `pack(x @ w)` is
`pack(x) @ w`. A weight's gradient sums over rows, so it needs only both operands in the same order.
Both have zeros as padding. The wire stays the same, so ranks need not agree.
"""

import math
from typing import Any

from torch import Tensor, fx

from fused_gather import _groups
from fused_gather._compiler.rewrites import pipelines, rows
from fused_gather._compiler.rewrites.builder import Builder
from fused_gather._compiler.rewrites.orders import SlotOrder
from fused_gather._compiler.rewrites.rows import aten, value, width
from fused_gather._native import native
from fused_gather._ops import ops
from fused_gather._torch import names

# About how many multiply-adds take as long as the copy of one element.
_MULTIPLY_ADDS_PER_COPY = {"cpu": 50, "cuda": 400}


def move_copies_to_narrow_sides(graph: fx.Graph) -> None:
    packs, unpacks = (
        graph.find_nodes(op="call_function", target=op)
        for op in (ops._pack_shards.default, ops._unpack.default)
    )
    if not (packs or unpacks) or not graph.find_nodes(op="placeholder"):
        return
    builder, packed = Builder(graph), {}  # type: ignore[var-annotated]

    def order_of(full: fx.Node, dim: int, num_ranks: int) -> SlotOrder | None:
        shape = value(full).shape
        if (
            dim == len(shape) - 1
            or not all(map(names.has_hint, shape))
            or not builder.knows(*shape)
            or pipelines.are_on(value(full).device)
        ):
            return None
        return SlotOrder(builder, list(shape[:-1]), dim, num_ranks, packed)

    # Packs first: a weight's gradient can use the narrow copies that they leave.
    for node in packs:
        given = rows.arguments_of(node)
        if order := order_of(given["tensor"], given["dim"], _groups.size_of(given["group_name"])):
            _move_pack(order, node, given)
    for node in unpacks:
        given = rows.arguments_of(node)
        if order := order_of(node, given["dim"], given["num_ranks"]):
            _move_unpack(order, node, given["staging"])


def _pays(order: SlotOrder, full: fx.Node, copied: list[fx.Node], narrow: list[fx.Node]) -> bool:
    """The matmuls now run over the padding too. Either answer is right, so hints may decide."""
    widths = [width(node) for node in (full, *narrow)]
    if not (all(map(names.has_hint, widths)) and order.builder.knows(*widths)):
        return False
    wide, *columns = map(names.hint_of, widths)
    valid = math.prod(map(names.hint_of, order.lengths))
    padding = names.hint_of(order.slot_rows) * order.num_ranks - valid
    saved = valid * (wide - sum(names.hint_of(width(node)) for node in copied))
    cost = padding * wide * sum(columns) / _MULTIPLY_ADDS_PER_COPY[value(full).device.type]
    return saved > cost and all(map(_has_aligned_rows, (full, *narrow)))


def _has_aligned_rows(node: fx.Node) -> bool:
    """Guards on a symbolic width."""
    row_bytes = width(node) * value(node).itemsize
    return bool(row_bytes > 0) and bool(row_bytes % native.slot_align_bytes == 0)


def _matmuls_behind(node: fx.Node) -> list[fx.Node] | None:
    """If the node is made of matmuls alone, and nothing else needs any part of it."""
    if len(rows.readers(node)) != 1:
        return None
    if rows.left_operand(node) is not None:
        return [node]
    if not (rows.keeps_rows(node) or node.target is rows.CAST or rows.is_sum(node)):
        return None
    inputs = [each for each in node.all_input_nodes if isinstance(value(each), Tensor)]
    parts = [_matmuls_behind(each) for each in inputs]
    return None if None in parts else [matmul for part in parts for matmul in part or []]


def _move_pack(order: SlotOrder, pack: fx.Node, given: dict[str, Any]) -> None:
    builder, full, own_rows = order.builder, given["tensor"], value(given["rows"])
    if not builder.knows(own_rows) or (matmuls := _matmuls_behind(full)) is None:
        return
    operands = list(map(rows.left_operand, matmuls))
    is_matrix = names.statically_known_true(math.prod(order.lengths) == order.lengths[order.dim])
    if is_matrix and _has_aligned_rows(full):
        # No copy at all: given the product itself, slot_fusion.py has it written in place.
        if value(product := rows.beneath_views(full)).dim() == 2:
            pack.args = product, 0, *pack.args[2:]
            builder.prune(full)
        return
    if not _pays(order, full, operands, operands):
        return

    def in_slot_order(node: Any) -> Any:
        if not isinstance(value(node), Tensor):
            return node
        if (operand := rows.left_operand(node)) is not None:
            product = order.multiply(node, order.pack(node, operand, own_rows, given["group_name"]))
            # Flat, or Inductor would turn a sum of two into an addmm, which copies one of them.
            return builder.call(node, aten.view.default, product, [-1])
        if rows.keeps_rows(node):
            return in_slot_order(node.args[0])
        return builder.call(node, node.target, *map(in_slot_order, node.args), **node.kwargs)

    builder.replace(pack, in_slot_order(full))


def _move_unpack(order: SlotOrder, unpack: fx.Node, staging: fx.Node) -> None:
    uses = list(rows.uses(unpack))
    if not uses or len({user for user, *_ in uses}) < len(uses):
        return  # the rows times themselves
    narrow, copied = [], []
    for user, read, transposed in uses:
        if rows.sums_rows(user, transposed):
            continue
        is_product = rows.is_product(user, read, transposed)
        narrow.append(user if is_product else rows.summed_with(user, read, transposed))
        if narrow[-1] is None or user.args.count(read) > 1:
            return
        if is_product or order.key(narrow[-1]) not in order.packed:
            copied.append(narrow[-1])
    if _pays(order, unpack, copied, narrow):
        shape = [order.slot_rows * order.num_ranks, width(unpack)]
        order.redirect(unpack, order.builder.call(unpack, aten.view.default, staging, shape), uses)
