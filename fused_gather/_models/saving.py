"""Hooks that pack saved tensors, as `save_on_cpu` does, get the shard of a checkpoint's input.

Given the split tensor they would gather it, and the checkpoint would compute again on the whole.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fused_gather._models import scope
from fused_gather._models.engine import split
from fused_gather._torch import names


class _Packed(NamedTuple):
    shard: Any
    layout: Any
    grid: Any


def _on_shards(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> tuple[Any, Any]:
    def pack_shard(tensor: Tensor) -> Any:
        if type(tensor) is not split.Split:
            return pack(tensor)
        return _Packed(pack(tensor._local_tensor), tensor.form, tensor.grid)

    def unpack_shard(packed: Any) -> Tensor:
        if type(packed) is not _Packed:
            return unpack(packed)
        return split.wrap(unpack(packed.shard).detach(), packed.layout, packed.grid)

    return pack_shard, unpack_shard


def _is_foreign(pack: Any) -> bool:
    return getattr(pack, "__module__", "") not in ("torch.utils.checkpoint", __name__)


def enter(original: Callable[[Any], Any], hooks: Any) -> Any:
    """For hooks that start within a split model."""
    if torch.compiler.is_compiling() or scope.active_grid() is None:
        return original(hooks)
    if not _is_foreign(hooks.pack_hook):
        return original(hooks)
    return original(saved_tensors_hooks(*_on_shards(hooks.pack_hook, hooks.unpack_hook)))


def of_the_caller() -> Any:
    """A context for hooks that started before it."""
    hooks = names.saved_tensors_hooks(True)
    if hooks is None or not _is_foreign(hooks[0]) or isinstance(hooks[0], torch.fx.GraphModule):
        return contextlib.nullcontext()
    return saved_tensors_hooks(*_on_shards(*hooks))
