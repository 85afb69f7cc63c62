"""Lowers each collective, below Dynamo, to one that starts and a `wait_tensor` that ends it.

An opaque op could be dropped, reordered or recomputed. Where the staged transport is certain,
the graph gets torch's own collective between two local copies. Otherwise it gets our
asynchronous op, which picks the transport when it runs. Either way a call sends the same bytes
as in eager mode, because ranks need not run the same graph, or any.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch._utils import _maybe_view_chunk_cat
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from fused_gather import _groups
from fused_gather._checks import check_dim
from fused_gather._chunk import chunk_rows, shape_with, slot_numel
from fused_gather._library import native

ops = torch.ops.fused_gather
c10d = torch.ops._c10d_functional

# Every backend takes these as they are.
_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _uses_torch_collective(tensor: Tensor, sizes: Sequence[int]) -> bool:
    setting = native.transport_setting()
    return (
        (setting == "staged" or (setting == "auto" and tensor.is_cuda))
        and not native.check_setting()
        and not sizes
        and tensor.dtype in _PLAIN_DTYPES
    )


def _is_static_and_unpadded(
    full_shape: Sequence[int], dim: int, n: int, dtype: torch.dtype
) -> bool:
    """Whether stock torch would send the same bytes. Async TP looks for exactly its graph."""
    size = full_shape[dim]
    if not isinstance(size, int) or size % n != 0:
        return False
    return statically_known_true(math.prod(full_shape) // n * dtype.itemsize % 16 == 0)


def _prefix(flat: Tensor, shape: Sequence[int]) -> Tensor:
    if any(guard_or_false(length == 0) for length in shape):
        return flat.new_empty(shape)  # Inductor cannot order the strides of an empty view
    numel = math.prod(shape)
    if not statically_known_true(numel == flat.numel()):
        flat = flat.as_strided([numel], [1])  # a slice would guard on whether anything is cut
    return flat.view(shape)


def _gather_with_torch(shard: Tensor, dim: int, size: int, group_name: str) -> Tensor:
    n = _groups.size_of(group_name)
    shape = shape_with(shard.shape, dim, size)
    if _is_static_and_unpadded(shape, dim, n, shard.dtype) and statically_known_true(
        shard.size(dim) * n == size
    ):
        stacked = c10d.wait_tensor(c10d.all_gather_into_tensor(shard.contiguous(), n, group_name))
        return _maybe_view_chunk_cat(stacked, n, dim)

    numel = slot_numel(shape_with(shape, dim, chunk_rows(size, n)), shard.dtype)
    slot = ops._pad_shard(shard, dim, size, numel, group_name)
    staging = c10d.wait_tensor(c10d.all_gather_into_tensor(slot, n, group_name))
    row_bytes = math.prod(shape[dim + 1 :]) * shard.dtype.itemsize
    if statically_known_true(math.prod(shape[:dim]) == 1) and statically_known_true(
        row_bytes % 16 == 0
    ):
        return _prefix(staging, shape)  # all padding lies at the tail
    return ops._unpack(staging, shape, dim, n)


def _reduce_scatter_with_torch(
    tensor: Tensor, dim: int, rows: int, op: str, group_name: str
) -> Tensor:
    n = _groups.size_of(group_name)
    if _is_static_and_unpadded(tensor.shape, dim, n, tensor.dtype):
        stacked = tensor.contiguous() if dim == 0 else torch.cat(tensor.chunk(n, dim))
        return c10d.wait_tensor(c10d.reduce_scatter_tensor(stacked, op, n, group_name))

    numel = slot_numel(shape_with(tensor.shape, dim, chunk_rows(tensor.size(dim), n)), tensor.dtype)
    staging = ops._pack(tensor, dim, n, numel)
    slot = c10d.wait_tensor(c10d.reduce_scatter_tensor(staging, op, n, group_name))
    return _prefix(slot, shape_with(tensor.shape, dim, rows))


def _lower_all_gather(
    shard: Tensor, dim: int, size: int, sizes: Sequence[int], grad: str, _: bool, group_name: str
) -> Tensor:
    if _uses_torch_collective(shard, sizes):
        return _gather_with_torch(shard, dim % shard.dim(), size, group_name)
    flat = c10d.wait_tensor(ops._all_gather_flat(shard, dim, size, sizes, group_name))
    return _prefix(flat, shape_with(shard.shape, dim, size))


def _lower_gather_unpad(shard: Tensor, dim: int, size: int, group_name: str) -> Tensor:
    return _lower_all_gather(shard, dim, size, [], "sum", False, group_name)


def _lower_reduce_scatter(
    tensor: Tensor, dim: int, rows: int, sizes: Sequence[int], op: str, _: bool, group_name: str
) -> Tensor:
    if _uses_torch_collective(tensor, sizes) and op in ("sum", "avg"):
        return _reduce_scatter_with_torch(tensor, dim % tensor.dim(), rows, op, group_name)
    flat = c10d.wait_tensor(ops._reduce_scatter_flat(tensor, dim, rows, sizes, op, group_name))
    return _prefix(flat, shape_with(tensor.shape, dim, rows))


def _lower_at_functionalization(op: Any, lower: Callable[..., Tensor]) -> None:
    @torch.library.register_torch_dispatch(op, FunctionalTensorMode)
    def rule(mode: Any, func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Tensor:
        # Other subclasses must unwrap themselves first.
        if not set(types) <= {Tensor, FakeTensor, FunctionalTensor}:
            return mode.__torch_dispatch__(func, types, args, kwargs)
        check_dim(args[0], args[1])
        with mode:
            return lower(*args)


_lower_at_functionalization(ops.gather_unpad.default, _lower_gather_unpad)
_lower_at_functionalization(ops._all_gather.default, _lower_all_gather)
_lower_at_functionalization(ops._reduce_scatter.default, _lower_reduce_scatter)


@functools.cache
def register_with_inductor() -> None:
    """Inductor keeps its collective kernels in order, and overlaps them up to their wait."""
    # Imported late: it takes seconds, and eager users never need it.
    from torch._inductor import ir
    from torch._inductor.lowering import register_lowering

    def lower(op: Any, *args: Any) -> Any:
        kernel: Any = ir._CollectiveKernel.create_out_of_place(op, *args)
        return ir.TensorBox.create(kernel)

    for op in (ops._all_gather_flat.default, ops._reduce_scatter_flat.default):
        register_lowering(op, type_promotion_kind=None)(functools.partial(lower, op))
