"""What a traced call needs: its lowering, its order, graph rewrites and cache keys."""

from fused_gather import _groups
from fused_gather._compiler import lowering
from fused_gather._compiler.rewrites import slot_fusion
from fused_gather._compiler.safety import cache_key, exports
from fused_gather._native import native
from fused_gather._ops import fakes, ops
from fused_gather._ops.row import Call
from fused_gather._ops.table import ROWS
from fused_gather._torch import compiler, first_use, names


def register() -> None:
    def prepare(call: Call) -> None:
        if not call.input.is_meta and compiler.is_compiling():
            _prepare(call)
            first_use.of("compile")

    for row in ROWS.values():
        fakes.register(row, prepare)
        lowering.register(row)


def _prepare(call: Call) -> None:
    """A fake is the first that a compiler sees of an op, before its caches and its lowerings."""
    if call.row.op in (ops._pad_shard.default, ops._pack_shards.default):
        slot_fusion.register()
    if compiler.is_exporting() and isinstance(call.input, names.FakeTensor):
        exports.ours.add(call.input.fake_mode)
    if call.row.is_started:
        lowering.register_with_inductor(call.row.op)
        first_use.of("own_collective")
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
    device, name = call.input.device, call.group_name
    if _groups.is_plain_collective(device, call.input.dtype, name) and not compiler.is_exporting():
        native.compare_settings(name, device)
