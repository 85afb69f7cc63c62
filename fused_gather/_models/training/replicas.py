"""The ranks of a split model's mesh are one replica. The world is made of such replicas."""

import weakref
from typing import Any

import torch.distributed as dist
from torch import nn

from fused_gather._dtensor.keep_sharded.replicating import scopes_of
from fused_gather._models.engine.grid import Grid

# For each world, its groups by their members, since making one is slow and holds memory.
_groups: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def grid_of(model: Any) -> Grid | None:
    """None unless it is a split model, or holds one."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        for each in scopes_of(module):
            if hasattr(each, "agreement"):
                return each.scope.grid
    return None


def members_of(grid: Grid) -> list[int]:
    return grid.mesh.mesh.flatten().tolist()


class Replicas:
    """All ranks of the world make this together."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        width = 1 if grid.weights is None else grid.weights.size()
        found: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(found, (members_of(grid), width))
        meshes = sorted({tuple(members) for members, _ in found})
        shapes = {(len(members), each) for members, each in found}
        if len(shapes) > 1 or sum(map(len, meshes)) != len(found):
            raise ValueError(
                f"the ranks' models are split over {[list(each) for each in meshes]}; to train "
                "them as replicas, split each alike, over dims of one mesh of all ranks"
            )
        self.count, self.size = len(meshes), len(meshes[0])
        self.index = meshes.index(tuple(members_of(grid)))
        self.is_first_of_mesh = members_of(grid)[0] == dist.get_rank()
        # The ranks at this one's place in each replica.
        self.peers = _own_group([list(each) for each in zip(*meshes, strict=True)])
        # The ranks that hold the same piece of each weight.
        self.holders = _own_group(
            [[rank for mesh in meshes for rank in mesh[at::width]] for at in range(width)]
        )

    def check(self, model: nn.Module, grid: Grid) -> None:
        if sorted(members_of(grid)) != sorted(members_of(self.grid)):
            raise ValueError(
                f"this {type(model).__name__} is split over the ranks {members_of(grid)}, and the "
                f"trainer's other model over {members_of(self.grid)}; split both over the same"
            )


def _own_group(partition: list[list[int]]) -> Any:
    known = _groups.setdefault(dist.group.WORLD, {})
    if (key := str(partition)) not in known:
        known[key] = dist.new_subgroups_by_enumeration(partition)[0]
    return known[key]
