"""What c10d and DeviceMesh keep private about a group."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fused_gather._torch import names, unsupported

# The guards that each trace has already.
_reasons: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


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


def watch(group_name: str, release: Callable[[], None]) -> None:
    """c10d has no hook for a group's end, but its Python object lives exactly as long."""
    # Without this, the extension releases an ended group when it meets the next one.
    if names.exists(names.resolve_process_group):
        finalizer = weakref.finalize(names.resolve_process_group(group_name), release)
        finalizer.atexit = False  # a user's own exit handler may still run a collective


def recompile_unless(holds: Callable[[], bool], reason: str) -> None:
    """Guards the graph being traced. To Dynamo a group's name is a string like any other."""
    context = names.TracingContext.get()
    if reason not in (reasons := _reasons.setdefault(context, set())):
        reasons.add(reason)
        guard = names.GlobalStateSource().make_guard(functools.partial(_add_guard, holds, reason))
        context.guards_context.dynamo_guards.add(guard)


def _add_guard(holds: Callable[[], bool], reason: str, builder: Any, guard: Any) -> None:
    builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [reason], guard.user_stack)
