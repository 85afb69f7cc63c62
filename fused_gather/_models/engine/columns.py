"""The input of a module with several column-split layers, which is gathered once for all of them.

Their terms of its gradient are added up before they are sent. Any other use gives the whole
gradient on every rank, of which the first rank's counts as its term.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from fused_gather._collectives.all_reduce import whole_of_terms
from fused_gather._models.engine import aliases, gradients, shards, split
from fused_gather._models.engine.grid import Dims, Grid, placements_of, replaced
from fused_gather._models.engine.shards import SHARED
from fused_gather._models.engine.split import Split
from fused_gather._torch import names


def gathered(input: Tensor, grid: Grid) -> Tensor:
    axis, have = grid.axes[-1], shards.dims_of(input, grid)
    dims = replaced(have, axis, None)
    if grid.uses_dtensor() or (isinstance(input, DTensor) and type(input) is not Split):
        return _as_dtensor(input, have, dims, grid)
    if not torch.is_grad_enabled():
        return input if have == dims else shards.copy_of(input, dims, grid)  # type: ignore[arg-type]
    wanted = replaced(have, axis, SHARED)
    if have != dims:
        shared = piece_of(input, wanted, grid)
        whole = whole_of_terms(shared, grid.rank([axis]) == 0)
        result = shards.copy_of(input, dims, grid, whole)  # type: ignore[arg-type]
    elif shards.local(input).requires_grad:
        shared = shards.take(input, wanted, grid)
        result = split.wrap(shards.local(input), shards.layout_of(input, grid), grid)
        if type(input) is Split:
            aliases.note_view(input, result)
    else:
        return input
    result.origin = input
    result.shared = _state_of(result, wanted), shared
    return result


def _as_dtensor(input: Tensor, have: Dims, dims: Dims, grid: Grid) -> Tensor:
    if not isinstance(input, DTensor):
        return DTensor.from_local(input, grid.mesh, run_check=False)
    if len(have) == 2 and have[0] == have[1]:  # as DTensor would plan it, but with no guard
        piece = shards.take(input, dims, grid)
        return shards.join(piece, dims, shards.lengths_of(input, dims), grid)
    return input.redistribute(placements=placements_of(dims)[-input.device_mesh.ndim :])


def _state_of(input: Split, wanted: Dims) -> tuple[Any, ...]:
    """A checkpoint must find as little when it computes again."""
    checkpoint = names.saved_tensors_hooks(True)
    settings = torch.is_grad_enabled(), input.is_linked, checkpoint and id(checkpoint[0])
    return wanted, aliases.count_writes(input), *settings


def piece_of(input: Tensor, wanted: Dims, grid: Grid) -> Tensor:
    """`shards.take`, for a layer. Those that read the same tensor share its gather."""
    if type(input) is Split:
        is_gathered = (
            wanted[-1] == SHARED and input.dims[-1] is not None and torch.is_grad_enabled()
        )
        if input.shared is not None and input.shared[0] == _state_of(input, wanted):
            return input.shared[1]
        if is_gathered and grid.weights is not None:
            input.shared = _state_of(input, wanted), shards.take(input, wanted, grid)
            return input.shared[1]
    elif SHARED in wanted and isinstance(input, DTensor) and not gradients.is_weight(input):
        placements = placements_of(tuple([None if dim == SHARED else dim for dim in wanted]))
        if list(input.placements) == placements:
            pairs = zip(wanted, placements, strict=True)
            return input.to_local(
                grad_placements=[Partial() if d == SHARED else p for d, p in pairs]
            )
    return shards.take(input, wanted, grid)
