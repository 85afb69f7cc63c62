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
from fused_gather._chunk import chunk_rows, shape_with, shard_extent
from fused_gather._collectives.matmul import local, plain
from fused_gather._compiler import lowering
from fused_gather._native import native
from fused_gather._ops import ops
from fused_gather._torch import compiler, first_use, names, symmetric_memory

# A pipeline runs one matmul for each rank, and barriers between them. An estimate.
FEWEST_ROWS_OF_A_RANK = 512


def _pipelines(kind: str, shape: list[int], dtype: torch.dtype, like: Tensor, name: str) -> bool:
    """`shape` and `dtype` are those of the whole that is gathered or summed."""
    (outer, size, inner, width), num_ranks = shape, _groups.size_of(name)
    if num_ranks == 1 or not _groups.is_plain_collective(like.device, dtype, name):
        return False
    # Before the limit, so that its one wait falls in the first call.
    if not symmetric_memory.connects(name, like.device):
        return False
    # Ranks that disagree could fall on either side of the limit.
    ops._enter_call.default(f"overlapped {kind}", shape, 1, dtype, like.is_cpu, name, True, [])
    slot_rows = outer * chunk_rows(size, num_ranks) * inner
    room = slot_rows * width * dtype.itemsize * (1 if kind == "gather" else 2)
    return slot_rows >= FEWEST_ROWS_OF_A_RANK and room > 0 and symmetric_memory.reserve(name, room)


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
    shape = shape_with(shard.shape, 1, size)
    with torch.accelerator.device_index(shard.device.index):
        if not (is_valid and _pipelines("gather", shape, shard.dtype, shard, group_name)):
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
    shape = shape_with(tensor.shape, 3, weight.size(1))
    with torch.accelerator.device_index(tensor.device.index):
        if not _pipelines(f"reduce-scatter ({op})", shape, dtype, tensor, group_name):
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
