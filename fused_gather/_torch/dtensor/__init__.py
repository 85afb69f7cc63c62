"""The patches that enable() applies."""

from typing import Any

from fused_gather._torch import compiler, names
from fused_gather._torch.dtensor import (
    disk_cache,
    flattened,
    from_local,
    guards,
    linear,
    local_map,
    placements,
    reductions,
    shims,
    styles,
)


def patches(*, exchange_sizes: bool, keep_sharded: bool) -> list[Any]:
    """Raises unless this torch has all that they need."""
    for module in (placements, from_local, guards, reductions, shims):
        names.require(*module.NAMES)
    chosen: list[Any] = [
        *placements.PATCHES,
        *flattened.PATCHES,
        *guards.PATCHES,
        *disk_cache.PATCHES,
        *reductions.PATCHES,
        *linear.PATCHES,
        *shims.needed(),
        local_map.patch(exchange_sizes=exchange_sizes),
        *(styles.PATCHES if keep_sharded else []),
        *(from_local.PATCHES if exchange_sizes else []),
    ]
    for patch in [*chosen, *compiler.PATCHES]:
        patch.find()
    return chosen
