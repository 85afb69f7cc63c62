"""Async TP: replaces a collective and the matmuls beside it by the op that overlaps them.

With the split dim first, all padding lies at the tail, and a matmul can simply run over it. These
rows are not in a plain call's order, so all ranks must replace the same calls. This pass therefore
reads only the graph's structure, and runs before any pass that chooses by a length or a timing.

Torch's own pass never finds one of our collectives, which it would fuse by such choices: where this
one leaves a collective, it also leaves the copy between it and any matmul.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx

from fused_gather import _groups
from fused_gather._chunk import chunk_rows, shape_with
from fused_gather._compiler.rewrites import rows
from fused_gather._compiler.rewrites.builder import Builder
from fused_gather._compiler.rewrites.orders import DENSE, RowsFirst
from fused_gather._compiler.rewrites.rows import aten, value, width
from fused_gather._native import native
from fused_gather._ops import ops
from fused_gather._torch import compiler, names, symmetric_memory

# The ops take [outer, rows, inner, width].
_AS_4D = (aten.unsqueeze.default, 0), (aten.unsqueeze.default, 2)


def are_on(device: torch.device) -> bool:
    return names.inductor_config._micro_pipeline_tp and symmetric_memory.exists_on(device)


def overlap_matmuls(graph: fx.Graph) -> None:
    if not names.inductor_config._micro_pipeline_tp or not graph.find_nodes(op="placeholder"):
        return
    builder, packed = Builder(graph), {}  # type: ignore[var-annotated]

    def order_of(full: fx.Node, given: dict[str, Any]) -> RowsFirst | None:
        shape, name = value(full).shape, given["group_name"]
        if given["dim"] == len(shape) - 1 or not builder.knows(*shape):
            return None
        order = RowsFirst(builder, list(shape[:-1]), given["dim"], _groups.size_of(name), packed)
        return order if are_on(value(full).device) else None

    for pack in graph.find_nodes(op="call_function", target=ops._pack_shards.default):
        given = rows.arguments_of(pack)
        if order := order_of(given["tensor"], given):
            _fuse_producer(order, pack, given)
    for pad in graph.find_nodes(op="call_function", target=ops._pad_shard.default):
        steps = _steps_after(pad, ops._unpack.default)
        if steps and (order := order_of(steps[-1], rows.arguments_of(pad))):
            _mark_consumers(order, pad, *steps[-3:])


def _steps_after(node: fx.Node, last: Any) -> list[fx.Node]:
    """The nodes that lead from this one to `last`, if nothing branches off."""
    steps = [node]
    while len(users := rows.readers(steps[-1])) == 1 and len(steps) <= 4:
        steps += users
        if users[0].target is last:
            return steps
    return []


def _mark_consumers(
    order: RowsFirst, pad: fx.Node, start: fx.Node, wait: fx.Node, unpack: fx.Node
) -> None:
    builder, columns, uses = order.builder, width(unpack), list(rows.uses(unpack))
    users = [user for user, *_ in uses]
    uses = [use for use in uses if users.count(use[0]) == 1]
    products = [use for use in uses if rows.is_product(*use)]
    direct = [user for user, read, _ in products if rows.beneath_views(read) is unpack]
    # Which graph gets a matmul of the other pass can depend on lengths.
    if rows.is_forward(start) not in map(rows.is_forward, direct):
        return
    given, numel = rows.arguments_of(pad), order.slot_rows * columns
    unit = native.slot_align_bytes // value(pad).itemsize
    is_aligned = names.statically_known_true(numel % unit == 0)
    slot = builder.call(pad, *order.to_front()[:1], given["shard"], order.to_front()[1])
    slot_numel = numel if is_aligned else chunk_rows(numel, unit) * unit
    slot = builder.call(pad, pad.target, slot, 0, given["size"], slot_numel, given["group_name"])
    if not is_aligned:
        slot = builder.call(pad, aten.slice.Tensor, slot, 0, 0, numel)
    before = start.all_input_nodes[0]
    start.update_arg(0, builder.call(pad, aten.view.default, slot, [order.slot_rows, columns]))
    builder.refresh(start, wait)
    builder.prune(before)
    sums = [use for use in uses if rows.sums_rows(use[0], use[2]) or rows.summed_with(*use)]
    order.redirect(unpack, wait, products + sums)
    if unpack.users:
        builder.replace(unpack, order.unpack(unpack, wait))
    _register_fusion()
    for user in wait.users:
        if user.target is aten.mm.default and user.args[0] is wait:
            user.target = ops._matmul_after_gather.default


@torch.library.custom_op("fused_gather::_matmul_after_gather", mutates_args=())
def _matmul_after_gather(whole: Tensor, weight: Tensor) -> Tensor:
    """A matmul that no pass of torch's knows. It joins its gather only after the graph is split in
    forward and backward, since a checkpoint may recompute only some of a gather's matmuls."""
    return torch.mm(whole, weight)


_matmul_after_gather.register_fake(torch.mm)


@functools.cache
def _register_fusion() -> None:
    matcher = names.inductor("pattern_matcher")
    matcher.register_graph_pattern(
        matcher.CallFunctionVarArgs(ops._matmul_after_gather.default),
        pass_dict=names.inductor("fx_passes.post_grad:pass_patterns")[0],
    )(lambda match, whole, weight: _fuse_consumers(whole))


def _fuse_consumers(wait: fx.Node) -> None:
    start: Any = wait.args[0] if wait.target is names.c10d.wait_tensor.default else None
    if getattr(start, "target", None) is not names.c10d.all_gather_into_tensor.default:
        return
    later = {wait}
    for node in wait.graph.nodes:
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
    marked = (user for user in wait.users if user.target is ops._matmul_after_gather.default)
    if not (matmuls := [each for each in marked if each.args[1] not in later]):
        return

    builder, (matrix, num_ranks, name) = Builder(wait.graph), start.args
    for each in matmuls:
        _hoist(each.all_input_nodes[1], start)
    if names.is_symbolic(size := value(wait).size(0)):
        slot_rows = builder.call(start, aten.sym_size.int, matrix, 0)
        size = builder.call(start, operator.mul, slot_rows, num_ranks)
    shard, weights = builder.chain(wait, matrix, *_AS_4D), [each.args[1] for each in matmuls]
    fused = builder.call(start, ops._pipelined_gather_matmul.default, shard, size, weights, name)
    # The wait keeps the op alive on a rank that needs none of its results.
    steps = [[(wait.target,), (aten.squeeze.dims, [1, 2])]]
    steps += [[(aten.squeeze.dims, [0, 2])]] * len(matmuls)
    results = [builder.chain(wait, fused, (operator.getitem, i), *s) for i, s in enumerate(steps)]
    for old, new in reversed(list(zip([wait, *matmuls], results, strict=True))):
        old.replace_all_uses_with(new)
        wait.graph.erase_node(old)
    wait.graph.erase_node(start)


def _hoist(node: fx.Node, before: fx.Node) -> None:
    """With all that it needs. The collective itself stays in its place among the others."""
    needed, left = set(), [node]
    while left:
        if (each := left.pop()) > before and each not in needed:
            needed.add(each)
            left += each.all_input_nodes
    for each in sorted(needed):
        before.prepend(each)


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


def _fuse_producer(order: RowsFirst, pack: fx.Node, given: dict[str, Any]) -> None:
    builder, full, own_rows = order.builder, given["tensor"], value(given["rows"])
    steps = _steps_after(pack, names.c10d.wait_tensor.default)
    if len(steps) != 3 or not builder.knows(own_rows) or steps[1].args[1] not in ("sum", "avg"):
        return
    _, start, wait = steps
    scaling: tuple[Any, ...] = ()
    if (matmul := rows.beneath_views(full)).target is aten._scaled_mm.default:
        scaled = names.bind(matmul.target, matmul.args, matmul.kwargs)
        operand, weight, scale = scaled["self"], scaled["mat2"], scaled["scale_a"]
        is_by_tensor = names.statically_known_true(value(scale).numel() == 1)
        is_by_row = value(scale).dim() == 2 and names.statically_known_true(width(scale) == 1)
        is_bare = scaled["bias"] is None and scaled["scale_result"] is None
        is_private = len(rows.readers(matmul)) == len(rows.readers(full)) == 1
        if not (is_bare and is_private and (is_by_tensor or is_by_row)):
            return
        operand = order.pack(matmul, operand)
        scale = scale if is_by_tensor else order.pack(matmul, scale)
        scaling = scale, scaled["scale_b"], value(matmul).dtype, scaled["use_fast_accum"]
    elif terms := _terms(full):
        matmul, operands = terms[0], [order.pack(term, rows.left_operand(term)) for term in terms]
        operand, weight = operands[0], matmul.args[1]
        if len(terms) > 1:  # here Inductor can fold it into the kernels that make the operands
            operand = builder.call(full, aten.cat.default, operands, 1)
            weight = builder.call(full, aten.cat.default, [term.args[1] for term in terms])
    else:
        return

    shape, size = list(value(full).shape), order.lengths[order.dim]
    if compiler.is_packaging():  # which no guard ties to this rank
        checked = shape_with(shape, order.dim, own_rows), order.dim, size, value(full).device
        builder.call(pack, ops._check_shard.default, *checked, given["group_name"])
    inputs = [builder.chain(matmul, operand, *_AS_4D)], [weight]
    how = order.slot_rows, start.args[1], given["group_name"], *scaling
    fused = builder.call(start, ops._pipelined_matmul_reduce_scatter.default, *inputs, *how)
    users = list(wait.users)
    wait.update_arg(0, fused)  # it stays, to keep the op alive on a rank that has no rows
    builder.refresh(wait)
    builder.graph.erase_node(start)
    builder.prune(pack)
    if "recompute" in matmul.meta and not names.must_recompute(matmul):
        # A checkpoint that would save the product saves its shard instead.
        fused.meta["recompute"] = wait.meta["recompute"] = matmul.meta["recompute"]
    back = order.from_front(chunk_rows(size, order.num_ranks), own_rows, shape[-1])
    shard = builder.chain(wait, wait, *back, DENSE, (aten.view.default, [-1]))
    for user in users:
        user.replace_input_with(wait, shard)
