"""Leaves the sums of gradients under `context_parallel` to FSDP2, which reduces them anyway."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fused_gather._models.engine import sums
from fused_gather._torch import fsdp


def leave_sums_to_fsdp(model: nn.Module, mesh: DeviceMesh) -> None:
    """If it reduces over other ranks, its own hook averages each shard over these as well."""
    ours, units = set(mesh.mesh.tolist()), fsdp.units_of(model)
    managed = fsdp.ids_of_parameters(units)
    for each in model.parameters():
        if id(each) not in managed:
            sums.allow_a_wait(each)
    for unit in units:
        common = ours & unit.ranks
        if common != ours:
            if len(common) > 1 or not unit.takes_a_hook():
                continue
            unit.module.set_all_reduce_hook(functools.partial(_average, mesh))
        if not _mark(unit):
            _MarkOnce(unit)


def _average(mesh: DeviceMesh, shard: Tensor) -> None:
    dist.all_reduce(shard.div_(mesh.size()), group=mesh.get_group())


def _mark(unit: fsdp.Unit) -> bool:
    """FSDP2 makes the parameters that the model's code sees when it first gathers them."""
    gathered = unit.gathered_parameters()
    for each in gathered:
        sums.set_averaged(each, True)
    return bool(gathered)


class _MarkOnce:
    def __init__(self, unit: fsdp.Unit) -> None:
        self.unit, self.handle = unit, unit.module.register_forward_pre_hook(self.run)

    @torch.compiler.disable
    def run(self, *_: Any) -> None:
        _mark(self.unit)
        self.handle.remove()
