"""In an exported program a shard's length is like data, about which torch assumes what it must.

For a squeeze that picks a shape, which is wrong for a shard of one row.
"""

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
                    f"an exported program cannot squeeze dims {list(dims)} of "
                    f"{list(tensor.shape)}, as a shard may or may not have one row; give the "
                    "whole's length a `min` above the number of ranks squared, or skip that dim"
                )
    return original(tensor, dims)
