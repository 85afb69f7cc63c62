"""Keeps the on-disk compile cache from serving a graph that was lowered differently.

AOTAutograd keys a graph on what Dynamo traced, which is above our lowering.
"""

import functools
import hashlib

from fused_gather._native import build, native
from fused_gather._torch import names


@functools.cache
def _code_digest() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(build.PACKAGE_DIR.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]


def lowering_key() -> str:
    """All that decides the lowering, apart from the graph and the groups."""
    settings = native.transport_setting(), native.check_setting()
    return f"{_code_digest()} {build.build_key()} {settings}"


def include_group(group_name: str, num_ranks: int) -> None:
    """The same name can be a group of another size in the next run."""
    # This maps names to cache keys of their own, and is part of every graph's key.
    config = names.inductor_config
    config.unsafe_marked_cacheable_functions = {
        **config.unsafe_marked_cacheable_functions,
        f"fused_gather.group.{group_name}": f"{lowering_key()} {num_ranks}",
    }
