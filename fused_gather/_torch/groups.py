"""What c10d and DeviceMesh keep private about a group."""

import os
import sys
import weakref
from collections.abc import Callable

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fused_gather._torch import names, unsupported


def name_of_group(group: dist.ProcessGroup) -> str:
    try:
        return group.group_name
    except RuntimeError:  # one written in Python has no backend to hold its name
        return names.registered_group_name(group)


def name_of_mesh_dim(mesh: DeviceMesh, mesh_dim: int) -> str:
    try:
        return mesh._dim_group_names[mesh_dim]
    except AttributeError:
        raise unsupported("DeviceMesh._dim_group_names", "is missing") from None


def watch(group_name: str, release: Callable[[], None], last_check: Callable[[], str]) -> None:
    """c10d has no hook for a group's end, but its Python object lives exactly as long."""
    # Without this, the extension releases an ended group when it meets the next one.
    if names.exists(names.resolve_process_group):
        group = names.resolve_process_group(group_name)
        finalizer = weakref.finalize(group, release)
        finalizer.atexit = False  # a user's own exit handler may still run a collective
        weakref.finalize(group, _exit_on_error, last_check)  # the later one runs first


def _exit_on_error(last_check: Callable[[], str]) -> None:
    """Python would drop an exception here, and a job with wrong results would seem to succeed."""
    if error := last_check():
        print(f"ValueError: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)
