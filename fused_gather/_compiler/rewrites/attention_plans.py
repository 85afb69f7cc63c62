"""Lets cuDNN's attention use one plan for many lengths.

Torch keeps a plan for each exact shape and stride, and cuDNN compiles each. So a symbolic length is
padded for that call alone, and the padding is hidden from every real query. A padded mask is also
aligned at every length, which spares Inductor a guard on `s % 8`.
"""

import math
import operator
from typing import Any

from torch import Tensor, fx

from fused_gather._chunk import chunk_rows
from fused_gather._compiler.rewrites import rows
from fused_gather._compiler.rewrites.builder import Builder
from fused_gather._compiler.rewrites.orders import DENSE
from fused_gather._compiler.rewrites.rows import aten, value
from fused_gather._compiler.safety import passes
from fused_gather._torch import names

# The rows of a tile of cuDNN's kernels, which would run over this padding in any case.
MULTIPLE = 128
_LENGTH = 2  # of [batch, heads, length, d]


def pad_lengths(graph: fx.Graph) -> None:
    forwards = graph.find_nodes(op="call_function", target=names.cudnn_attention)
    if not forwards or not passes.holds_ours(graph):
        return
    builder = Builder(graph)
    for forward in forwards:
        given = names.bind(forward.target, forward.args, forward.kwargs)
        tensors = [value(given[name]) for name in ("query", "key", "value")]
        sizes = [size for each in tensors for size in (*each.shape, *each.stride())]
        queries, keys = (each.size(_LENGTH) for each in tensors[:2])
        results = {user.args[1]: user for user in forward.users if user.target is operator.getitem}
        readers = _readers(results[1]) if 1 in results else []
        backwards = [each for each in readers if each.target is names.cudnn_attention_backward]
        if (
            (names.is_symbolic(queries) or names.is_symbolic(keys))
            and all(map(names.has_hint, sizes))
            and builder.knows(*sizes)
            and (not given["is_causal"] or names.statically_known_true(queries == keys))
            and not given["return_debug_mask"]
            and 0 in results
        ):
            _pad_call(builder, forward, given, results, backwards)


def _readers(node: fx.Node) -> list[fx.Node]:
    """Its users, and those of its aliases."""
    aliases = [user for user in node.users if user.target is aten.alias.default]
    others = [user for user in node.users if user not in aliases]
    return others + [reader for alias in aliases for reader in _readers(alias)]


def _pad_call(
    builder: Builder,
    forward: fx.Node,
    given: dict[str, Any],
    results: dict[Any, fx.Node],
    backwards: list[fx.Node],
) -> None:
    inputs = [_padded(builder, forward, given[name]) for name in ("query", "key", "value")]
    bias = _padded_bias(builder, forward, given)
    lengths = [builder.size(value(each).size(_LENGTH)) for each in inputs[:2]]
    for result in results.values():
        if not isinstance(value(result), Tensor | None):  # a length, which others may read too
            builder.replace_size(result)
    forward.args = *inputs, bias, *forward.args[4:]
    # A merge of two calls reads their denominators too, and differentiates by its own result.
    own = _readers(results[0])
    merged = {x: x.args[4] for x in backwards if x not in own}
    is_merged = 1 in results and len(_readers(results[1])) > len(backwards)
    _cut_results(builder, forward, [results[0], results[1]] if is_merged else [results[0]])
    for backward in backwards:
        replaced, rest = backward.all_input_nodes, list(backward.args[6:])
        rest[2], rest[5:7] = bias, lengths
        grad = _padded(builder, backward, backward.all_input_nodes[0], like=results[0])
        result = results[0]
        if backward in merged:
            result = _padded(builder, backward, merged[backward], like=result)  # type: ignore[arg-type]
        backward.args = grad, *inputs, result, results[1], *rest
        _cut_results(builder, backward, list(backward.users))
        for each in replaced:
            builder.prune(each)


def _tail(length: Any) -> Any:
    return chunk_rows(length, MULTIPLE) * MULTIPLE - length if names.is_symbolic(length) else 0


def _memory_order(node: fx.Node) -> tuple[list[int], list[int]]:
    """The dims from the outermost in, and the permutation that undoes that."""
    order = [*sorted(range(3), key=lambda dim: -names.hint_of(value(node).stride(dim))), 3]
    return order, [order.index(dim) for dim in range(4)]


def _beside(call: fx.Node, source: fx.Node) -> fx.Node:
    """A checkpoint treats a padded tensor as it does the tensor."""
    is_same_pass = rows.is_forward(source) == rows.is_forward(call)
    return source if source.op != "placeholder" and is_same_pass else call


def _repeated_dims(node: fx.Node) -> list[int]:
    """Those of length 1, or that an `expand` made."""
    sizes, strides = value(node).shape, value(node).stride()
    return [
        dim
        for dim, (size, stride) in enumerate(zip(sizes, strides, strict=True))
        if names.statically_known_true(size == 1) or names.statically_known_true(stride == 0)
    ]


def _padded(builder: Builder, call: fx.Node, source: fx.Node, like: Any = None) -> fx.Node:
    (batch, heads, length, _), (order, back) = value(source).shape, _memory_order(like or source)
    repeated = [dim for dim in _repeated_dims(like or source) if dim < _LENGTH]
    return builder.chain(
        _beside(call, source),
        source,
        *((aten.slice.Tensor, dim, 0, 1) for dim in repeated),
        (aten.permute.default, order),
        (aten.constant_pad_nd.default, [0, 0] * (3 - back[_LENGTH]) + [0, _tail(length)]),
        DENSE,
        (aten.permute.default, back),
        (aten.expand.default, [batch, heads, -1, -1]),
    )


def _padded_bias(builder: Builder, call: fx.Node, given: dict[str, Any]) -> fx.Node | None:
    """A causal mask hides the padded keys already. Padded queries see the real keys, as a row that
    sees none would put NaN into the gradients."""
    bias, query = given["attn_bias"], value(given["query"])
    queries, keys = query.size(_LENGTH), value(given["key"]).size(_LENGTH)
    if bias is None:
        if given["is_causal"] or not names.is_symbolic(keys):
            return None
        options = {"dtype": query.dtype, "device": query.device}
        bias = builder.call(call, aten.full.default, [1, 1, 1, keys], 0, **options)
    repeated, rank = _repeated_dims(bias), value(bias).dim()
    return builder.chain(
        _beside(call, bias),
        bias,
        *((aten.slice.Tensor, dim, 0, 1) for dim in repeated),
        (aten.expand.default, [*[-1] * (rank - 1), keys]),
        (aten.constant_pad_nd.default, [0, 0, 0, 0 if rank - 2 in repeated else _tail(queries)]),
        (aten.constant_pad_nd.default, [0, _tail(keys)], -math.inf),
        DENSE,
    )


def _cut_results(builder: Builder, call: fx.Node, results: list[fx.Node]) -> None:
    """Their users get the lengths and the strides that they had."""
    before = [(each, value(each).shape, *_memory_order(each)) for each in results]
    builder.refresh(call, *call.users)
    for result, shape, order, back in before:
        users, steps = list(result.users), [(aten.slice.Tensor, _LENGTH, 0, shape[_LENGTH])]
        outer = [shape[dim] for dim in order[: back[_LENGTH]]]
        if order != _memory_order(result)[0] or not names.statically_known_true(
            math.prod(outer) == 1
        ):
            steps += [(aten.permute.default, order), DENSE, (aten.permute.default, back)]  # type: ignore[list-item]
        cut = builder.chain(result, result, *steps)
        for user in users:
            user.replace_input_with(result, cut)
