"""`skip_logits=True`: the loss of a language model, from a few rows of its logits at a time.

The head hands back a tensor with no memory, which notes what the model does to it, such as a soft
cap. The loss then repeats that on each chunk. Any other use computes the logits after all.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from fused_gather._collectives.all_reduce import all_reduce
from fused_gather._dtensor import fallback, specs
from fused_gather._models import rules
from fused_gather._models.engine import shards
from fused_gather._models.engine.grid import Grid, replaced
from fused_gather._models.engine.shards import SHARED
from fused_gather._models.rules import losses, pointwise, wholes
from fused_gather._torch import names

# The logits of one chunk, on each rank.
_MOST_LOGITS = 2**26
_CASTS = Tensor.float, Tensor.contiguous


class Deferred(Tensor):
    """What a `Linear` would return, after some functions of each element."""

    operands: tuple[Any, ...]
    steps: tuple[Callable[[Tensor], Tensor], ...]
    # The autocast of the head's call, and the logits once they are computed.
    precision: Any
    value: Tensor | None = None
    is_recorded: bool

    @staticmethod
    def of(operands: tuple[Any, ...], steps: tuple[Any, ...], precision: Any) -> "Deferred":
        hidden, weight, _ = operands
        dtype = precision["dtype"] if precision["enabled"] else hidden.dtype
        probe = torch.zeros(1, dtype=dtype, device=hidden.device)
        for step in steps:
            probe = step(probe)
        shape = *hidden.shape[:-1], weight.size(0)
        tensor = names.make_wrapper(Deferred, shape, dtype=probe.dtype, device=probe.device)
        tensor.operands, tensor.steps, tensor.precision = operands, steps, precision
        tensor.is_recorded = torch.is_grad_enabled()
        return tensor

    def is_pending(self) -> bool:
        """Whether more can be put off, and still be recorded as it would be now."""
        return self.value is None and self.is_recorded == torch.is_grad_enabled()

    def compute(self, *operands: Any) -> Tensor:
        with torch.autocast(**self.precision):
            result = F.linear(*operands)
        for step in self.steps:
            result = step(result)
        return result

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
    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head = head

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if Deferred not in types:
            is_head = function is F.linear and len(args) == 3 and args[1] is self.head.weight
            if not is_head or args[0].dim() != 3:
                return function(*args, **kwargs)
            kind = args[0].device.type
            state = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
            return Deferred.of(
                args, (), {"device_type": kind, "enabled": state[0], "dtype": state[1]}
            )
        row, first = rules.row_of(function), args[0] if args else kwargs
        if function in _READ_NO_HISTORY:
            with names.DisableTorchFunction():
                return function(*args, **kwargs)
        is_alone = type(first) is Deferred and len(specs.tensors_in([args, kwargs])) == 1
        is_of_each = (row.rule is pointwise.apply or function in _CASTS) and not kwargs
        if is_alone and is_of_each and first.is_pending():
            steps = *first.steps, lambda x: function(x, *args[1:])
            return Deferred.of(first.operands, steps, first.precision)
        return wholes.call_with(computed, function, args, kwargs)


_READ_NO_HISTORY = {
    *(Tensor.size, Tensor.dim, Tensor.shape.__get__, Tensor.ndim.__get__),  # type: ignore[attr-defined]
    *(Tensor.dtype.__get__, Tensor.device.__get__),  # type: ignore[attr-defined]
}


def computed(tensor: Any) -> Any:
    if type(tensor) is not Deferred:
        return tensor
    if tensor.value is None:
        fallback.say_once("computes all logits despite skip_logits, since this line reads them")
        with torch.set_grad_enabled(tensor.is_recorded):
            tensor.value = tensor.compute(*tensor.operands)
    return tensor.value


def deferring(module: Any) -> Any:
    head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None
    is_linear = type(head) is torch.nn.Linear  # FSDP2 would free the weight of a unit of its own
    return _DeferHead(head) if is_linear else contextlib.nullcontext()


def total_loss(logits: Deferred, labels: Tensor, ignore_index: int, grid: Grid) -> Tensor:
    """The sum of the cross entropies. The scope is off."""
    hidden, weight, bias = logits.operands
    axis, size = grid.axes[-1], weight.size(0)
    is_by_class = grid.weights is not None and shards.dims_of(weight, grid)[axis] == 0
    # Each axis splits the positions, but for one that splits the classes.
    rows, classes = (1,) * len(grid.axes), (SHARED,) * len(grid.axes)
    if is_by_class:
        rows, classes = replaced(rows, axis, SHARED), replaced(classes, axis, 0)
    hidden, labels = (shards.take(x, rows, grid).flatten(0, 1) for x in (hidden, labels))
    weight, bias = (x if x is None else shards.take(x, classes, grid) for x in (weight, bias))

    def loss_of(part: Tensor, target: Tensor) -> Tensor:
        with names.DisableTorchFunction():
            own = logits.compute(part, weight, bias).float()
            if not is_by_class:
                return F.cross_entropy(own, target, ignore_index=ignore_index, reduction="sum")
            each = losses.over_classes(grid, axis, own, size, target, 0.0)
            return each.masked_fill(target == ignore_index, 0).sum()

    # The ranks that split the classes must cut alike.
    count = max(_MOST_LOGITS * (grid.size(axis) if is_by_class else 1) // size, 1)
    pairs = zip(hidden.split(count), labels.split(count), strict=True)
    options: Any = {"use_reentrant": False, "preserve_rng_state": False}
    run = loss_of if len(hidden) <= count else functools.partial(checkpoint, loss_of, **options)
    total = torch.stack([run(*each) for each in pairs]).sum()
    for each in grid.axes:
        total = all_reduce(total, grid.groups[each]) if rows[each] == 1 else total
    return total
