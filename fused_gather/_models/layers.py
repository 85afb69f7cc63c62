"""Layers on shards. What each sends follows from how its weight and its input are split.

Each rule takes the mesh and its function's arguments, and may return NotImplemented.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial

from fused_gather import _groups
from fused_gather._collectives.all_reduce import all_reduce
from fused_gather._collectives.gather import gather_ragged
from fused_gather._collectives.reduce_scatter import reduce_scatter_unpad
from fused_gather._models import gradients, shards


def linear(mesh: DeviceMesh, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    for known_weight, result in _products_of(input):
        if known_weight is weight:
            return result
    if weight.dim() != 2 or (bias is not None and bias.dim() != 1):
        return NotImplemented
    if shards.dim_of(weight) == 0:
        return shards.join(_own_columns(mesh, input, weight, bias), -1, weight.size(0), mesh)
    if shards.dim_of(weight) == 1:
        return _sum_up(mesh, F.linear(shards.own(input, -1, mesh), shards.local(weight)), bias)
    dim = shards.dim_of(input)
    if dim is None or dim == input.dim() - 1:
        return NotImplemented
    weights = shards.shared([weight] if bias is None else [weight, bias], mesh, in_place=True)
    return shards.join(F.linear(shards.local(input), *weights), dim, input.size(dim), mesh)


def _own_columns(mesh: DeviceMesh, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(input, DTensor) and input.placements[0].is_replicate():
        # Its gradients from several layers are added up before they are sent.
        input = input.to_local(grad_placements=[Partial()])
    else:
        (input,) = shards.shared([input], mesh)
    bias = None if bias is None else shards.own(bias, 0, mesh)
    return F.linear(input, shards.local(weight), bias)


def multiply_ahead(mesh: DeviceMesh, input: DTensor, layers: Sequence[Any]) -> None:
    """Gathers the results of these column-split layers in one collective, for `linear` to find."""
    own = torch.cat([_own_columns(mesh, input, x.weight, x.bias) for x in layers], -1)
    widths = [shards.lengths(each.weight.size(0), mesh) for each in layers]
    by_rank = list(zip(*widths, strict=True))
    gathered = gather_ragged(own, -1, [sum(each) for each in by_rank], mesh, grad="slice")
    pieces = gathered.split([width for each in by_rank for width in each], -1)
    input._fused_gather_products = [  # type: ignore[attr-defined]
        (each.weight, torch.cat(pieces[index :: len(layers)], -1))
        for index, each in enumerate(layers)
    ]


def _products_of(input: Tensor) -> Any:
    # A module's backward hook hands it an alias of its input.
    base = None if torch.compiler.is_compiling() else input._base
    if base is not None and (base.shape, base.stride()) == (input.shape, input.stride()):
        input = base
    return getattr(input, "_fused_gather_products", ())


def forget_products(written: Tensor) -> None:
    for each in [written] if torch.compiler.is_compiling() else [written, written._base]:
        if hasattr(each, "_fused_gather_products"):
            each._fused_gather_products = ()  # type: ignore[union-attr]


def _sum_up(mesh: DeviceMesh, term: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each rank keeps a piece of the sequence, if there is one to split."""
    if term.dim() != 3 or term.size(1) == 1:
        total = all_reduce(term, _groups.name_of(mesh))
        if bias is None:
            return total
        return total + shards.whole(gradients.equalized(bias, mesh)).to(total.dtype)
    piece = reduce_scatter_unpad(term, 1, mesh)
    if bias is not None:
        piece = piece + shards.shared([bias], mesh)[0].to(piece.dtype)
    return shards.join(piece, 1, term.size(1), mesh)


def embedding(
    mesh: DeviceMesh,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if shards.dim_of(weight) is None or max_norm is not None or scale_grad_by_freq or sparse:
        return NotImplemented
    ids, table, size = shards.whole(input), shards.local(weight), weight.size(0)
    if shards.dim_of(weight) == 1:
        return shards.join(F.embedding(ids, table, padding_idx), -1, weight.size(1), mesh)
    rows, start = shards.extent(size, mesh)
    is_here = padding_idx is not None and start <= padding_idx % size < start + rows
    skipped = padding_idx % size - start if is_here else -1  # type: ignore[operator]
    result = _sum_up(mesh, _OwnRows.apply(ids, table, start, size, skipped))
    if isinstance(result, DTensor) and not torch.compiler.is_compiling():
        # As in any op's result. Otherwise a compiled first block would take a graph of its own.
        result._local_tensor = result._local_tensor.detach()
    return result


class _OwnRows(torch.autograd.Function):
    """Looks ids up in the part of a table from row `start` on. Those of other parts give zeros."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, part: Tensor, start: int, size: int, skipped: int) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.place = start, part.size(0), skipped
        own = (ids - start).clamp(0, part.size(0) - 1)
        # An id outside the whole table stays outside this part, and fails as it would unsharded.
        found = F.embedding(torch.where((ids >= 0) & (ids < size), own, part.size(0)), part)
        return found.masked_fill((own != ids - start).unsqueeze(-1), 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids,), (start, rows, skipped) = ctx.saved_tensors, ctx.place
        grad = grad.masked_fill(((ids < start) | (ids >= start + rows)).unsqueeze(-1), 0)
        # Spread over all rows: clamped, most tokens would add their zeros to the same two.
        own = (ids - start) % rows
        total = torch.ops.aten.embedding_dense_backward(grad, own, rows, skipped, False)
        return None, total, None, None, None


def matmul(mesh: DeviceMesh, input: Tensor, other: Tensor) -> Any:
    """On split heads or rows, as in an attention that is written out."""
    dim = shards.dim_of(input)
    if other.dim() == 2 and input.dim() >= 2 and shards.dim_of(other) is not None:
        return linear(mesh, input, other.mT)
    if dim is None or dim == input.dim() - 1 or not 2 <= other.dim() <= input.dim():
        return NotImplemented
    same = dim - input.dim()  # counted from the end
    if same < -2 and -same <= other.dim() and other.size(same) == input.size(dim):
        other = shards.own(other, same, mesh)
    elif same == -2 or -same > other.dim() or other.size(same) == 1:
        if shards.dim_of(other) is not None:
            shards.log_gather("matmul")
        (other,) = shards.shared([other], mesh)
    else:
        return NotImplemented
    return shards.join(shards.local(input) @ other, dim, input.size(dim), mesh)


def cat(mesh: DeviceMesh, tensors: Sequence[Tensor], dim: int = 0, *, axis: Any = None) -> Any:
    dim = dim if axis is None else axis
    # A cache starts as such a tensor.
    kept = [x for x in tensors if isinstance(x, DTensor) or x.dim() > 1 or x.numel() > 0]
    split = [shards.dim_of(each) for each in kept if shards.dim_of(each) is not None]
    if not split or (len(kept) > 1 and split[0] == dim % kept[0].dim()):
        return NotImplemented
    empty = [x for x in tensors if not isinstance(x, DTensor) and x.dim() == 1 and x.numel() == 0]
    joined = torch.cat([*empty, *[shards.own(each, split[0], mesh) for each in kept]], dim)  # type: ignore[arg-type]
    return shards.join(joined, split[0], kept[0].size(split[0]), mesh)  # type: ignore[arg-type]
