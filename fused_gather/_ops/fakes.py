"""Each op's result without its data. A fake is also the first that a compiler sees of an op."""

from typing import Any

import torch
from torch import Tensor

from fused_gather import _groups
from fused_gather._arguments import check_dim
from fused_gather._native import native
from fused_gather._ops.row import Call, Row, ops
from fused_gather._torch import cache_key, compiler, names, slot_fusion


def register(row: Row) -> None:
    def fake(*values: Any) -> Tensor:
        call = Call(row, values)
        for name in row.dims:
            check_dim(call.input, getattr(call, name))
        if not call.input.is_meta and compiler.is_compiling():
            _prepare_to_compile(call)
        return row.fake(call)

    torch.library.register_fake(row.op.name(), fake)


def _prepare_to_compile(call: Call) -> None:
    """Runs before the compiler reads its caches or its lowerings."""
    compiler.apply_patches()
    if call.row.op is ops._pad_shard.default:
        slot_fusion.register()
    if call.row.is_started:
        compiler.register_collective(call.row.op)
    if call.row.started is not None:
        # Without these the op would stay opaque, and could be dropped or reordered.
        names.require(names.FunctionalTensorMode, names.FunctionalTensor, names.FakeTensor)
    if "group_name" not in call.row.argument_names:
        return
    try:
        rank, num_ranks = _groups.place_in(call.group_name)
    except ValueError:
        return  # Shapes can be traced without a group; a graph cannot be lowered without one.
    _groups.guard_place(call.group_name, (rank, num_ranks))
    if call.row.started is None:
        return
    cache_key.include_group(call.group_name, num_ranks)
    device = call.input.device
    if native.is_plain_collective(device, call.input.dtype) and not torch.compiler.is_exporting():
        native.compare_settings(call.group_name, device)


# It takes no tensor, and so has no row.
@torch.library.register_fake(ops._check_shard.default.name())
def _(shape: list[int], dim: int, size: int, device: torch.device, group_name: str) -> Tensor:
    return torch.empty(0, device=device)
