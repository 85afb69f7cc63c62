"""Transformers' layers of experts, which take [tokens, width] and each token's experts and weights.

Their code depends on data, so it runs on plain tensors: this rank's tokens, its experts,
or its part of each expert's width.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fused_gather._chunk import chunk_rows, has_shard_under
from fused_gather._collectives.all_reduce import all_reduce
from fused_gather._models.adapters import versions
from fused_gather._models.engine import inputs, recuts, shards
from fused_gather._models.engine.grid import Grid, is_long, replaced
from fused_gather._models.engine.shards import SHARED
from fused_gather._torch import names


def is_layer_of_experts(module: nn.Module) -> bool:
    """With all its state in parameters of its own, which have one row for each expert."""
    if "_is_expert_parallel" not in vars(module) or list(module.buffers()):
        return False
    count = getattr(module, "num_experts", None)
    return all("." not in name and x.size(0) == count for name, x in module.named_parameters())


def split_dims(module: Any, num_ranks: int) -> dict[nn.Parameter, int]:
    """Whole experts if they are shared out evenly, and else a part of each one's inner width."""
    weights, count = dict(module.named_parameters()), module.num_experts
    first, inner = ("gate_up_proj" if module.has_gate else "up_proj"), 1 + module.is_transposed
    by_width = {first: inner, f"{first}_bias": 1, "down_proj": 3 - inner}
    is_even = 20 * chunk_rows(count, num_ranks) * num_ranks <= 21 * count
    is_known = weights.keys() <= {*by_width, "down_proj_bias"} and "down_proj" in weights
    if is_even or not is_known or getattr(module, "has_post_expert_norm", False):
        return dict.fromkeys(weights.values(), 0)
    if has_shard_under(1, weights["down_proj"].size(3 - inner), [num_ranks]):
        return dict.fromkeys(weights.values(), 0)
    return {each: by_width[name] for name, each in weights.items() if name in by_width}


def check_version(model: nn.Module) -> None:
    for module in model.modules():
        if "is_transposed" in vars(module) and "has_gate" in vars(module):
            versions.require(module, "_is_expert_parallel", "split its experts")


class _OnOwnTensors(TorchFunctionMode):
    """Hides the layer's code from the scope, which would take its tensors for whole ones."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The layer counts its experts' tokens from 0 to the last expert. With one expert that
        # means the range of the data, which takes in the skipped tokens and waits for the GPU.
        if function is torch.histc and kwargs == {"bins": 1, "min": 0, "max": 0}:
            return (args[0] == 0).sum(dtype=args[0].dtype)[None]
        if function is names.grouped_mm and any(
            [x * args[1].itemsize % 16 for x in args[1].shape[1:]]
        ):
            return torch.ops.transformers.grouped_mm_fallback(*args[:2], offs=kwargs["offs"])
        if function is F.linear:
            function = torch.ops.aten.linear.default
        return function(*args, **(kwargs or {}))


class _Overlay:
    """Stands for a module within its own `forward`, with some other attributes."""

    def __init__(self, module: nn.Module, attributes: dict[str, Any]) -> None:
        self._module, self._attributes = module, attributes

    def __getattr__(self, name: str) -> Any:
        return self._attributes[name] if name in self._attributes else getattr(self._module, name)


def run(grid: Grid, module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = [*args, *kwargs.values()]
    is_known = len(operands) == 3 and all(
        [isinstance(x, Tensor) and x.dim() == 2 for x in operands]
    )
    if not is_known or operands[1].dtype.is_floating_point:
        return forward(*args, **kwargs)
    weights = dict(module.named_parameters())
    held = {name: shards.dims_of(each, grid)[-1] for name, each in weights.items()}
    is_split = grid.weights is not None and any([dim is not None for dim in held.values()])
    # The dims of the tokens, and of the result.
    dims = tuple([0 if dim == 0 else None for dim in shards.dims_of(operands[0], grid)])
    dims = replaced(dims, grid.axes[-1], None) if is_split else dims
    of_tokens = replaced(dims, grid.axes[-1], SHARED) if is_split else dims
    if of_tokens == grid.unsplit and grid.weights is None:
        with _OnOwnTensors():
            return forward(*args, **kwargs)
    pieces, own = inputs.unseen(shards.take_all, operands, [of_tokens] * 3, grid), {}
    for name, each in weights.items():
        wanted = shards.shared(of_tokens)
        wanted = wanted if held[name] is None else replaced(wanted, grid.axes[-1], held[name])
        own[name] = inputs.unseen(shards.take, each, wanted, grid)
    if not is_split:
        result = _call(module, own, *pieces)
    else:
        on_own = _on_own_experts if 0 in held.values() else _on_own_width
        term = on_own(grid, grid.axes[-1], module, own, *pieces)
        result = inputs.unseen(all_reduce, term, grid.groups[-1])
    return inputs.unseen(shards.join, result, dims, shards.lengths_of(operands[0], dims), grid)


def _on_own_width(grid: Grid, axis: int, module: Any, weights: dict[str, Any], *given: Any) -> Any:
    """A fused weight is cut as one, so one exchange brings each gate's value to its partner's."""
    width, name = module.down_proj.size(2 - module.is_transposed), grid.groups[axis]
    pairs, dim = ((2, width), 2) if module.is_concatenated else ((width, 2), 1)

    def apply_gate(fused: Tensor) -> Tensor:
        own = recuts.reshape(fused, (len(fused), 2 * width), 1, (len(fused), *pairs), dim, name)
        return type(module)._apply_gate(module, own.flatten(1))

    if "down_proj_bias" in weights:  # it counts once
        weights["down_proj_bias"] = weights["down_proj_bias"] * (grid.rank([axis]) == 0)
    # The layer's own loop has no hook between its products.
    kind = "batched_mm" if module.config._experts_implementation == "batched_mm" else "grouped_mm"
    forward = getattr(sys.modules["transformers.integrations.moe"], f"{kind}_experts_forward")
    return _call(module, weights | {"_apply_gate": apply_gate}, *given, forward=forward)


def _on_own_experts(
    grid: Grid,
    axis: int,
    module: Any,
    weights: dict[str, Any],
    tokens: Tensor,
    choices: Tensor,
    scores: Tensor,
) -> Tensor:
    count, first = grid.extent(axis, module.num_experts)
    choices = choices - first
    is_away = (choices < 0) | (choices >= count)
    # The layer skips a choice of one past its last expert.
    attributes = weights | {"num_experts": count, "_is_expert_parallel": True}
    if torch.is_grad_enabled() and not grid.uses_dtensor() and is_long(len(tokens)):
        # That waits for the GPU, but keeps only this rank's tokens for the backward pass.
        rows, places = (~is_away).nonzero().unbind(1)
        own = tokens[rows], choices[rows, places, None], scores[rows, places, None]
        return torch.zeros_like(tokens).index_add(0, rows, _call(module, attributes, *own))
    choices, scores = choices.masked_fill(is_away, count), scores.masked_fill(is_away, 0)
    return _call(module, attributes, tokens, choices, scores)


def _call(
    module: Any, attributes: dict[str, Any], tokens: Tensor, *routing: Tensor, forward: Any = None
) -> Tensor:
    if tokens.size(0) == 0 or attributes.get("num_experts") == 0:
        result = torch.zeros_like(tokens)
    else:
        with _OnOwnTensors():
            result = (forward or type(module).forward)(
                _Overlay(module, attributes), tokens, *routing
            )
    if torch.is_grad_enabled() and not result.requires_grad:
        # A rank that had nothing to do must still take part in the backward pass.
        for each in (tokens, routing[1], *attributes.values()):
            result = result + each[:0].sum() if isinstance(each, Tensor) else result
    return result
