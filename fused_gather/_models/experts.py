"""Transformers' layers of experts, which take [tokens, width] and each token's experts and weights.

Their code depends on data, so it runs on plain tensors: this rank's tokens, or its experts.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fused_gather._collectives.all_reduce import all_reduce
from fused_gather._models import versions
from fused_gather._models.engine import inputs, shards
from fused_gather._models.engine.grid import Grid
from fused_gather._models.engine.shards import SHARED


def is_layer_of_experts(module: nn.Module) -> bool:
    """With all its state in parameters of its own, which have one row for each expert."""
    if "_is_expert_parallel" not in vars(module) or list(module.buffers()):
        return False
    count = getattr(module, "num_experts", None)
    return all("." not in name and x.size(0) == count for name, x in module.named_parameters())


def check_version(model: nn.Module) -> None:
    for module in model.modules():
        if "is_transposed" in vars(module) and "has_gate" in vars(module):
            versions.require(module, "_is_expert_parallel", "split its experts")


class _CountOneExpert(TorchFunctionMode):
    """The layer counts its experts' tokens by `histc` from 0 to the last expert. With one expert
    that means the range of the data, which takes in the skipped tokens and waits for the GPU."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.histc and kwargs == {"bins": 1, "min": 0, "max": 0}:
            return (args[0] == 0).sum(dtype=args[0].dtype)[None]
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
    # For each axis, the dims of the tokens, the weights and the result.
    plan: list[Any] = []
    for axis in grid.axes:
        if all([shards.dims_of(each, grid)[axis] == 0 for each in weights.values()]):
            plan.append((SHARED, 0, None))
        else:
            is_split = shards.dims_of(operands[0], grid)[axis] == 0
            plan.append((0, SHARED, 0) if is_split else (None, None, None))
    of_tokens, of_weights, dims = zip(*plan, strict=True)
    if of_tokens == grid.unsplit:
        return forward(*args, **kwargs)
    pieces = inputs.unseen(shards.take_all, operands, [of_tokens] * 3, grid)
    own = {name: inputs.unseen(shards.take, x, of_weights, grid) for name, x in weights.items()}
    if 0 in of_weights:
        result = _on_own_experts(grid, of_weights.index(0), module, own, *pieces)
    else:
        result = _call(module, own, *pieces)
    return inputs.unseen(shards.join, result, dims, shards.lengths_of(operands[0], dims), grid)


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
    choices, scores = choices.masked_fill(is_away, count), scores.masked_fill(is_away, 0)
    term = _call(module, attributes, tokens, choices, scores)
    return inputs.unseen(all_reduce, term, grid.groups[axis])


def _call(module: Any, attributes: dict[str, Any], tokens: Tensor, *routing: Tensor) -> Tensor:
    if tokens.size(0) == 0 or attributes.get("num_experts") == 0:
        result = torch.zeros_like(tokens)
    elif attributes.get("num_experts") == 1:
        with _CountOneExpert():
            result = type(module).forward(_Overlay(module, attributes), tokens, *routing)
    else:
        result = type(module).forward(_Overlay(module, attributes), tokens, *routing)
    if torch.is_grad_enabled() and not result.requires_grad:
        # A rank that had nothing to do must still take part in the backward pass.
        for each in (tokens, routing[1], *attributes.values()):
            result = result + each[:0].sum() if isinstance(each, Tensor) else result
    return result
