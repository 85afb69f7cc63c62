"""What makes the ops real collectives to torch's compiler and tools."""

from fused_gather._compile import cache_key, lowering, observers, tiling

__all__ = ["cache_key", "lowering", "observers", "prepare_to_compile", "tiling"]


def prepare_to_compile(group_name: str) -> None:
    """Called by the fakes, which run before the compiler reads its caches or its lowerings."""
    cache_key.include_group(group_name)
    lowering.register_with_inductor()
    tiling.apply_for_plain_ops()
