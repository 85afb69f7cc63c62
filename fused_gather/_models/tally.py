"""Tells the user how much of a model stays whole on each rank, and where."""

import collections
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_gather._dtensor import specs
from fused_gather._dtensor.ops import fallback
from fused_gather._models.engine import choice, shards
from fused_gather._models.engine.grid import Grid
from fused_gather._torch import names

_MOST_WHOLE = 0.1


def report(what: str, model: nn.Module, whole: Mapping[str, int], total: int) -> bool:
    share = sum(whole.values()) / max(total, 1)
    if share > _MOST_WHOLE:
        logging.getLogger("fused_gather").warning(
            "fused_gather keeps %.0f%% of the %s of %s whole on each rank, mostly %s",
            100 * share,
            what,
            type(model).__name__,
            ", ".join(name for name, _ in collections.Counter(whole).most_common(3)),
        )
    return share > _MOST_WHOLE


def _of_einsum(given: list[Tensor], _: Tensor, equation: Any) -> int:
    terms = str(equation).partition("->")[0].replace(" ", "").split(",")
    pairs = zip(terms, given, strict=False)
    return math.prod(
        {x: y for term, each in pairs for x, y in zip(term, each.shape, strict=False)}.values()
    )


# A call's multiplications, from its tensors, its result and its first argument.
_COUNTS: dict[Any, Callable[[list[Tensor], Tensor, Any], int]] = {
    **dict.fromkeys(
        [F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, torch.mm],
        lambda given, result, _: math.prod(result.shape) * given[0].shape[-1],
    ),
    **dict.fromkeys(
        [torch.addmm, torch.baddbmm, Tensor.baddbmm],
        lambda given, result, _: math.prod(result.shape) * given[1].shape[-1],
    ),
    **dict.fromkeys(
        [F.conv1d, F.conv2d, F.conv3d],
        lambda given, result, _: math.prod([*result.shape, *given[1].shape[1:]]),
    ),
    **dict.fromkeys(
        [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d],
        lambda given, *_: math.prod([*given[0].shape, *given[1].shape[1:]]),
    ),
    **dict.fromkeys(
        [torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu],
        lambda given, *_: (
            math.prod(given[0].shape[:-1])
            * sum(math.prod(each.shape) for each in given[1:] if each.dim() == 2)
        ),
    ),
    F.scaled_dot_product_attention: lambda x, *_: 2 * math.prod(x[0].shape) * x[1].shape[-2],
    torch.einsum: _of_einsum,
}


class Tally:
    """Counts the arithmetic of one call of a model."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.total = grid, 0
        self.whole: collections.Counter[str] = collections.Counter()

    def call(
        self, by_shortcut: Any, grid: Grid, function: Any, args: Any, kwargs: Any, missing: Any
    ) -> Any:
        before, result = shards.gathers.count, by_shortcut(grid, function, args, kwargs, missing)
        if function not in _COUNTS or torch.compiler.is_compiling() or names.is_in_function():
            return result
        result = grid.scope.dispatch(function, args, kwargs or {}) if result is missing else result
        given, first = specs.tensors_in([args, kwargs or {}]), specs.tensors_in([result])[0]
        count = _COUNTS[function](given, first, args[0] if args else None)
        is_divided = any(map(shards.is_split, given)) and shards.gathers.count == before
        is_divided |= function is F.scaled_dot_product_attention and grid.weights is not None
        if is_divided or shards.is_split(first):
            self.total += count
        elif _has_rows(first):
            self.total += count
            self.whole[fallback.line_of_the_user() or function.__name__] += count
        return result

    def report(self, model: nn.Module) -> None:
        if not self.grid.is_reported:
            self.grid.is_reported = report("arithmetic", model, self.whole, self.total)


def _has_rows(result: Tensor) -> bool:
    """A step of generation has none to split."""
    lengths = result.shape[:-1] if result.dim() < 3 else result.shape[1:-1]
    return any(each >= choice.FEWEST_ROWS for each in lengths) and result.shape[-2] != 1
