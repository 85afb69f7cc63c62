"""Brings each rank a range of rows of a tensor that is split as by `torch.chunk`.

The ranges may overlap, and may reach past the tensor's ends. Only the rows that another rank holds
are sent. How many those are changes with the length, so a graph holds the exchange as one op.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_gather import _groups
from fused_gather._chunk import chunk_rows, shape_with
from fused_gather._collectives.all_to_all import all_to_all_ragged
from fused_gather._torch import compiler, first_use


def fetch(
    shard: Tensor, dim: int, size: int, bounds: list[int], mode: str, value: float, group_name: str
) -> Tensor:
    """`bounds` has each rank's first row and its end. `mode` and `value` are those of `F.pad`."""
    rank = _groups.place_in(group_name)[0]
    rows = bounds[2 * rank + 1] - bounds[2 * rank]
    run = _fetch_op if torch.compiler.is_compiling() else _Fetch.apply
    return run(shard, dim, size, bounds, rows, mode, value, False, group_name)


class _Run(NamedTuple):
    """Consecutive rows of one rank's shard. With no owner they are padding."""

    owner: int | None
    first: int
    rows: int


def _sources(start: int, stop: int, size: int, mode: str) -> list[tuple[int | None, int]]:
    """The first row and the length of each range of the tensor that this one is made of."""
    found: list[tuple[int | None, int]] = []
    while start < stop:
        if 0 <= start < size or mode == "circular":
            found.append((start % size, min(stop - start, size - start % size)))
        elif mode == "constant":
            found.append((None, (min(stop, 0) if start < 0 else stop) - start))
        else:
            edge = 0 if start < 0 else size - 1
            found.append((edge if mode == "replicate" else 2 * edge - start, 1))
        start += found[-1][1]
    return found


@functools.lru_cache(maxsize=64)
def _plan(size: int, bounds: tuple[int, ...], mode: str) -> list[list[_Run]]:
    """What each rank's range is made of."""
    plan: list[list[_Run]] = []
    chunk = chunk_rows(size, len(bounds) // 2)
    for start, stop in zip(bounds[::2], bounds[1::2], strict=True):
        plan.append([])
        for first, rows in _sources(start, stop, size, mode):
            if first is None:
                plan[-1].append(_Run(None, 0, rows))
                continue
            for owner in range(first // chunk, (first + rows - 1) // chunk + 1):
                low, high = max(first, owner * chunk), min(first + rows, (owner + 1) * chunk)
                plan[-1].append(_Run(owner, low - owner * chunk, high - low))
    return plan


def _swap(
    outgoing: list[list[Tensor]], incoming: list[list[int]], like: Tensor, dim: int, name: str
) -> list[Any]:
    """For each rank, an iterator over what it sent."""
    sent = torch.cat([like.narrow(dim, 0, 0), *itertools.chain(*outgoing)], dim)
    sizes = [sum(each.size(dim) for each in message) for message in outgoing]
    totals = [sum(each) for each in incoming]
    arrived = all_to_all_ragged(sent, dim, dim, sizes, totals, name).split(totals, dim)
    return [iter(x.split(each, dim)) for x, each in zip(arrived, incoming, strict=True)]


def _run(
    tensor: Tensor,
    dim: int,
    size: int,
    bounds: list[int],
    rows: int,
    mode: str,
    value: float,
    is_adjoint: bool,
    group_name: str,
) -> Tensor:
    """The adjoint takes each rank's range, and adds its rows up in their owners' shards."""
    rank, num_ranks = _groups.place_in(group_name)
    plan, ranks = _plan(size, tuple(bounds), mode), range(num_ranks)
    sends = any(run.owner not in (None, at) for at in ranks for run in plan[at])
    own = plan[rank]
    lent = [[run for run in plan[at] if run.owner == rank != at] for at in ranks]
    if is_adjoint:
        pairs = list(zip(own, tensor.split([run.rows for run in own], dim), strict=True))
        terms = [(run, piece) for run, piece in pairs if run.owner == rank]
        if sends:
            outgoing = [[x for run, x in pairs if run.owner == at != rank] for at in ranks]
            incoming = [[run.rows for run in each] for each in lent]
            arrived = _swap(outgoing, incoming, tensor, dim, group_name)
            terms += [(run, next(arrived[at])) for at in ranks for run in lent[at]]
        total = tensor.new_zeros(shape_with(tensor.shape, dim, rows))
        for run, piece in terms:
            total.narrow(dim, run.first, run.rows).add_(piece)
        return total
    if sends:
        outgoing = [[tensor.narrow(dim, run.first, run.rows) for run in each] for each in lent]
        incoming = [[run.rows for run in own if run.owner == at != rank] for at in ranks]
        arrived = _swap(outgoing, incoming, tensor, dim, group_name)
    pieces = []
    for owner, first, count in own:
        if owner is None:
            pieces.append(tensor.new_full(shape_with(tensor.shape, dim, count), value))
        else:
            pieces.append(
                tensor.narrow(dim, first, count) if owner == rank else next(arrived[owner])
            )
    return torch.cat(pieces, dim).contiguous()


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    tensor, dim, size, bounds, _, mode, _, is_adjoint, name = inputs
    ctx.adjoint = dim, size, bounds, tensor.size(dim), mode, 0.0, not is_adjoint, name


class _Fetch(torch.autograd.Function):
    """In eager mode, where observers should see the all-to-all itself."""

    forward, setup_context = staticmethod(_run), staticmethod(_save)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return _Fetch.apply(grad, *ctx.adjoint), *[None] * 8


_fetch_op = torch.library.custom_op(
    "fused_gather::_fetch_rows", _run, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_fetch_op.register_autograd(
    lambda ctx, grad: (_fetch_op(grad, *ctx.adjoint), *[None] * 8), setup_context=_save
)


@_fetch_op.register_fake
def _empty(tensor: Tensor, dim: int, size: int, bounds: list[int], rows: int, *_: Any) -> Tensor:
    if compiler.is_compiling():  # before it reads its caches
        first_use.of("compile")
    return tensor.new_empty(shape_with(tensor.shape, dim, rows))
