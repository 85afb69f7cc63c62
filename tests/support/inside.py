"""Runs any function as a line of a split model, on tensors that are split along chosen dims."""

import functools

from torch import nn

from fused_gather import context_parallel, enable, tensor_parallel
from fused_gather._models.engine import inputs, shards
from fused_gather._models.scope import active_grid
from tests.models.families import Block, plan_for


class Runner(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block()])

    def forward(self, function, *args):
        return function(*args)


def model_of(world):
    """On 4 ranks it is split by both calls."""
    enable()
    model = _model_of(world)
    model._fused_gather_scopes[0].scope.grid.meets_compiled_code = False
    return model


@functools.cache
def _model_of(world):
    if world.size != 4:
        return context_parallel(Runner(), world.mesh)
    model = context_parallel(Runner(), world.mesh_2d["dp"])
    return tensor_parallel(model, world.mesh_2d["tp"], *plan_for(tensor_parallel, "blocks.*"))


def _split(tensor, dims, grid):
    piece = shards.take(tensor, dims, grid).clone()
    return shards.join(piece, dims, shards.lengths_of(tensor, dims), grid)


def split_along(tensor, dims):
    """A copy. `dims` has one for each call."""
    return inputs.unseen(_split, tensor, dims, active_grid())


def whole(tensor):
    return inputs.unseen(shards.whole, tensor, active_grid())
