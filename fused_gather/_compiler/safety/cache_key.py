"""Keeps the on-disk compile cache from serving a graph that was lowered differently.

AOTAutograd keys a graph on what Dynamo traced, which is above our lowering.
"""

import functools
import hashlib

from fused_gather._native import build, native
from fused_gather._torch import names

_MARK = "\nfused_gather "
_groups: dict[str, tuple[int, str]] = {}


@functools.cache
def code_digest() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(build.PACKAGE_DIR.rglob("*.py")))
    return f"{hashlib.sha256(sources).hexdigest()[:16]} {build.build_key()}"


def include_group(group_name: str, num_ranks: int) -> None:
    """The same name can be a group of another size or backend in the next run."""
    _groups[group_name] = num_ranks, names.resolve_process_group(group_name).name()


def add_to_tag(tag: str) -> str:
    settings = native.transport_setting(), native.check_setting()
    return f"{tag}{_MARK}{code_digest()} {settings} {sorted(_groups.items())}"


def remove_from_tag(tag: str) -> str:
    return tag.partition(_MARK)[0]
