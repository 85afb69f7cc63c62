"""`scaled_dot_product_attention` within a split model."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fused_gather import _groups
from fused_gather._collectives import attention
from fused_gather._collectives.attention import checks, masks
from fused_gather._collectives.attention.work import Work
from fused_gather._collectives.gather import gather_ragged
from fused_gather._models import shards

_HEADS, _POSITIONS = 1, 2


def attend(
    mesh: DeviceMesh,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not query.dim() == key.dim() == value.dim() == 4 or query.size(0) != key.size(0):
        return NotImplemented
    if key.shape[:3] != value.shape[:3] or not (enable_gqa or query.size(1) == key.size(1)):
        return NotImplemented
    mask = None if attn_mask is None else shards.whole(attn_mask)
    size, key_size = query.size(_POSITIONS), key.size(_POSITIONS)
    if shards.dim_of(query) == _POSITIONS:
        query, key, value = [shards.own(each, _POSITIONS, mesh) for each in (query, key, value)]
        result = attention.attention(
            *(query, key, value, size, mesh),
            key_size=None if size == key_size else key_size,
            attn_mask=mask,
            dropout_p=dropout_p,
            is_causal=is_causal,
            scale=scale,
        )
        return _join(result, _POSITIONS, size, mesh)
    if shards.dim_of(query) != _HEADS and size == 1:
        return NotImplemented  # too little work to pay for a collective

    checks.check_shapes(query, key, value)
    heads, key_heads = checks.fix_heads(query, key, value)
    # Only a split of the queries reads the ranks' own lengths.
    is_even = heads % mesh.size() == 0
    sizes = [size] + [0] * (mesh.size() - 1) if is_even else shards.lengths(size, mesh)
    work = Work(_groups.name_of(mesh), heads, key_heads, sizes, [key_size], is_causal, True)
    mask = None if mask is None else masks.own_heads(mask, query, work)
    operands = _own_operands([query, key, value], work, mesh)
    queries, keys, values, mask = checks.cast_operands(*operands, mask)
    result = attention.attend_by_piece(queries, keys, values, mask, work, dropout_p, scale)
    return _join(result, _HEADS, heads, mesh) if is_even else _gather(result, work)


def _join(result: Tensor, dim: int, size: int, mesh: DeviceMesh) -> Tensor:
    """In the memory order of torch's kernels, on which a model's next view may rely."""
    dim = _POSITIONS if dim == _HEADS else _HEADS
    return shards.join(result.transpose(1, 2), dim, size, mesh).transpose(1, 2)


def _own_operands(operands: list[Tensor], work: Work, mesh: DeviceMesh) -> list[Tensor]:
    """This rank's queries of its heads, and those heads' keys and values."""
    num_split = 0 if work.num_parts > 1 else 1 if work.copies > 1 else 3
    results = [shards.own(each, _HEADS, mesh) for each in operands[:num_split]]
    for each in shards.shared(operands[num_split:], mesh):
        if results and work.copies > 1:
            each = each.repeat_interleave(work.copies, _HEADS)
        each = each.chunk(work.num_columns, _HEADS)[work.column]
        if not results:
            each = torch.cat([each.narrow(_POSITIONS, *x) for x in work.pieces_of(work.part)], 2)
        results.append(each)
    return results


def _gather(result: Tensor, work: Work) -> Tensor:
    """The whole, from each rank's queries of its heads."""
    lengths = [
        [length for _, length in work.pieces_of(rank // work.num_columns)]
        for rank in range(work.num_ranks)
    ]
    sizes = [sum(each) for each in lengths]
    arrived = gather_ragged(result.permute(2, 0, 1, 3), 0, sizes, work.group_name, grad="slice")
    by_rank = [x.split(each) for x, each in zip(arrived.split(sizes), lengths, strict=True)]
    rows = []
    for piece in range(work.num_pieces):
        first = work.part_of(piece) * work.num_columns
        columns = by_rank[first : first + work.num_columns]
        rows.append(torch.cat([x[piece // work.num_parts].transpose(0, 1) for x in columns], 2))
    return torch.cat(rows, 1).transpose(1, 2)
