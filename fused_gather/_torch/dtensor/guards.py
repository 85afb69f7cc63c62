"""Keeps compiled DTensor graphs from being reused where they would be wrong."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from fused_gather._torch import names
from fused_gather._torch.cache_key import lowering_key
from fused_gather._torch.patch import Patch

NAMES = [names.is_concrete_int]


def _constants(values: Sequence[Any]) -> list[tuple[int, int]]:
    return [(dim, int(value)) for dim, value in enumerate(values) if names.is_concrete_int(value)]


def _guard_global_shape(original: Callable[..., None], builder: Any, guard: Any) -> None:
    """Dynamo guards a DTensor's local shape and its symbolic global sizes, but not the constant
    ones. A rank whose shard stays the same while the whole changes would keep the old length."""
    original(builder, guard)
    source = guard.originating_source.base
    traced = builder.check_fn_manager.output_graph.input_source_to_sizes_strides[source]
    sizes, strides = _constants(traced["size"]), _constants(traced["stride"])
    ndim = len(traced["size"])

    def matches(spec: Any) -> bool:
        shape, stride, _ = spec.tensor_meta
        return (
            len(shape) == ndim
            and all(shape[dim] == size for dim, size in sizes)
            and all(stride[dim] == step for dim, step in strides)
        )

    reason = f"{source.name} has the global sizes {dict(sizes)} and strides {dict(strides)}"
    builder.get_guard_manager(guard).add_lambda_guard(matches, [reason], guard.user_stack)


def _extend_cache_key(
    original: Callable[..., None], details: Any, *args: Any, **kwargs: Any
) -> None:
    """DTensor's code runs below the graph that the on-disk cache is keyed on, and bakes in the
    rank's own sizes and offsets, which that key need not show."""
    original(details, *args, **kwargs)
    details.fused_gather = lowering_key(), dist.get_rank() if dist.is_initialized() else None


PATCHES = [
    Patch(
        "torch._dynamo.guards:GuardBuilder",
        "DTENSOR_SPEC_MATCH",
        "self, guard",
        _guard_global_shape,
    ),
    Patch(
        "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCacheDetails",
        "__init__",
        "self, gm, ...",
        _extend_cache_key,
    ),
]
