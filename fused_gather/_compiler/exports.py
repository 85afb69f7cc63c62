"""In an exported program a shard's length is like data, and torch answers questions about it by
rules that need no guard. Those for a squeeze pick a shape, which is wrong for a shard of one row."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fused_gather._torch import names

# The fake modes of the exports that hold one of our ops.
ours: weakref.WeakSet[Any] = weakref.WeakSet()


def refuse_unknown_squeeze(original: Callable[..., Tensor], tensor: Tensor, dims: Any) -> Tensor:
    if getattr(tensor, "fake_mode", None) in ours and tensor.dim() > 0:
        for size in (tensor.size(dim) for dim in dims):
            if not names.has_hint(size) and not names.statically_known_true(size != 1):
                raise ValueError(
                    f"an exported program cannot squeeze dims {list(dims)} of {list(tensor.shape)}, "
                    "as a shard may or may not have one row; give the whole's length a `min` of "
                    "more than the number of ranks squared, or leave that dim out"
                )
    return original(tensor, dims)
