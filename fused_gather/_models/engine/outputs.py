"""What the outermost call of a split model hands back."""

import dataclasses
import functools
import weakref
from collections.abc import MutableMapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._models.engine import shards
from fused_gather._models.engine.grid import Grid
from fused_gather._models.engine.split import Split
from fused_gather._torch import names


def made_whole(result: Any, kept: Any, grid: Grid) -> Any:
    """All but `kept`. What lies within an object of another kind, such as a cache, stays split."""
    return _convert([] if kept is None else [(kept, kept)], grid, result)


def _convert(known: list[tuple[Any, Any]], grid: Grid, value: Any) -> Any:
    convert = functools.partial(_convert, known, grid)
    if isinstance(value, DTensor):
        for tensor, whole in known:
            if tensor is value:
                return whole
        known.append((value, _gathered(value, grid)))
        return known[-1][1]
    # In place, so that they keep any further attributes.
    if isinstance(value, MutableMapping):
        for key in list(value.keys()):
            if (new := convert(value[key])) is not value[key]:
                value[key] = new
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, convert(getattr(value, field.name)))
        return value
    if type(value) in (list, tuple):  # a pytree's walk would leave them to the garbage collector
        return type(value)([convert(each) for each in value])
    if isinstance(value, Tensor) or names.pytree.tree_is_leaf(value):
        return value
    return names.pytree.tree_map(convert, value, is_leaf=lambda each: each is not value)


def _gathered(tensor: DTensor, grid: Grid) -> Tensor:
    whole = shards.whole(tensor, grid)
    if type(tensor) is Split and whole.requires_grad and shards.is_split(tensor):
        _Relay(tensor, whole, grid)
    return whole


class _Relay:
    """Later layers may have read the split tensor, as they do each of `hidden_states`. The whole's
    hooks and its retained gradient then get those layers' part too."""

    def __init__(self, tensor: Split, whole: Tensor, grid: Grid) -> None:
        self.whole, self.grid = weakref.ref(whole), grid
        self.dims, self.shape = tensor.dims, tensor.shape
        # In this pass, the gradient that came through the whole, and what the shard got of it.
        self.own: Tensor | None = None
        self.piece: Tensor | None = None
        node: Any = whole.grad_fn
        node.register_prehook(self._note_own)
        if len(grid.axes) == 1:
            node.register_hook(self._note_piece)
        shards.local(tensor).register_hook(self._relay)

    def _note_own(self, grads: Any) -> None:
        self.own = grads[0]

    def _note_piece(self, results: Any, _: Any) -> None:
        self.piece = results[0]

    def _relay(self, grad: Tensor | None) -> Tensor | None:
        own, piece, grid = self.own, self.piece, self.grid
        self.own = self.piece = None
        if grad is None or grad is piece:
            return None
        # All ranks gather, since only one may have asked for the gradient.
        total = shards.move(grad, self.dims, grid.unsplit, self.shape, grid)
        if (whole := self.whole()) is None:
            return None
        rest = changed = total if own is None else total - own
        for hook in list((whole._backward_hooks or {}).values()):
            changed = changed if (result := hook(changed)) is None else result
        if whole.retains_grad:
            whole.grad = changed.clone() if whole.grad is None else whole.grad + changed
        if changed is rest:
            return None
        total = changed if own is None else changed + own
        return shards.move(total, grid.unsplit, self.dims, self.shape, grid)
