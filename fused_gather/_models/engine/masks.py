"""A mask of attention that is known by each query's span of keys, and has no memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_gather._dtensor import fallback
from fused_gather._dtensor.scope import map_tensors
from fused_gather._torch import names


class Described(Tensor):
    """Attention's rule reads the description. Any op gets the mask itself, which is built once."""

    # On the host, as [batch, 2, queries]: each query's first key, and one past its last.
    bounds: Tensor
    # As [batch, 1, 1, keys], if some keys within those are hidden from all queries.
    kept: Tensor | None
    build: Callable[[], Tensor]
    # The mask, once it is built. Aliases share this list.
    built: list[Tensor]

    @staticmethod
    def of(bounds: Tensor, kept: Any, device: Any, build: Callable[[], Tensor]) -> "Described":
        shape = bounds.size(0), 1, bounds.size(2), bounds.size(2)
        mask = names.make_wrapper(Described, shape, dtype=torch.bool, device=device)
        names.hide_pointer(mask)
        mask.bounds, mask.kept, mask.build, mask.built = bounds, kept, build, []
        return mask

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # A checkpoint detaches its inputs.
        if op is torch.ops.aten.detach.default and is_described(mask := args[0]):
            alias = Described.of(mask.bounds, mask.kept, mask.device, mask.build)
            alias.built = mask.built
            return alias
        options = {key: map_tensors(_built, each) for key, each in (kwargs or {}).items()}
        return op(*map_tensors(_built, args), **options)


def _built(mask: Any) -> Tensor:
    if type(mask) is not Described:
        return mask
    if not mask.built:
        fallback.say_once("builds a mask of length by length, since the model's own code reads it")
        with names.disable_current_modes():
            mask.built.append(mask.build().contiguous())
    return mask.built[0]


def is_described(mask: Any) -> bool:
    """Once it is built, the model may have written to it."""
    return type(mask) is Described and not mask.built
