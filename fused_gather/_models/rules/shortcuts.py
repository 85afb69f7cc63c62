"""In eager mode most calls need no more than their operands' own shards. Each kind of such a call
is planned once, here, and `csrc/models/shortcuts.h` then runs it without its rule.

A planner is given only calls in which no tensor but a `Split` requires a gradient. It may read
shapes, strides, splits, plain values and the grad mode. It returns None for a call that needs its
rule. A plan holds no tensor and no grid.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._collectives.all_reduce import all_reduce
from fused_gather._collectives.attention import checks, kernels
from fused_gather._dtensor import specs
from fused_gather._models import rules
from fused_gather._models.engine import layouts, shards
from fused_gather._models.engine.grid import Dims, Grid, replaced
from fused_gather._models.engine.layouts import Layout
from fused_gather._models.engine.shards import SHARED
from fused_gather._models.engine.split import Split
from fused_gather._models.rules import along, attention, layers, pointwise, views
from fused_gather._native import native


class Plan(NamedTuple):
    # It takes the call's arguments, with each tensor's shard in that tensor's place.
    run: Callable[..., Any]
    # Of the result, or None if that is plain.
    layout: Layout | None = None
    is_view: bool = False


def _is_at_hand(tensor: Tensor, wanted: Dims, grid: Grid) -> bool:
    is_constant = type(tensor) is not Split or not torch.is_grad_enabled()
    if is_constant:
        wanted = tuple([None if each == SHARED else each for each in wanted])
    return shards.dims_of(tensor, grid) == wanted


def _if_split(layout: Layout, grid: Grid) -> Layout | None:
    return None if layout.dims == grid.unsplit else layout


def _apply(grid: Grid, function: Any, /, *args: Any, **kwargs: Any) -> Plan | None:
    if kwargs.keys() - {"inplace", "approximate"} or kwargs.get("inplace"):
        return None
    forms = {getattr(each, "form", None) for each in args if isinstance(each, Tensor)}
    if len(forms) == 1 and (form := forms.pop()) is not None:
        return Plan(function, _if_split(layouts.dense(form) if form.strides else form, grid))
    if (layout := pointwise.layout_of_result(grid, args, {})) is None:
        return None
    cuts = []
    for at, each in enumerate(args):
        if isinstance(each, Tensor):
            if _is_at_hand(each, wanted := pointwise.wanted_of(each.shape, layout), grid):
                continue
            if type(each) is not Tensor or len(wanted) > 1:
                return None
            cuts.append((at, wanted[0], *grid.extent(0, each.size(wanted[0]))))
    return Plan(
        functools.partial(_on_own_rows, function, cuts) if cuts else function,
        _if_split(layout, grid),
    )


def _on_own_rows(function: Any, cuts: list[Any], /, *args: Any, **kwargs: Any) -> Tensor:
    pieces = list(args)
    for at, dim, rows, start in cuts:
        pieces[at] = pieces[at].narrow(dim, start, rows)
    return function(*pieces, **kwargs)


def _cast(grid: Grid, function: Any, /, *args: Any, **kwargs: Any) -> Plan | None:
    is_usual = type(args[0]) is Split and all(isinstance(x, torch.dtype) for x in args[1:])
    return _apply(grid, function, *args, **kwargs) if is_usual else None


def _contiguous(grid: Grid, function: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_done = type(tensor) is Split and tensor.form.strides is None and not (args or kwargs)
    return Plan(lambda shard: shard) if is_done else None


def _rearrange(grid: Grid, function: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(tensor) is not Split or function in views.COUNT_ROWS:
        return None
    layout = views.planned(layouts.rearranged, function, tensor, args, kwargs)
    is_kept = type(layout) is Layout and views.is_kept(tensor, layout)
    return Plan(function, layout, True) if is_kept else None


def _reshape(grid: Grid, function: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(tensor) is not Split:
        return None
    found = views.planned(layouts.reshaped, function, tensor, args, kwargs, grid.sizes)
    if found is None or not (found[1] and views.is_kept(tensor, found[0])):
        return None
    shape = shards.shape_of_shard(found[0], grid)
    return Plan(functools.partial(_view_or_refuse, shape), found[0], True)


def _view_or_refuse(shape: list[int], shard: Tensor, /, *_: Any, **__: Any) -> Any:
    try:
        return shard.view(shape)
    except RuntimeError:  # it does not lie in memory as the whole would
        return NotImplemented


def _cat(grid: Grid, function: Any, tensors: Any, dim: int = 0, **others: Any) -> Plan | None:
    first = tensors[0]
    if others or not all(type(x) is Split and x.dims == first.dims for x in tensors):
        return None
    if not -first.dim() <= dim < first.dim() or (dim := dim % first.dim()) in first.dims:
        return None
    if len({x.shape[:dim] + x.shape[dim + 1 :] for x in tensors}) > 1:
        return None
    shape = torch.Size(replaced(first.shape, dim, sum(each.shape[dim] for each in tensors)))
    layout = _if_split(Layout(first.dims, shape, None), grid)
    return Plan(lambda *args, **kwargs: function(*args, **kwargs).contiguous(), layout)


def _linear(grid: Grid, _: Any, /, *args: Any, **kwargs: Any) -> Plan | None:
    if kwargs or len(args) != 3 or not layers.fit(*args):
        return None
    input, weight = args[:2]
    *wanted, dims, _ = layers.plan_of(grid, input, weight)
    pairs = [(x, own) for x, own in zip(args, wanted, strict=True) if x is not None]
    if not all(_is_at_hand(*each, grid) for each in pairs):
        return None
    layout = _if_split(Layout(dims, torch.Size([*input.shape[:-1], len(weight)]), None), grid)
    if wanted[1][-1] != 1:
        return Plan(lambda *x: F.linear(*x).contiguous(), layout)
    if layout is not None or layers.scattered_dim(input.shape) is not None:
        return None
    return Plan(functools.partial(_sum_of_terms, grid.groups[-1]))


def _sum_of_terms(group_name: str, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    total = all_reduce(F.linear(input, weight), group_name, in_place=True)
    return total if bias is None else total + bias.to(total.dtype)


def _attend(
    grid: Grid,
    function: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Plan | None:
    """For heads that the ranks divide, which is the usual case under `tensor_parallel`."""
    operands, dims = (query, key, value), replaced(grid.unsplit, grid.axes[-1], attention.HEADS)
    if not specs.dtensors_in(operands, attn_mask) and grid.weights is None:
        return None if attention.is_long(query) else Plan(function)
    if not all(type(x) is Split and x.dims == dims and x.dim() == 4 for x in operands):
        return None
    if not attention.fit(*operands, enable_gqa) or key.size(1) % grid.sizes[-1] or dropout_p != 0:
        return None
    is_for_all = type(attn_mask) is Tensor and attn_mask.dim() == 4 and attn_mask.size(1) == 1
    if attn_mask is not None and not is_for_all:
        return None
    checks.check_shapes(*operands)

    def run(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> Tensor:
        cast = checks.cast_operands(query, key, value, attn_mask)
        return attention.by_position(kernels.attend(*cast, 0 if is_causal else None, 0.0, scale))

    return Plan(run, attention.layout_of(dims, torch.Size([*query.shape[:3], value.size(3)])))


_PLANNERS: dict[Any, Callable[..., Plan | None]] = {
    pointwise.apply: _apply,
    pointwise.cast: _cast,
    views.contiguous: _contiguous,
    views.rearrange: _rearrange,
    views.get_item: lambda *x: _rearrange(*x) if views.is_basic(x[3]) else None,
    views.reshape: _reshape,
    along.cat: _cat,
    layers.linear: _linear,
    attention.attend: _attend,
}


def _plan(grid: Grid, function: Any, args: Any, kwargs: Any) -> Plan | None:
    if not args or "out" in kwargs:
        return None
    return _PLANNERS[rules.TABLE[function].rule](grid, function, *args, **kwargs)


def make() -> Any:
    planned = [function for function, row in rules.TABLE.items() if row.rule in _PLANNERS]
    return native.make_shortcuts(dict.fromkeys(planned, _plan), rules.DIVIDE_WHOLES, DTensor)
