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
