"""Lets torch 2.11's Inductor generate GPU code for a length that is a sum or a difference.

It compares `batch * (s - c)` with `batch * s - batch * c` as written, and then fails an assertion
(pytorch/pytorch#181563, fixed in 2.12). The last shard and a ragged result have such lengths.
"""

import math
from collections.abc import Callable
from typing import Any

from fused_gather._torch import names


def split_with_like_forms(
    original: Callable[..., Any], node: Any, numel: Any, *args: Any, **kwargs: Any
) -> Any:
    own_form = math.prod(node._body.sizes[0])
    is_same = names.inductor("virtualized:V").graph.sizevars.statically_known_equals(
        own_form, numel
    )
    return original(node, own_form if is_same else numel, *args, **kwargs)


def read_strides_after_sizes(
    original: Callable[..., Any], meta: Any, all_args: Any, *, curr_start_idx: int
) -> tuple[tuple[int, ...], ...]:
    """A graph returns a DTensor's symbolic sizes and then its symbolic strides, and torch takes the
    sizes for both. The next compiled block then sees other strides, and compiles again."""
    values = iter(all_args[curr_start_idx:])
    return tuple(
        tuple(next(values) if each is None else each for each in outer)
        for outer in (meta.outer_size, meta.outer_stride)
    )
