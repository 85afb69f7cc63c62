"""Guesses how to split the layers that no plan names. A poor guess is slow, but never wrong.

Within a block, the layers that leave its width are split by columns, and the one that returns to
that width by rows. What lies between them then stays split.
"""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from fused_gather._chunk import has_shard_under
from fused_gather._models import structure
from fused_gather._models.adapters import peft
from fused_gather._models.plans.reading import (
    COLUMNS,
    ROWS,
    WHOLE_COLUMNS,
    Splits,
    count_elements,
    is_linear,
    whole_weights,
    widths_of,
)

# These are often square, and may be the last layer of their module.
_STARTS_ATTENTION = re.compile(r"(^|_)(w?[qkv]|q?kv|query|key|value)(_|$|proj|net)")
# Outside the blocks, a layer with less of the model's weights is not worth a collective.
_LEAST_SHARE = 0.02
# Further weights are split until a rank holds no more than this beyond an even share.
_MOST_EXCESS = 0.1
Layers = list[tuple[nn.Module, str, nn.Module]]


def completed(model: nn.Module, known: Splits) -> Splits:
    splits, paired = dict(known), set()
    for block in list(_blocks_of(model)) or [model]:
        layers = [x for x in _layers_of(block) if is_linear(x[2])]
        paired |= {layer for _, _, layer in layers}
        # A plan's author has left the other layers of those modules whole on purpose.
        planned = {parent for parent, _, layer in layers if layer in known}
        splits |= _pairs([each for each in layers if each[0] not in planned])
    least = _LEAST_SHARE * sum(each.numel() for each in model.parameters())
    for _, _, layer in _layers_of(model):
        is_free = layer not in splits and layer not in paired
        if is_free and peft.base_layer(layer).weight.numel() >= least:
            splits[layer] = COLUMNS if is_linear(layer) else ROWS
    return splits


def with_the_rest(model: nn.Module, dims: dict[nn.Parameter, int], num_ranks: int) -> Any:
    """Adds the largest kinds of weight that are left, such as kernels and tables of positions.
    Each rule computes on such a weight's shard, or else gathers it."""
    kinds = sorted(whole_weights(model, dims).values(), key=count_elements)
    left, total = sum(map(count_elements, kinds)), count_elements(list(model.parameters()))
    of_kernels = {each for layer in structure.convolutions_in(model) for each in layer.parameters()}
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding)]
    unfit = {each.weight for each in tables if each.max_norm is not None or each.sparse}
    found = {}
    while kinds and left * (num_ranks - 1) > _MOST_EXCESS * total:
        for each in kinds.pop():
            if each.dim() < 2 or each in unfit:
                continue
            # A stack of experts keeps its first dim, which the model indexes.
            is_stack = each.dim() > 2 and each not in of_kernels
            dim = max(range(1, each.dim()), key=each.size) if is_stack else 0
            if not has_shard_under(1, each.size(dim), [num_ranks]):
                found[each], left = dim, left - each.numel()
    return dims | found


def unpaired(model: nn.Module, dims: dict[nn.Parameter, int]) -> Splits:
    """The result of a layer with no partner is most likely needed whole."""
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    found = [each for each in layers if dims.get(each._parameters.get("weight")) == 0]  # type: ignore[arg-type]
    return dict.fromkeys(found, WHOLE_COLUMNS)


def _blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost that hold more than one layer, so that a stage is not taken for one."""
    for block in structure.blocks_of(module):
        inner = [x for x in _blocks_of(block) if len(list(_layers_of(x))) > 1]
        is_stage = sum(len(list(_layers_of(x))) for x in inner) == len(list(_layers_of(block)))
        yield from inner if inner and is_stage else [block]


def _layers_of(parent: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    """With each one's parent and name. A router's few results are needed whole."""
    has_experts = "experts" in dict(parent.named_children())
    for name, child in parent.named_children():
        base = peft.base_layer(child)
        if not (is_linear(child) or isinstance(base, nn.Embedding)):
            yield from _layers_of(child)
        elif type(vars(base)["_parameters"].get("weight")) is nn.Parameter and not has_experts:
            yield parent, name, child


def _pairs(layers: Layers) -> Splits:
    splits: Splits = {}
    widths: set[int] = set()  # that the open layers have left
    for at, (parent, name, layer) in enumerate(layers):
        before, after = widths_of(layer)
        is_last = all(other is not parent for other, _, _ in layers[at + 1 :])
        may_end = not _STARTS_ATTENTION.search(name.lower()) and (is_last or before != after)
        if after in widths and may_end:
            splits[layer], widths = ROWS, set()
        else:
            splits[layer], widths = COLUMNS, widths | {before}
    return splits
