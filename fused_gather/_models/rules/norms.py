"""Group, batch and instance norms, with the statistics of the whole.

Each rank finds the count, the mean and the squared deviations of its part of each channel, in
float32 at least. One gather brings all of those to all ranks, which combine them alike.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fused_gather._collectives.gather import gather_unpad
from fused_gather._models.engine import choice, shards
from fused_gather._models.engine.grid import Dims, Grid


def group_norm(
    grid: Grid,
    _: Any,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if not _fits(input, weight, bias) or num_groups <= 0 or input.size(1) % num_groups != 0:
        return NotImplemented
    dims, piece = _take(input, grid)
    if piece.is_cuda and torch.is_autocast_enabled("cuda") and piece.dtype != torch.float64:
        piece = piece.float()  # as autocast does
    moments = _combine(_moments_of(piece, input, dims, grid).unflatten(2, (num_groups, -1)), 3)
    count, mean, squares = moments.repeat_interleave(input.size(1) // num_groups, 2)
    return _normalize(grid, piece, input, dims, mean, squares / count + eps, weight, bias)


def batch_norm(
    is_by_sample: bool,
    grid: Grid,
    _: Any,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
    use_input_stats: bool = True,
) -> Any:
    """Also `instance_norm`, which names its flag otherwise."""
    measures = (use_input_stats and is_by_sample) if training is None else training
    running: Any = [each for each in (running_mean, running_var) if each is not None]
    has_stats = len(running) == 2 or (measures and not running)
    if not (has_stats and _fits(input, weight, bias, *running)):
        return NotImplemented
    if measures and math.prod(input.shape[2:]) * (1 if is_by_sample else len(input)) == 1:
        return NotImplemented
    dims, piece = _take(input, grid)
    if not measures:
        mean, variance = [
            shards.take(x, shards.shared(dims), grid).to(_wide(piece)) for x in running
        ]
        mean, variance = [each.expand(len(input), -1) for each in (mean, variance)]
        return _normalize(grid, piece, input, dims, mean, variance + eps, weight, bias)
    moments = _moments_of(piece, input, dims, grid)
    count, mean, squares = (
        moments if is_by_sample else _combine(moments, 1)[:, None].expand_as(moments)
    )
    for each, new in zip(running, (mean, squares / (count - 1)), strict=False):
        each.detach().lerp_(new.detach().mean(0).to(each.dtype), momentum)
    return _normalize(grid, piece, input, dims, mean, squares / count + eps, weight, bias)


def _fits(input: Tensor, *of_channels: Any) -> bool:
    if input.dim() < 2 or 0 in input.shape or not shards.is_split(input):
        return False
    are_alike = all([each is None or each.shape == input.shape[1:2] for each in of_channels])
    return are_alike and input.dtype.is_floating_point


def _take(input: Tensor, grid: Grid) -> tuple[Dims, Tensor]:
    dims = choice.one_axis_each(shards.dims_of(input, grid))
    return dims, shards.take(input, dims, grid)


def _wide(piece: Tensor) -> torch.dtype:
    return torch.promote_types(piece.dtype, torch.float32)


def _by_channel(piece: Tensor) -> Tensor:
    return piece.reshape(*piece.shape[:2], math.prod(piece.shape[2:]))


def _moments_of(piece: Tensor, whole: Tensor, dims: Dims, grid: Grid) -> Tensor:
    """As [3, batch, channels], for the whole. Each rank uses them for its own part."""
    mean, squares = _Moments.apply(flat := _by_channel(piece))
    moments = torch.stack([torch.full_like(mean, flat.size(2)), mean, squares])
    for axis in grid.axes:
        dim: Any = dims[axis]
        if dim in (0, 1):
            moments = gather_unpad(moments, dim + 1, whole.shape[dim], grid.groups[axis])
        elif dim is not None:
            by_rank = gather_unpad(moments[:, None], 1, grid.size(axis), grid.groups[axis])
            moments = _combine(by_rank, 1)
    return moments


def _combine(moments: Tensor, dim: int) -> Tensor:
    """Chan's formula, in which no large terms cancel."""
    counts, means, squares = moments
    count = counts.sum(dim - 1, keepdim=True)
    mean = (counts * means).sum(dim - 1, keepdim=True) / count.clamp_min(1)
    total = (squares + counts * (means - mean).square()).sum(dim - 1, keepdim=True)
    return torch.stack([count, mean, total]).squeeze(dim)


def _normalize(
    grid: Grid,
    piece: Tensor,
    whole: Tensor,
    dims: Dims,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    given = [each for each in (weight, bias) if each is not None]
    taken = shards.take_all(given, [shards.shared(dims)] * len(given), grid)
    scale = variance.rsqrt() if weight is None else variance.rsqrt() * taken[0]
    shift = torch.zeros_like(mean) if bias is None else taken[-1].to(mean.dtype).expand_as(mean)
    terms = torch.stack([mean, scale.to(mean.dtype), shift])
    for axis in grid.axes:
        dim: Any = dims[axis]
        if dim in (0, 1):
            rows, start = grid.extent(axis, whole.shape[dim])
            terms = terms.narrow(dim + 1, start, rows)
    result = _Affine.apply(piece, *terms.contiguous())
    return shards.join(result, dims, shards.lengths_of(whole, dims), grid)


def _deviations(flat: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """In the tensor's own dtype, from the nearest number to the mean. Also what that misses."""
    near = mean.detach().to(flat.dtype)
    return flat - near[..., None], mean - near


def _scaled(flat: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`(flat - mean) * scale + shift`, rounded once."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or flat.numel() == 0:
        return ((flat - mean[..., None]) * scale[..., None] + shift[..., None]).to(flat.dtype)
    # One pass, with no wide copy.
    mean, scale, shift = [each.flatten() for each in (mean, scale, shift)]
    operands = flat.reshape(1, len(mean), -1), scale, shift, mean, torch.zeros_like(mean)
    return torch.native_batch_norm(*operands, False, 0.0, 1.0)[0].view(flat.shape)


class _Moments(torch.autograd.Function):
    """Both functions keep only the input, as torch's own norms do."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor) -> tuple[Tensor, Tensor]:
        wide, count = _wide(flat), flat.size(2)
        mean = flat.sum(2, dtype=wide) / max(count, 1)
        deviations, missed = _deviations(flat, mean)
        if flat.dtype == wide:
            squares = deviations.square_().sum(2)
        else:  # whose squares could overflow
            squares = torch.linalg.vector_norm(deviations, dim=2, dtype=wide).square()
        ctx.save_for_backward(flat, mean)
        return mean, (squares - count * missed.square()).clamp_min(0)

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_squares: Tensor) -> Tensor:
        flat, mean = ctx.saved_tensors
        return _scaled(flat, mean, 2 * of_squares, of_mean / max(flat.size(2), 1))


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        ctx.save_for_backward(piece, mean, scale)
        # No view, since the model may write to it.
        return _scaled(_by_channel(piece), mean, scale, shift).view(piece.shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        piece, mean, scale = ctx.saved_tensors
        flat, zeros = _by_channel(grad), torch.zeros_like(mean)
        deviations, missed = _deviations(_by_channel(piece), mean)
        of_shift = flat.sum(2, dtype=mean.dtype)
        of_scale = (flat * deviations.to(mean.dtype)).sum(2) - missed * of_shift
        return (
            _scaled(flat, zeros, scale, zeros).view(piece.shape),
            -scale * of_shift,
            of_scale,
            of_shift,
        )
