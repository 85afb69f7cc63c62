"""Moves a pack or an unpack across the matmuls beside it, where their other side is narrower.

A matmul treats all rows alike, so `unpack(slots) @ w` is `unpack(slots @ w)` and `pack(x @ w)` is
`pack(x) @ w`. A weight's gradient sums over rows, so it needs only both operands in the same order.
Both have zeros as padding.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fused_gather import _groups
from fused_gather._inductor import rows
from fused_gather._inductor.rows import Builder, Split, aten, value, width
from fused_gather._ops import ops
from fused_gather._torch import names

# About how many multiply-adds take as long as the copy of one element.
_MULTIPLY_ADDS_PER_COPY = {"cpu": 50, "cuda": 400}
_CAST = torch.ops.prims.convert_element_type.default


def move_copies_to_narrow_sides(graph: fx.Graph) -> bool:
    """Returns whether anything changed."""
    packs, unpacks = (
        graph.find_nodes(op="call_function", target=op)
        for op in (ops._pack_shards.default, ops._unpack.default)
    )
    if not packs and not unpacks:
        return False
    builder = Builder(graph)
    # Packs first: a weight's gradient can use the narrow copies that they leave.
    changed = False
    for move, nodes in [(_move_pack, packs), (_move_unpack, unpacks)]:
        for node in nodes:
            if move(builder, node):
                names.sort_topologically(graph)
                # What was replaced must not count as a user of the next.
                graph.eliminate_dead_code(builder.must_stay)
                changed = True
    return changed


def _split_of(builder: Builder, full: fx.Node, dim: int, n: int, slot_numel: Any) -> Split | None:
    shape = value(full).shape
    if dim == len(shape) - 1 or not rows.has_aligned_rows(full):
        return None
    lengths = tuple(builder.size(length) for length in shape[:-1])
    if slot_numel is None or None in lengths or not all(map(names.has_hint, shape)):
        return None
    return Split(lengths, dim, n, slot_numel, int(shape[-1]))


def _pays(full: fx.Node, split: Split, copied_columns: int, multiplied_columns: int) -> bool:
    """The matmuls now run over the padding too. Ranks need not agree, so a hint may decide."""
    valid = math.prod(map(names.hint_of, value(full).shape[:-1]))
    padding = names.hint_of(value(split.slot_numel)) // split.width * split.num_ranks - valid
    saved = (
        valid * (split.width - copied_columns) * _MULTIPLY_ADDS_PER_COPY[value(full).device.type]
    )
    return saved > padding * split.width * multiplied_columns


def _left_operand(node: fx.Node) -> Any:
    """That of a matmul which treats its rows alike, or None."""
    if node.target is aten.mm.default:
        return node.args[0]
    if node.target is aten.addmm.default and value(node.args[0]).dim() == 1:
        return node.args[1]
    return None


def _with_left_operand(builder: Builder, matmul: fx.Node, operand: fx.Node) -> fx.Node:
    *bias, _, weight = matmul.args
    return builder.call(matmul, matmul.target, *bias, operand, weight, **matmul.kwargs)  # type: ignore[arg-type]


def _is_sum(node: fx.Node) -> bool:
    return node.target is aten.add.Tensor and all(
        isinstance(term := value(each), Tensor)
        and names.statically_known_true(term.numel() == value(node).numel())
        for each in node.args
    )


def _matmuls_behind(node: fx.Node) -> list[fx.Node] | None:
    """If the node is made of matmuls alone, and nothing else needs any part of it."""
    if sum(isinstance(user.meta.get("val"), Tensor | None) for user in node.users) != 1:
        return None
    if (operand := _left_operand(node)) is not None:
        return [node] if rows.has_aligned_rows(operand) else None
    if not (rows.keeps_rows(node) or node.target is _CAST or _is_sum(node)):
        return None
    inputs = [each for each in node.all_input_nodes if isinstance(value(each), Tensor)]
    parts = [_matmuls_behind(each) for each in inputs]
    return None if None in parts else [matmul for part in parts for matmul in part or []]


def _move_pack(builder: Builder, pack: fx.Node) -> bool:
    given = rows.arguments_of(pack)
    full, n = given["tensor"], _groups.size_of(given["group_name"])
    split = _split_of(builder, full, given["dim"], n, given["slot_numel"])
    if split is None or (matmuls := _matmuls_behind(full)) is None:
        return False
    columns = sum(int(width(_left_operand(matmul))) for matmul in matmuls)
    if not _pays(full, split, columns, columns):
        return False

    def in_slot_order(node: Any) -> Any:
        if not isinstance(value(node), Tensor):
            return node
        if (operand := _left_operand(node)) is not None:
            product = _with_left_operand(builder, node, builder.pack(node, operand, split, pack))
            # Flat, or Inductor would turn a sum of two into an addmm, which copies one of them.
            return builder.call(node, aten.view.default, product, [-1])
        if rows.keeps_rows(node):
            return in_slot_order(node.args[0])
        return builder.call(node, node.target, *map(in_slot_order, node.args), **node.kwargs)

    pack.replace_all_uses_with(in_slot_order(full))
    return True


def _uses(node: fx.Node, transposed: bool = False) -> Iterator[tuple[fx.Node, fx.Node, bool]]:
    """Each user of the node's rows, what it reads, and whether that is their transpose."""
    for user in node.users:
        if rows.is_transpose(user):
            yield from _uses(user, not transposed)
        elif user.target is _CAST or (not transposed and rows.keeps_rows(user)):
            yield from _uses(user, transposed)
        elif isinstance(user.meta.get("val"), Tensor | None | tuple | list):
            yield user, node, transposed


def _summed_with(user: fx.Node, read: fx.Node, transposed: bool) -> Any:
    """For `rows.T @ other` or `other.T @ rows`, the other matrix."""
    if user.target is not aten.mm.default or user.args[not transposed] is not read:
        return None
    other: Any = user.args[transposed]
    if transposed:
        return other
    return other.args[0] if rows.is_transpose(other) else None


def _sums_rows(user: Any, transposed: bool) -> bool:
    """As the gradient of a bias does."""
    is_sum = user.target is aten.sum.dim_IntList and not transposed
    return is_sum and value(user.args[0]).dim() == 2 and user.args[1] == [0]


def _move_unpack(builder: Builder, unpack: fx.Node) -> bool:
    given = rows.arguments_of(unpack)
    n = given["num_ranks"]
    slot_numel = builder.size(value(given["staging"]).numel() // n)
    if (split := _split_of(builder, unpack, given["dim"], n, slot_numel)) is None:
        return False
    uses = list(_uses(unpack))
    if len({user for user, *_ in uses}) < len(uses):
        return False  # the rows times themselves
    copied = multiplied = 0
    for user, read, transposed in uses:
        if _sums_rows(user, transposed):
            continue
        is_product = not transposed and _left_operand(user) is read and user.args.count(read) == 1
        narrow = user if is_product else _summed_with(user, read, transposed)
        if narrow is None or not rows.has_aligned_rows(narrow) or user.args.count(read) > 1:
            return False
        multiplied += int(width(narrow))
        copied += 0 if builder.is_packed(narrow, split) and not is_product else int(width(narrow))
    if not uses or not _pays(unpack, split, copied, multiplied):
        return False

    slots = {unpack: builder.as_matrix(unpack, given["staging"], split, split.width)}

    def in_slot_order(node: Any) -> fx.Node:
        if node not in slots:
            source = in_slot_order(node.args[0])
            is_view = rows.keeps_rows(node)
            slots[node] = (
                source if is_view else builder.call(node, node.target, source, *node.args[1:])
            )
        return slots[node]

    for user, read, transposed in uses:
        ours = in_slot_order(read)
        if _sums_rows(user, transposed):
            user.replace_input_with(read, ours)
        elif (other := _summed_with(user, read, transposed)) is None:
            product = _with_left_operand(builder, user, ours)
            user.replace_all_uses_with(builder.unpack(user, product, split))
        elif transposed:
            user.args = ours, builder.pack(user, other, split, None)
        else:
            packed = builder.pack(user, other, split, None)
            user.args = builder.call(user, aten.permute.default, packed, [1, 0]), ours
    return True
