"""Shows torch's async tensor parallel the patterns that it fuses, at any length.

Its pipelines want a matmul right after a gather or right before a reduce-scatter, on equal shards.
With the split dim first, all padding lies at the tail, and the matmul can simply run over it.

A pipeline does not talk to a plain collective, and these rows are not in a plain call's order. So
this pass reads only the graph's structure, which is the same on all ranks, and never a length.
"""

from typing import Any

from torch import fx

from fused_gather import _groups
from fused_gather._chunk import chunk_rows, shape_with
from fused_gather._compiler import rows
from fused_gather._compiler.builder import Builder
from fused_gather._compiler.orders import DENSE, RowsFirst
from fused_gather._compiler.rows import aten, value, width
from fused_gather._native import native
from fused_gather._ops import ops
from fused_gather._torch import compiler, names


def are_on(group_name: str) -> bool:
    return (
        names.inductor_config._micro_pipeline_tp
        and (not compiler.is_exporting() or compiler.is_packaging())
        and names.symmetric_memory().is_symm_mem_enabled_for_group(group_name)
    )


def expose_matmuls(graph: fx.Graph) -> None:
    if not names.inductor_config._micro_pipeline_tp or not graph.find_nodes(op="placeholder"):
        return
    builder, packed = Builder(graph), {}  # type: ignore[var-annotated]

    def order_of(full: fx.Node, given: dict[str, Any]) -> RowsFirst | None:
        shape, name = value(full).shape, given["group_name"]
        if given["dim"] == len(shape) - 1 or not (builder.knows(*shape) and are_on(name)):
            return None
        return RowsFirst(builder, list(shape[:-1]), given["dim"], _groups.size_of(name), packed)

    for pack in graph.find_nodes(op="call_function", target=ops._pack_shards.default):
        given = rows.arguments_of(pack)
        if order := order_of(given["tensor"], given):
            _expose_producer(order, pack, given)
    for pad in graph.find_nodes(op="call_function", target=ops._pad_shard.default):
        steps = _steps_after(pad, ops._unpack.default)
        if steps and (order := order_of(steps[-1], rows.arguments_of(pad))):
            _expose_consumers(order, pad, *steps[-3:])


def _steps_after(node: fx.Node, last: Any) -> list[fx.Node]:
    """The nodes that lead from this one to `last`, if nothing branches off."""
    steps = [node]
    while len(users := rows.readers(steps[-1])) == 1 and len(steps) <= 4:
        steps += users
        if users[0].target is last:
            return steps
    return []


def _resend(order: RowsFirst, start: fx.Node, wait: fx.Node, matrix: fx.Node) -> None:
    """Lets the collective send this matrix instead."""
    before = start.all_input_nodes[0]
    start.update_arg(0, matrix)
    with value(start).fake_mode:
        for node in (start, wait):
            node.meta["val"] = node.target(*fx.node.map_arg(node.args, value))  # type: ignore[operator]
            node.meta.pop("tensor_meta", None)
            node.meta.pop("eager_input_vals", None)
    order.builder.prune(before)


def _expose_consumers(
    order: RowsFirst, pad: fx.Node, start: fx.Node, wait: fx.Node, unpack: fx.Node
) -> None:
    builder, columns, uses = order.builder, width(unpack), list(rows.uses(unpack))
    users = [user for user, *_ in uses]
    uses = [use for use in uses if users.count(use[0]) == 1]
    products = [use for use in uses if rows.is_product(*use)]
    if not any(rows.beneath_views(read) is unpack for _, read, _ in products):
        return
    given, numel = rows.arguments_of(pad), order.slot_rows * columns
    unit = native.slot_align_bytes // value(pad).itemsize
    is_aligned = names.statically_known_true(numel % unit == 0)
    slot = builder.call(pad, *order.to_front()[:1], given["shard"], order.to_front()[1])
    slot_numel = numel if is_aligned else chunk_rows(numel, unit) * unit
    slot = builder.call(pad, pad.target, slot, 0, given["size"], slot_numel, given["group_name"])
    if not is_aligned:
        slot = builder.call(pad, aten.slice.Tensor, slot, 0, 0, numel)
    _resend(
        order, start, wait, builder.call(pad, aten.view.default, slot, [order.slot_rows, columns])
    )
    sums = [use for use in uses if rows.sums_rows(use[0], use[2]) or rows.summed_with(*use)]
    order.redirect(unpack, wait, products + sums)
    if unpack.users:
        builder.replace(unpack, order.unpack(unpack, wait))


def _terms(node: fx.Node) -> list[fx.Node] | None:
    """The matmuls of which the node is the sum, if nothing else needs any of them."""
    if len(rows.readers(node)) != 1:
        return None
    if node.target is aten.mm.default:
        return [node]
    if rows.keeps_rows(node):
        return _terms(node.all_input_nodes[0])
    if not rows.is_sum(node) or node.kwargs:
        return None
    left, right = map(_terms, node.args)  # type: ignore[arg-type]
    is_alike = left and right and value(left[0]).dtype == value(right[0]).dtype
    return left + right if is_alike else None  # type: ignore[operator]


def _expose_producer(order: RowsFirst, pack: fx.Node, given: dict[str, Any]) -> None:
    builder, full, own_rows = order.builder, given["tensor"], value(given["rows"])
    steps = _steps_after(pack, names.c10d.wait_tensor.default)
    if len(steps) != 3 or not builder.knows(own_rows):
        return
    _, start, wait = steps
    if (matmul := rows.beneath_views(full)).target is aten._scaled_mm.default:
        if len(rows.readers(matmul)) != 1 or len(rows.readers(full)) != 1:
            return
        operand, weight, scale, *rest = matmul.args
        if value(scale).dim() == 2 and not names.statically_known_true(width(scale) == 1):  # type: ignore[arg-type]
            return  # scales for blocks of rows
        if not names.statically_known_true(value(scale).numel() == 1):
            scale = order.pack(matmul, scale)  # type: ignore[arg-type]
        operand = order.pack(matmul, operand)  # type: ignore[arg-type]
        product = builder.call(
            matmul, matmul.target, operand, weight, scale, *rest, **matmul.kwargs
        )
    elif terms := _terms(full):
        operands = [order.pack(term, rows.left_operand(term)) for term in terms]
        operand, weight = operands[0], terms[0].args[1]
        if len(terms) > 1:  # one pipeline takes one matmul
            operand = builder.call(full, aten.cat.default, operands, 1)
            weight = builder.call(full, aten.cat.default, [term.args[1] for term in terms])
        product = builder.call(full, aten.mm.default, operand, weight)
    else:
        return

    shape, size = list(value(full).shape), order.lengths[order.dim]
    if compiler.is_packaging():  # which no guard ties to this rank
        checked = shape_with(shape, order.dim, own_rows), order.dim, size, value(full).device
        builder.call(pack, ops._check_shard.default, *checked, given["group_name"])
    users = list(wait.users)
    _resend(order, start, wait, product)
    back = order.from_front(chunk_rows(size, order.num_ranks), own_rows, shape[-1])
    if names.statically_known_true(own_rows == 0):
        # The pipeline replaces the first wait. This one keeps it alive though its result is unused.
        back.insert(1, (wait.target,))
    shard = builder.chain(wait, wait, *back, DENSE, (aten.view.default, [-1]))
    for user in users:
        user.replace_input_with(wait, shard)
