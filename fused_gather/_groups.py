"""Turns every way of naming a group into its name, in code that Dynamo can trace."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fused_gather._native import native
from fused_gather._torch import compiler, groups

Group = dist.ProcessGroup | DeviceMesh | tuple[DeviceMesh, int | str] | str | None


def name_of(group: Group) -> str:
    if isinstance(group, str):
        return group
    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise ValueError("there is no default group; call dist.init_process_group() first")
    if isinstance(group, dist.ProcessGroup):
        return groups.name_of_group(group)
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"the mesh has {group.ndim} dims; pass (mesh, mesh_dim) as the group")
        return _name_of_mesh_dim(group, 0)
    if isinstance(group, tuple) and len(group) == 2 and isinstance(group[0], DeviceMesh):
        return _name_of_mesh_dim(*group)
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise _not_a_member("group")
    raise TypeError(
        f"group is {group!r}; pass a ProcessGroup, a 1-D DeviceMesh, (mesh, mesh_dim), "
        "a group name or None"
    )


def _not_a_member(what: str) -> ValueError:
    return ValueError(
        f"rank {dist.get_rank()} is not a member of the {what}; call this only on its members"
    )


def _name_of_mesh_dim(mesh: DeviceMesh, mesh_dim: int | str) -> str:
    names = mesh.mesh_dim_names or ()
    index = names.index(mesh_dim) if mesh_dim in names else mesh_dim
    if not isinstance(index, int) or not -mesh.ndim <= index < mesh.ndim:
        raise ValueError(
            f"the mesh has no dim {mesh_dim!r}; use an index below {mesh.ndim} or one of {names}"
        )
    if mesh.get_coordinate() is None:
        raise _not_a_member("mesh")
    return groups.name_of_mesh_dim(mesh, index)


@torch.compiler.assume_constant_result
def place_in(name: str) -> tuple[int, int]:
    """This rank's index in the group, and the group's size."""
    return native.member_of(name)


@torch.compiler.assume_constant_result
def is_plain_collective(device: torch.device, dtype: torch.dtype, name: str, *more: Any) -> bool:
    """Whether a call is sure to be one collective of the group's: see csrc/transport/route.cpp."""
    return native.is_plain_collective(device, dtype, name, *more)


def size_of(name: str) -> int:
    return place_in(name)[1]


def guard_place(name: str, place: tuple[int, int]) -> None:
    """A group can be made again, under the same name, with other ranks."""
    reason = f"this is rank {place[0]} of {place[1]} in group {name!r}"
    compiler.recompile_unless(functools.partial(_is_place, name, place), reason)


def _is_place(name: str, place: tuple[int, int]) -> bool:
    try:
        return native.member_of(name) == place
    except ValueError:
        return False
