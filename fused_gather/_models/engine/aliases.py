"""Keeps the views of a `Split` in step with it.

Most are views of its shard. One that needs other ranks' rows is a view of a copy. A write to that
goes on to the base at once. A write to the base is only counted, and the copy is made again when it
is next read: which views are alive may differ between ranks, so that must decide no collective.
"""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fused_gather._models.engine import split
from fused_gather._models.engine.split import Split
from fused_gather._native import native


@dataclass
class _Source:
    base: Split
    copy: Tensor
    # The copy's values from the base's shard, and the base's from the copy.
    pull: Callable[[Tensor], Tensor]
    push: Callable[[Tensor, Tensor], Tensor]
    # How many writes the base had when they last agreed.
    num_writes: int
    is_recorded: bool


class Memory:
    __slots__ = "num_writes", "source", "views"

    def __init__(self, first: Split) -> None:
        self.views, self.num_writes = [weakref.ref(first)], 0
        self.source: _Source | None = None

    def refresh(self) -> None:
        source = self.source
        assert source is not None
        with torch.set_grad_enabled(source.is_recorded and not torch.is_inference_mode_enabled()):
            shard = split.shard_of(source.base)
            if source.num_writes != source.base.memory.num_writes:
                source.num_writes = source.base.memory.num_writes
                source.copy.copy_(source.pull(shard))
                self.count_write()

    def count_write(self) -> None:
        self.num_writes += 1
        for view in (each() for each in self.views):
            # Autograd refuses some views once their base is written, but only when they are used.
            with contextlib.suppress(RuntimeError):
                if type(view) is Split:
                    split.note_write(view)


def _memory_of(tensor: Split) -> Memory:
    if tensor.memory is None:
        tensor.memory = Memory(tensor)
    return tensor.memory


def note_view(base: Split, view: Split) -> Split:
    memory = view.memory = _memory_of(base)
    if len(memory.views) % 64 == 0:  # a tensor that is kept may be viewed in each step
        memory.views = [each for each in memory.views if each() is not None]
    memory.views.append(weakref.ref(view))
    return view


def note_copy(
    base: Split,
    copy: Split,
    pull: Callable[[Tensor], Tensor],
    push: Callable[[Tensor, Tensor], Tensor],
) -> Split:
    count, is_recorded = _memory_of(base).num_writes, torch.is_grad_enabled()
    _memory_of(copy).source = _Source(base, copy.shard, pull, push, count, is_recorded)
    return copy


def note_write(tensor: Split) -> None:
    memory = _memory_of(tensor)
    memory.count_write()
    if (source := memory.source) is not None:
        shard = split.shard_of(source.base)
        shard.copy_(source.push(source.copy, shard))
        note_write(source.base)
        source.num_writes = source.base.memory.num_writes


def root_of(tensor: Split) -> Memory:
    memory = _memory_of(tensor)
    return memory if memory.source is None else root_of(memory.source.base)


def count_writes(tensor: Split) -> int:
    """With those to its base, if it is a copy."""
    if tensor.memory is not None and tensor.memory.source is not None:
        tensor.memory.refresh()
    return 0 if tensor.memory is None else tensor.memory.num_writes


native.set_split_class(Split, split.own_gradient, note_view)
