"""`skip_logits=True`: the loss of a language model, without its logits.

The head hands back a tensor with no memory, which notes what the model does to it, such as a soft
cap. The loss then repeats that on each chunk. Any other use computes the logits after all. In a
trace the head and those steps run as usual, and the compiler drops them if nothing else reads them.
"""

import contextlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fused_gather._collectives.all_reduce import all_reduce
from fused_gather._dtensor.ops import fallback
from fused_gather._models import head
from fused_gather._models.engine import inputs, shards
from fused_gather._models.engine.grid import Grid, replaced
from fused_gather._models.engine.shards import SHARED
from fused_gather._models.rules import cross_entropy, wholes
from fused_gather._torch import compiler, names


class Recipe(NamedTuple):
    """What a `Linear` would return, after some functions of each element."""

    operands: tuple[Any, ...]
    # What autocast would make of them.
    dtype: torch.dtype
    steps: tuple[head.Step, ...]
    is_recorded: bool

    def then(self, step: head.Step) -> "Recipe":
        return Recipe(self.operands, self.dtype, (*self.steps, step), self.is_recorded)


class Deferred(Tensor):
    recipe: Recipe
    # The logits, once they are computed.
    value: Tensor | None = None

    @staticmethod
    def of(recipe: Recipe) -> "Deferred":
        hidden, weight, _ = recipe.operands
        dtype = head.apply(
            torch.zeros(1, dtype=recipe.dtype, device=hidden.device), recipe.steps
        ).dtype
        shape = *hidden.shape[:-1], weight.size(0)
        tensor = names.make_wrapper(Deferred, shape, dtype=dtype, device=hidden.device)
        tensor.recipe = recipe
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only a class that has this is among the types that a mode is told of."""
        with names.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(
            f"{op} reads logits that skip_logits=True never computed; leave that keyword out"
        )


class _DeferHead(TorchFunctionMode):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer, self.is_traced = layer, torch.compiler.is_compiling()
        # In a trace: the latest logits, their recipe, and the versions of them and their operands.
        self.noted: Any = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_traced != torch.compiler.is_compiling():
            return function(*args, **kwargs)
        recipe = self.recipe_of(args[0]) if args else None
        if recipe is not None:
            step = head.as_step(function, args, kwargs)
            recipe = None if step is None else recipe.then(step)
        elif function is F.linear and len(args) == 3 and args[1] is self.layer.weight:
            recipe = _of_head(args)
        if self.is_traced:
            result = function(*args, **kwargs)
            if recipe is not None:
                self.noted = result, recipe, _versions(result, recipe)
            return result
        if recipe is not None:
            return Deferred.of(recipe)
        if Deferred not in types:
            return function(*args, **kwargs)
        if function in _READ_NO_HISTORY:
            with names.DisableTorchFunction():
                return function(*args, **kwargs)
        return wholes.call_with(computed, function, args, kwargs)

    def recipe_of(self, tensor: Any) -> Recipe | None:
        """If more can be put off, and still be recorded as it would be now."""
        if type(tensor) is Deferred and tensor.value is None:
            recipe = tensor.recipe
        elif self.noted is not None and isinstance(tensor, Tensor) and tensor is self.noted[0]:
            recipe = self.noted[1]
            if not torch.compiler.is_compiling() or self.noted[2] != _versions(tensor, recipe):
                return None
        else:
            return None
        return recipe if recipe.is_recorded == torch.is_grad_enabled() else None


def _of_head(operands: tuple[Any, ...]) -> Recipe | None:
    hidden, kind = operands[0], operands[0].device.type
    is_cast = torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64
    dtype = torch.get_autocast_dtype(kind) if is_cast else hidden.dtype
    return Recipe(operands, dtype, (), torch.is_grad_enabled()) if hidden.dim() == 3 else None


def _versions(logits: Tensor, recipe: Recipe) -> list[Any]:
    return [inputs.version_of(each) for each in (logits, recipe.operands[0])]


def recipe_of(logits: Tensor) -> Recipe | None:
    modes = [each for each in names.function_modes() if type(each) is _DeferHead]
    return modes[-1].recipe_of(logits) if modes else None


_READ_NO_HISTORY = {
    *(Tensor.size, Tensor.dim, Tensor.shape.__get__, Tensor.ndim.__get__),  # type: ignore[attr-defined]
    *(Tensor.dtype.__get__, Tensor.device.__get__),  # type: ignore[attr-defined]
}


def computed(tensor: Any) -> Any:
    if type(tensor) is not Deferred:
        return tensor
    if tensor.value is None:
        fallback.say_once("computes all logits despite skip_logits, since this line reads them")
        operands, dtype, steps, is_recorded = tensor.recipe
        with torch.set_grad_enabled(is_recorded):
            hidden, weight, bias = operands
            with torch.autocast(hidden.device.type, dtype, dtype in (torch.half, torch.bfloat16)):
                product = F.linear(hidden, weight, bias=bias)
            tensor.value = head.apply(product, steps)
    return tensor.value


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    return None if tensor is None else tensor.to(dtype)


def deferring(module: Any) -> Any:
    layer = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None
    is_linear = type(layer) is torch.nn.Linear  # FSDP2 would free the weight of a unit of its own
    # Between two graphs, compiled code might be handed a tensor with no memory.
    is_between = not torch.compiler.is_compiling() and names.dynamo_callback() is not None
    can_defer = is_linear and not is_between and not compiler.is_exporting()
    return _DeferHead(layer) if can_defer else contextlib.nullcontext()


def total_loss(recipe: Recipe, labels: Tensor, ignore_index: int, grid: Grid) -> Tensor:
    """The sum of the cross entropies. The scope is off."""
    hidden, weight, bias = recipe.operands
    axis, size = grid.axes[-1], weight.size(0)
    is_by_class = grid.weights is not None and shards.dims_of(weight, grid)[axis] == 0
    # Each axis splits the positions, but for one that splits the classes.
    rows, classes = (1,) * len(grid.axes), (SHARED,) * len(grid.axes)
    if is_by_class:
        rows, classes = replaced(rows, axis, SHARED), replaced(classes, axis, 0)
    hidden, labels = [shards.take(x, rows, grid).flatten(0, 1) for x in (hidden, labels)]
    weight, bias = [x if x is None else shards.take(x, classes, grid) for x in (weight, bias)]
    hidden, weight, bias = [_cast(each, recipe.dtype) for each in (hidden, weight, bias)]
    index = (
        cross_entropy.own_class(grid, axis, size, labels)
        if is_by_class
        else labels.clamp(0, size - 1)
    )
    sums, picked = head.sum_and_pick(hidden, weight, bias, recipe.steps, index)
    if is_by_class:
        picked = picked.masked_fill(~cross_entropy.is_own_class(grid, axis, size, labels), 0)
    each_loss = cross_entropy.of_terms(grid, axis, sums, picked) if is_by_class else sums - picked
    total = each_loss.masked_fill(labels == ignore_index, 0).sum()
    for each in grid.axes:
        total = all_reduce(total, grid.groups[each]) if rows[each] == 1 else total
    return total


def hide_from_dynamo() -> None:
    compiler.never_compile(_DeferHead.__torch_function__, deferring, recipe_of)
