"""The meshes over which a model is split. Their ranks run the same code on the same plain tensors,
and draw from generators that are in step, so rules may assume more of them than of others."""

import sys

import torch
from torch.distributed.device_mesh import DeviceMesh

from fused_gather._dtensor.ops import planner

_meshes: set[DeviceMesh] = set()
clear = _meshes.clear


def add(mesh: DeviceMesh) -> None:
    if mesh not in _meshes:
        _meshes.add(mesh)
        planner.forget_plans()


def has(mesh: DeviceMesh) -> bool:
    return mesh in _meshes


def is_in_optimizer_step() -> bool:
    """Which all ranks take. Only calls that would otherwise raise ask, and an optimizer's hooks
    would leave their mark on after an error."""
    frame = sys._getframe() if _meshes else None
    while frame is not None:
        is_step = frame.f_code.co_name == "step"
        if is_step and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer):
            return True
        frame = frame.f_back
    return False
