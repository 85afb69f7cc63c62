"""Reads a tensor-parallel plan. It says only how weights are split: the scope finds the rest."""

import collections
import fnmatch
import functools
import re
from collections.abc import Container, Iterator
from typing import Any

from torch import nn
from torch.distributed.tensor import parallel

from fused_gather._chunk import has_shard_under
from fused_gather._models import modules, structure, tally
from fused_gather._models.adapters import peft
from fused_gather._models.adapters.transformers import experts, kinds

COLUMNS, WHOLE_COLUMNS, ROWS, EXPERTS = "columns", "columns, gathered", "rows", "experts"
Splits = dict[nn.Module, str]
_SPLIT_NO_WEIGHT = (
    *(parallel.SequenceParallel, parallel.PrepareModuleInput, parallel.PrepareModuleOutput),
    parallel.PrepareModuleInputOutput,
)


def _matches(module: nn.Module, path: list[str]) -> Iterator[nn.Module]:
    if not path:
        yield module
        return
    for name, child in module.named_children():
        if fnmatch.fnmatch(name, path[0]):
            yield from _matches(child, path[1:])


def is_linear(module: nn.Module) -> bool:
    layer = peft.base_layer(module)
    return isinstance(layer, nn.Linear) or kinds.is_transposed_linear(layer)


def widths_of(module: nn.Module) -> tuple[int, int]:
    """Of a linear layer's input and of its result."""
    rows, columns = peft.base_layer(module).weight.shape
    return (columns, rows) if _dim_of_results(peft.base_layer(module)) == 0 else (rows, columns)


def _dim_of_results(layer: nn.Module) -> int:
    return int(kinds.is_transposed_linear(layer))


def _is_layer(module: nn.Module) -> bool:
    return is_linear(module) or isinstance(peft.base_layer(module), nn.Embedding)


def of_styles(model: nn.Module, plan: Any) -> Splits:
    if not isinstance(plan, dict | parallel.ParallelStyle):
        raise ValueError(f"plan is {plan!r}; pass a dict of module names and ParallelStyles")
    if not plan:
        raise ValueError("the plan names no module; name some, or pass None to have one found")
    splits: Splits = {}
    style: Any
    for name, style in plan.items() if isinstance(plan, dict) else [("", plan)]:
        if not (found := list(_matches(model, name.split(".") if name else []))):
            raise ValueError(
                f"the plan names {name!r}, which is no module of {type(model).__name__}; use a "
                "name of named_modules(), with * for any one part"
            )
        if type(style) in _SPLIT_NO_WEIGHT:
            continue
        if type(style) not in (parallel.ColwiseParallel, parallel.RowwiseParallel):
            raise NotImplementedError(
                f"the plan has {style!r} for {name!r}; use the styles of "
                "torch.distributed.tensor.parallel themselves"
            )
        if odd := [each for each in found if not _is_layer(each)]:
            raise NotImplementedError(
                f"the plan has {type(style).__name__} for {name!r}, a {type(odd[0]).__name__}; "
                "name a Linear or an Embedding"
            )
        kind = COLUMNS if style.output_layouts[0].is_shard() else WHOLE_COLUMNS
        splits |= dict.fromkeys(found, ROWS if type(style) is parallel.RowwiseParallel else kind)
    return splits


def of_model(model: nn.Module) -> Splits:
    """The plan that it ships, if any. A wrapper, such as peft's, may lie around that model."""
    splits: Splits = {}
    for owner in model.modules():
        for name, style in kinds.shipped_plan(owner).items():
            if "rowwise" in style or "colwise" in style:
                is_whole = "gather" in style or "packed" in style
                kind = ROWS if "rowwise" in style else WHOLE_COLUMNS if is_whole else COLUMNS
                splits |= dict.fromkeys(filter(_is_layer, _matches(owner, name.split("."))), kind)
    return splits | dict.fromkeys(filter(experts.is_layer_of_experts, model.modules()), EXPERTS)


def split_dims(splits: Splits, num_ranks: int) -> dict[nn.Parameter, int]:
    """A weight that two layers share is split as the first one wants it. One that would leave a
    rank nothing stays whole, unless it holds experts."""
    dims: dict[Any, int] = {}
    of_experts: dict[Any, int] = {}
    for module, kind in splits.items():
        layer = peft.base_layer(module)
        if kind == EXPERTS:
            of_experts |= experts.split_dims(module, num_ranks)
        elif isinstance(layer, nn.Embedding):
            if layer.max_norm is None and not (layer.sparse or layer.scale_grad_by_freq):
                dims.setdefault(layer.weight, 0 if kind == ROWS else 1)
        else:
            # Of an adapter, the half that has the split width.
            halves = peft.halves_of(module, kind == ROWS)
            for each in [layer, *halves]:
                dims.setdefault(each.weight, _dim_of_results(each) ^ (kind == ROWS))
                if kind != ROWS and each.bias is not None:
                    dims.setdefault(each.bias, 0)
    kept = {x: dim for x, dim in dims.items() if not has_shard_under(1, x.size(dim), [num_ranks])}
    return kept | of_experts


def roles(model: nn.Module, splits: Splits, num_ranks: int) -> dict[nn.Module, modules.Role]:
    found: dict[nn.Module, modules.Role] = {}
    for parent in model.modules():
        children = collections.defaultdict(list)
        for name, child in parent.named_children():
            if isinstance(peft.base_layer(child), nn.Linear):
                children[splits.get(child)].append(name)
        columns = children[COLUMNS] + children[WHOLE_COLUMNS]
        if splits.get(parent) == EXPERTS:
            found[parent] = experts.run
        elif "experts" in dict(parent.named_children()):
            found[parent] = modules.gather_for_router
        elif len(columns) > 1 or (children[WHOLE_COLUMNS] and children[ROWS]):
            heads = {x: _heads_of(parent, x) for x in children[COLUMNS]}
            odd = [x for x, count in heads.items() if count % num_ranks != 0]
            always = [x for x in odd if heads[x] == 1]
            ahead = tuple(always), tuple(children[WHOLE_COLUMNS] + odd)
            # A mixer's convolution and scan take any split of its channels.
            ahead = ((), ()) if structure.convolutions_in(parent) else ahead
            found[parent] = functools.partial(modules.gather_for_columns, *ahead)
    return found


def cuts_heads(model: nn.Module, splits: Splits, num_ranks: int) -> bool:
    return any(
        _heads_of(parent, name) % num_ranks != 0
        for parent in model.modules()
        for name, child in parent.named_children()
        if splits.get(child) == COLUMNS
    )


def _heads_of(parent: nn.Module, name: str) -> int:
    """In that layer's result, or 0 if it has none."""
    width = getattr(parent, "head_dim", None) or getattr(parent, "attention_head_size", None)
    rows = peft.base_layer(getattr(parent, name)).weight.size(0)
    return rows // width if isinstance(width, int) and rows % width == 0 else 0


def count_elements(weights: list[nn.Parameter]) -> int:
    return sum(each.numel() for each in weights)


def whole_weights(model: nn.Module, split: Container[Any]) -> dict[str, list[nn.Parameter]]:
    """By their names, with * for each number."""
    found = collections.defaultdict(list)
    for name, each in model.named_parameters():
        if each not in split:
            found[re.sub(r"\b\d+\b", "*", name)].append(each)
    return found


def report_whole_weights(model: nn.Module, split: Container[Any]) -> None:
    whole = {name: count_elements(each) for name, each in whole_weights(model, split).items()}
    tally.report("weights", model, whole, count_elements(list(model.parameters())))
