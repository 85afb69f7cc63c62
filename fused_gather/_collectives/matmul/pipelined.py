"""A collective that overlaps with its matmuls, for `overlap=True` and for async TP alike.

Each direction is one op, which decides when it runs between a pipeline and plain.py. So the limit
on rows costs no guard. The decision reads only what is equal on all ranks.

The pipelines are torch's, and demand even shards, which padding at the tail gives them. Torch's own
ops around them would compile a kernel for each length, or pick one that takes only some lengths.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fused_gather import _groups
from fused_gather._chunk import chunk_rows, shard_extent
from fused_gather._collectives.matmul import local, plain
from fused_gather._compiler import lowering
from fused_gather._native import native
from fused_gather._ops import ops
from fused_gather._torch import compiler, first_use, names, symmetric_memory

# A pipeline runs one matmul for each rank, and barriers between them. An estimate.
FEWEST_ROWS_OF_A_RANK = 512


def _pipelines(tensor: Tensor, size: int, row_bytes: int, dtype: torch.dtype, name: str) -> bool:
    """`row_bytes` is the workspace that each row of a slot needs."""
    (outer, _, inner, _), num_ranks = tensor.shape, _groups.size_of(name)
    slot_rows = outer * chunk_rows(size, num_ranks) * inner
    return (
        num_ranks > 1
        and _groups.is_plain_collective(tensor.device, dtype, name)
        # Before the limit, so that its one wait falls in the first call.
        and symmetric_memory.connects(name, tensor.device)
        and slot_rows >= FEWEST_ROWS_OF_A_RANK
        and row_bytes > 0
        and symmetric_memory.reserve(name, slot_rows * row_bytes)
    )


def _prepare_to_compile() -> None:
    """Before the compiler reads its caches."""
    if compiler.is_compiling():
        first_use.of("compile")
        first_use.of("own_collective")


def _padded_matrix(tensor: Tensor, rows: int) -> Tensor:
    """Rows-first, with `rows` along the split dim."""
    tensor = local.rows_first(tensor)
    if rows > tensor.size(0):
        tensor = pad(tensor, (0, 0, 0, 0, 0, 0, 0, rows - tensor.size(0)))
    return tensor.contiguous().flatten(0, 2)


def _valid_rows(matrix: Tensor, like: Tensor, rows: int) -> Tensor:
    """The inverse, still rows-first."""
    outer, _, inner, _ = like.shape
    return matrix[: rows * inner * outer].view(rows, inner, outer, matrix.size(1))


@torch.library.custom_op("fused_gather::_pipelined_gather_matmul", mutates_args=())
def gather_matmul(shard: Tensor, size: int, weights: list[Tensor], group_name: str) -> list[Tensor]:
    rank, num_ranks = _groups.place_in(group_name)
    is_valid = shard.size(1) == shard_extent(size, num_ranks, rank)[0]
    row_bytes = shard.size(3) * shard.itemsize
    with torch.accelerator.device_index(shard.device.index):
        if not (is_valid and _pipelines(shard, size, row_bytes, shard.dtype, group_name)):
            return plain.gather_matmul(shard, size, weights, group_name)
        slot = _padded_matrix(shard, chunk_rows(size, num_ranks))
        widths = slot.size(1), *(weight.size(1) for weight in weights)
        whole, *products = (slot.new_empty(num_ranks * slot.size(0), each) for each in widths)
        pieces = [product.chunk(num_ranks) for product in products]

        def multiply(arrived: Tensor, source: int) -> None:
            for weight, piece in zip(weights, pieces, strict=True):
                torch.mm(arrived, weight, out=piece[source])

        symmetric_memory.gather_and_consume(slot, multiply, whole, group_name)
    whole, *products = (_valid_rows(each, shard, size) for each in (whole, *products))
    return [whole, *(local.users_order(product).contiguous() for product in products)]


@gather_matmul.register_fake
def _(shard: Tensor, size: int, weights: list[Tensor], group_name: str) -> list[Tensor]:
    _prepare_to_compile()
    outer, _, inner, width = shard.shape
    products = (shard.new_empty(outer, size, inner, weight.size(1)) for weight in weights)
    return [shard.new_empty(size, inner, outer, width), *products]


@torch.library.custom_op("fused_gather::_pipelined_matmul_reduce_scatter", mutates_args=())
def matmul_reduce_scatter(
    tensors: list[Tensor],
    weights: list[Tensor],
    rows: int,
    op: str,
    group_name: str,
    scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    """The last four make it a `_scaled_mm`, of one matrix whose rows the ranks divide."""
    tensor, weight, num_ranks = tensors[0], weights[0], _groups.size_of(group_name)
    size, dtype = tensor.size(1), dtype or tensor.dtype
    if scale is not None and scale.dim() == 2:
        scale = scale.flatten()[:, None]  # the kernel asks for the stride of the dim of length 1
    scaled = {"scale_b": weight_scale, "out_dtype": dtype, "use_fast_accum": fast_accumulation}
    with torch.accelerator.device_index(tensor.device.index):
        if not _pipelines(tensor, size, 2 * weight.size(1) * dtype.itemsize, dtype, group_name):
            if scale is None:
                return plain.matmul_reduce_scatter(tensors, weights, rows, op, group_name)
            product = names.scaled_mm(tensor.flatten(0, 2), weight, scale, **scaled)
            return plain.reduce_scatter(product[:, None, None], rows, rows, op, group_name)
        native.check_rows(rows, size, group_name)
        if len(tensors) > 1:
            tensor, weight = torch.cat(tensors, -1), torch.cat(weights)
        matrix = _padded_matrix(tensor, chunk_rows(size, num_ranks) * num_ranks)
        pieces = matrix.chunk(num_ranks)
        terms = matrix.new_empty(matrix.size(0), weight.size(1), dtype=dtype)
        scales = [] if scale is None else _scales_of_pieces(scale, num_ranks)

        def multiply(target: int, out: Tensor) -> None:
            if scales:
                names.scaled_mm(pieces[target], weight, scales[target], **scaled, out=out)
            else:
                torch.mm(pieces[target], weight, out=out)

        symmetric_memory.produce_and_exchange(multiply, terms, group_name)
    terms = terms.unflatten(0, (num_ranks, -1))
    slot = terms.mean(0) if op == "avg" else terms.sum(0)
    return local.users_order(_valid_rows(slot, tensor, rows)).contiguous()


def _scales_of_pieces(scale: Tensor, num_ranks: int) -> list[Tensor]:
    if scale.numel() == 1:
        return [scale] * num_ranks
    # The kernel wants each at a multiple of 16 bytes.
    return [each.clone() if each.data_ptr() % 16 else each for each in scale.chunk(num_ranks)]


@matmul_reduce_scatter.register_fake
def _(
    tensors: list[Tensor],
    weights: list[Tensor],
    rows: int,
    op: str,
    group_name: str,
    scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    _prepare_to_compile()
    outer, _, inner, _ = tensors[0].shape
    return tensors[0].new_empty(outer, rows, inner, weights[0].size(1), dtype=dtype)


for _op in (ops._pipelined_gather_matmul, ops._pipelined_matmul_reduce_scatter):
    lowering.register_opaque(_op.default)
