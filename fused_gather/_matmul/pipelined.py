"""`overlap=True`: plain.py's functions, through torch's own pipelines over symmetric memory.

Those demand even shards, which padding at the tail gives them. Each function is one op that decides
when it runs, so that the limit on rows costs no guard. It reads only what is equal on all ranks.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fused_gather import _groups, _patches
from fused_gather._chunk import shard_extent
from fused_gather._compiler import lowering
from fused_gather._matmul import local, plain
from fused_gather._native import native
from fused_gather._ops import ops
from fused_gather._torch import compiler, symmetric_memory

# A pipeline runs one matmul for each rank, and barriers between them. An estimate.
FEWEST_ROWS_OF_A_RANK = 512


def _applies(tensor: Tensor, size: int, name: str) -> bool:
    outer, _, inner, _ = tensor.shape
    num_ranks = _groups.size_of(name)
    return (
        num_ranks > 1
        and outer * local.slot_rows(size, num_ranks) * inner >= FEWEST_ROWS_OF_A_RANK
        and _groups.is_plain_collective(tensor.device, tensor.dtype, name)
        and symmetric_memory.connects(name, tensor.device)
    )


def _prepare_to_compile() -> None:
    """Before the compiler reads its caches."""
    if compiler.is_compiling():
        _patches.apply_for_compiler()


def _padded_rows_first(tensor: Tensor, rows: int) -> Tensor:
    return pad(local.rows_first(tensor), (0, 0, 0, 0, 0, 0, 0, rows - tensor.size(1))).contiguous()


def _in_users_order(tensor: Tensor, rows: int) -> Tensor:
    return local.users_order(tensor[:rows]).contiguous()


@torch.library.custom_op("fused_gather::_pipelined_gather_matmul", mutates_args=())
def gather_matmul(shard: Tensor, size: int, weights: list[Tensor], group_name: str) -> list[Tensor]:
    rank, num_ranks = _groups.place_in(group_name)
    is_valid = shard.size(1) == shard_extent(size, num_ranks, rank)[0]
    if not (is_valid and _applies(shard, size, group_name)):
        return plain.gather_matmul(shard, size, weights, group_name)
    slot = _padded_rows_first(shard, local.slot_rows(size, num_ranks))
    with torch.accelerator.device_index(slot.device.index):
        whole, products = torch.ops.symm_mem.fused_all_gather_matmul(slot, weights, 0, group_name)
    return [whole[:size], *(_in_users_order(product, size) for product in products)]


@gather_matmul.register_fake
def _(shard: Tensor, size: int, weights: list[Tensor], group_name: str) -> list[Tensor]:
    _prepare_to_compile()
    outer, _, inner, width = shard.shape
    products = (shard.new_empty(outer, size, inner, weight.size(1)) for weight in weights)
    return [shard.new_empty(size, inner, outer, width), *products]


@torch.library.custom_op("fused_gather::_pipelined_matmul_reduce_scatter", mutates_args=())
def matmul_reduce_scatter(
    tensors: list[Tensor], weights: list[Tensor], rows: int, op: str, group_name: str
) -> Tensor:
    size, num_ranks = tensors[0].size(1), _groups.size_of(group_name)
    if not _applies(tensors[0], size, group_name):
        return plain.matmul_reduce_scatter(tensors, weights, rows, op, group_name)
    native.check_rows(rows, size, group_name)
    tensor, weight = tensors[0], weights[0]
    if len(tensors) > 1:
        tensor, weight = torch.cat(tensors, -1), torch.cat(weights)
    padded = _padded_rows_first(tensor, local.slot_rows(size, num_ranks) * num_ranks)
    with torch.accelerator.device_index(padded.device.index):
        slot = torch.ops.symm_mem.fused_matmul_reduce_scatter(padded, weight, op, 0, group_name)
    return _in_users_order(slot, rows)


@matmul_reduce_scatter.register_fake
def _(tensors: list[Tensor], weights: list[Tensor], rows: int, op: str, group_name: str) -> Tensor:
    _prepare_to_compile()
    outer, _, inner, _ = tensors[0].shape
    return tensors[0].new_empty(outer, rows, inner, weights[0].size(1))


for _op in (ops._pipelined_gather_matmul, ops._pipelined_matmul_reduce_scatter):
    lowering.register_opaque(_op.default, _patches.apply_for_compiler)
