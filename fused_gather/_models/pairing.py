"""Guesses how to split the layers that no plan names. A poor guess is slow, but never wrong.

Within a block, the layers that leave its width are split by columns, and the one that returns to
that width by rows. What lies between them then stays split.
"""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from fused_gather._chunk import has_shard_under
from fused_gather._models import modules
from fused_gather._models.plans import (
    COLUMNS,
    ROWS,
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
# Further weights are split until no more than this share is whole.
_MOST_LEFT = 0.04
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
        if is_free and modules.base_layer(layer).weight.numel() >= least:
            splits[layer] = COLUMNS if is_linear(layer) else ROWS
    return splits


def with_the_rest(model: nn.Module, dims: dict[nn.Parameter, int], num_ranks: int) -> Any:
    """Adds the kernels of a network of convolutions, and then the largest kinds of weight that are
    left. Each rule computes on such a weight's shard, or else gathers it."""
    kernels = [
        x for x in modules.convolutions_in(model) if x.groups != getattr(x, "in_channels", 0)
    ]
    wanted = [each for layer in kernels for each in layer.parameters()] if len(kernels) > 2 else []
    kinds = sorted(whole_weights(model, {*dims, *wanted}).values(), key=count_elements)
    left, total = sum(map(count_elements, kinds)), count_elements(list(model.parameters()))
    while kinds and left > _MOST_LEFT * total:
        if (kind := kinds.pop())[0].dim() >= 2:
            wanted, left = wanted + kind, left - count_elements(kind)
    of_kernels = {each for layer in modules.convolutions_in(model) for each in layer.parameters()}
    # A table of experts or of positions keeps its first dim, which the model indexes.
    found = {
        x: 0 if x.dim() == 2 or x in of_kernels else 1 + x.shape[1:].index(max(x.shape[1:]))
        for x in wanted
        if x.dim() >= 2
    }
    written = {
        x.weight
        for x in model.modules()
        if isinstance(x, nn.Embedding) and (x.max_norm or x.sparse)
    }
    fit = [
        x
        for x in found
        if x not in written and not has_shard_under(1, x.size(found[x]), [num_ranks])
    ]
    return {each: found[each] for each in fit} | dims


def _blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost that hold more than one layer, so that a stage is not taken for one."""
    for block in modules.blocks_of(module):
        inner = [x for x in _blocks_of(block) if len(list(_layers_of(x))) > 1]
        is_stage = sum(len(list(_layers_of(x))) for x in inner) == len(list(_layers_of(block)))
        yield from inner if inner and is_stage else [block]


def _layers_of(parent: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    """With each one's parent and name. A router's few results are needed whole."""
    has_experts = "experts" in dict(parent.named_children())
    for name, child in parent.named_children():
        base = modules.base_layer(child)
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
