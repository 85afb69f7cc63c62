"""The patches that enable() applies."""

from fused_gather._torch import compiler, names
from fused_gather._torch.dtensor import (
    flattened,
    from_local,
    guards,
    local_map,
    placements,
    shims,
    styles,
)
from fused_gather._torch.patch import Patch


def patches(*, exchange_sizes: bool, keep_sharded: bool) -> list[Patch]:
    """Raises unless this torch has all that they need."""
    names.require(*placements.NAMES, *from_local.NAMES, *guards.NAMES, *shims.NAMES)
    chosen = [*placements.PATCHES, *flattened.PATCHES, *guards.PATCHES, *shims.needed()]
    chosen.append(local_map.patch(exchange_sizes=exchange_sizes))
    chosen += styles.PATCHES if keep_sharded else []
    chosen += from_local.PATCHES if exchange_sizes else []
    for patch in [*chosen, *compiler.PATCHES]:
        patch.find()
    return chosen
