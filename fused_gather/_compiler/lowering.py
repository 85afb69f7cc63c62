"""Lowers each collective, below Dynamo, to one that starts and a `wait_tensor` that ends it.

An opaque op could be dropped, reordered or recomputed. Where the extension says that a call is one
plain collective, the graph gets torch's own between two local copies. Otherwise it gets our
`started` overload, which picks the transport when it runs. Either way the group sees the same call
as in eager mode, because ranks need not run the same graph, or any.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_gather import _groups
from fused_gather._arguments import check_dim
from fused_gather._chunk import shape_with
from fused_gather._compiler.rewrites import pipelines
from fused_gather._compiler.safety import ledger, passes
from fused_gather._native import native
from fused_gather._ops import ops
from fused_gather._ops.row import Call, Row
from fused_gather._torch import compiler, first_use, names


def register(row: Row) -> None:
    def lower(mode: Any, args: Any) -> Tensor:
        with mode:
            return _lower(Call(row, args))

    if row.started is not None:
        _register_rule(row.op, lower)


def register_opaque(op: Any) -> None:
    """For an op that finishes a collective itself. Waits keep passes from moving or dropping it."""

    def lower(mode: Any, args: Any) -> Any:
        results = mode.__torch_dispatch__(op, (), args, {})
        passes.protect_latest(op, None, {})
        with mode:
            return names.pytree.tree_map(names.c10d.wait_tensor.default, results)

    _register_rule(op, lower)


def _register_rule(op: Any, lower: Callable[..., Any]) -> None:
    def rule(mode: Any, func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
        # Other subclasses must unwrap themselves first.
        if not set(types) <= {Tensor, names.FakeTensor, names.FunctionalTensor}:
            return mode.__torch_dispatch__(func, types, args, kwargs)
        first_use.of("compile")  # again, since torch.compile's options are in force only now
        return lower(mode, args)

    if names.exists(names.FunctionalTensorMode):
        torch.library.register_torch_dispatch(op, names.FunctionalTensorMode, rule)


@functools.cache
def register_with_inductor(op: Any) -> None:
    """Inductor keeps its collective kernels in order, and overlaps them up to their wait."""
    create_kernel = names.inductor("ir:_CollectiveKernel.create_out_of_place")
    create_box = names.inductor("ir:TensorBox.create")
    names.require(create_kernel, create_box)
    names.inductor("lowering:register_lowering")(op, type_promotion_kind=None)(
        lambda *args: create_box(create_kernel(op, *args))
    )
    # The overlap scheduler would otherwise group it with fusible ops, apart from its wait.
    names.inductor("lowering:fallbacks").add(op)


def _lower(call: Call) -> Tensor:
    row = call.row
    for name in row.dims:
        check_dim(call.input, getattr(call, name))
    around_torchs = _AROUND_TORCHS.get(row.started)
    details = getattr(call, "op", "sum"), bool(getattr(call, "sizes", ())), compiler.is_packaging()
    where = call.input.device, call.input.dtype, call.group_name
    # A saved program can be run in ways that would not enter torch's collective in the ledger.
    is_saved = compiler.is_exporting() and not compiler.is_packaging()
    if around_torchs and not is_saved and _groups.is_plain_collective(*where, *details):
        return around_torchs(call)
    arguments = [getattr(call, name) for name in names.argument_names(row.started)[1:]]
    flat = _start_and_wait(call, call.input, row.started, arguments, {})
    return _prefix(flat, row.fake(call).shape)


def _gather(call: Call) -> Tensor:
    shard, dim, n = call.input, call.dim % call.input.dim(), _groups.size_of(call.group_name)
    shape = shape_with(shard.shape, dim, call.size)
    staging = native.Staging(shape, dim, shard.dtype.itemsize, n)
    may_pipeline = pipelines.are_on(shard.device)
    # Exactly stock torch's graph, which its passes know.
    is_even = staging.is_unpadded and names.statically_known_true(shard.size(dim) * n == call.size)
    if is_even and not may_pipeline:
        return names.view_chunk_cat(_run_torchs(call, shard.contiguous()), n, dim)

    slot = ops._pad_shard.default(shard, dim, call.size, staging.slot_numel, call.group_name)
    # Torch's own pass would take a flat gather for one along the last dim, and guard on its length.
    slots = _run_torchs(call, slot[None] if may_pipeline else slot)
    if staging.gathers_in_place and not may_pipeline:
        return _prefix(slots.flatten(), shape)
    return ops._unpack.default(slots, shape, dim, n)


def _reduce_scatter(call: Call) -> Tensor:
    tensor, dim, n = call.input, call.dim % call.input.dim(), _groups.size_of(call.group_name)
    staging = native.Staging(list(tensor.shape), dim, tensor.dtype.itemsize, n)
    may_pipeline = pipelines.are_on(tensor.device)
    is_even = names.statically_known_true(call.rows * n == tensor.size(dim))
    is_staging = dim == 0 and names.statically_known_true(staging.slot_numel * n == tensor.numel())
    if is_even and (staging.is_unpadded or is_staging) and not may_pipeline:
        stacked = tensor.contiguous() if dim == 0 else torch.cat(tensor.chunk(n, dim))
        return _run_torchs(call, stacked)

    slots = ops._pack_shards.default(tensor, dim, call.rows, staging.slot_numel, call.group_name)
    return _prefix(_run_torchs(call, slots), shape_with(tensor.shape, dim, call.rows))


_AROUND_TORCHS = {ops._all_gather.started: _gather, ops._reduce_scatter.started: _reduce_scatter}


def _run_torchs(call: Call, tensor: Tensor) -> Tensor:
    assert call.row.stands_for is not None
    if call.row.started is ops._all_gather.started:
        kind, shape = "compiled gather", shape_with(call.input_shape, call.dim, call.size)
    else:
        kind, shape = f"compiled reduce-scatter ({call.op})", list(call.input_shape)
    entry = kind, shape, call.dim, tensor.dtype, tensor.is_cpu, call.group_name
    tensor = ledger.enter_in_graph(tensor, entry)
    return _start_and_wait(call, tensor, *call.row.stands_for(call), {ledger.CALL: entry})


def _start_and_wait(
    call: Call, tensor: Tensor, op: Any, arguments: Sequence[Any], meta: dict[str, Any]
) -> Tensor:
    pending = op(passes.hide_constant(tensor), *arguments)
    passes.protect_latest(op, call.input, meta)
    return names.c10d.wait_tensor.default(pending)


def _prefix(flat: Tensor, shape: Sequence[int]) -> Tensor:
    """The first elements of a flat tensor, in a shape."""
    numel = math.prod(shape)
    if not names.statically_known_true(numel == flat.numel()):
        names.check(numel <= flat.numel())
        # Python's slicing would guard on whether anything is cut.
        flat = torch.ops.aten.slice.Tensor(flat, 0, 0, numel)
    if any(names.guard_or_false(length == 0) for length in shape):
        # Inductor cannot order the strides of an empty view. The copy keeps the result tied to its
        # collective, or this rank's graph would be split and recomputed unlike its peers'.
        return flat.new_empty(shape).copy_(flat.view(shape))
    return flat.view(shape)
