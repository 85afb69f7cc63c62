"""Keeps compiled DTensor graphs from being reused where they would be wrong, and only there."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from fused_gather._torch import names
from fused_gather._torch.dtensor.from_local import global_strides
from fused_gather._torch.patch import Patch

NAMES = [names.is_concrete_int]
_LONG = 1 << 40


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


def _shardable_at_any_length(
    original: Callable[..., bool], shape: Sequence[int], *args: Any, **kwargs: Any
) -> bool:
    """Torch gathers a dim that is shorter than the mesh, and so guards on that for every op."""
    long = [_LONG if isinstance(size, torch.SymInt) and _may_vary(size) else size for size in shape]
    return original(long, *args, **kwargs)


def _keep_forward_strides(original: Callable[..., Any], ctx: Any, grad: Any) -> Any:
    """The backward of to_local() guesses the whole's strides from the shard's, and compares them
    with the true ones, which guards on whether the length is even."""
    spec = ctx.dtensor_spec
    if grad is None or not any(
        p.is_shard() and _may_vary(spec.shape[p.dim]) for p in spec.placements
    ):
        return original(ctx, grad)
    grad = grad.contiguous()
    placements = ctx.grad_placements or [
        Replicate() if p.is_partial() else p for p in spec.placements
    ]
    stride = global_strides(grad, spec.shape)
    return DTensor.from_local(grad, spec.mesh, placements, shape=spec.shape, stride=stride), None


def _may_vary(size: int) -> bool:
    return names.has_hint(size) and not names.has_static_value(size)


PATCHES = [
    Patch(
        "torch.distributed.tensor._api:_ToTorchTensor",
        "backward",
        "ctx, grad_output",
        _keep_forward_strides,
    ),
    Patch(
        "torch.distributed.tensor._ops.utils",
        "is_tensor_shardable",
        "shape, spec, ...",
        _shardable_at_any_length,
        in_place=True,
    ),
    Patch(
        "torch._dynamo.guards:GuardBuilder",
        "DTENSOR_SPEC_MATCH",
        "self, guard",
        _guard_global_shape,
    ),
]
