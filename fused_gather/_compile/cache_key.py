"""Keeps the on-disk compile cache from serving a graph that was lowered differently.

AOTAutograd keys a graph on what Dynamo traced, which is above our lowering.
"""

import functools
import hashlib

import torch._inductor.config

from fused_gather import _build, _groups
from fused_gather._library import native


@functools.cache
def _code_digest() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(_build.PACKAGE_DIR.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]


def lowering_key() -> str:
    """All that decides the lowering, apart from the graph and the groups."""
    return f"{_code_digest()} {native.transport_setting()} {native.check_setting()}"


def include_group(group_name: str) -> None:
    # The same name can be a group of another size in the next run.
    try:
        num_ranks = _groups.size_of(group_name)
    except ValueError:
        return  # Shapes can be traced without a group; a graph cannot be lowered without one.
    # This maps names to cache keys of their own, and is part of every graph's key.
    config = torch._inductor.config
    config.unsafe_marked_cacheable_functions = {
        **config.unsafe_marked_cacheable_functions,
        f"fused_gather.group.{group_name}": f"{lowering_key()} {num_ranks}",
    }
