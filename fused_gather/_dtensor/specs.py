"""What a DTensor's placements say of its shards, and DTensors made below autograd."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fused_gather._chunk import has_shard_under
from fused_gather._torch import names


def is_ours(tensor: DTensor) -> bool:
    """Torch keeps a rank outside the mesh, and the ranks that LocalTensor mode simulates."""
    return tensor.device_mesh.get_coordinate() is not None and names.local_tensor_mode() is None


def splits_of(spec: Any) -> dict[int, list[int]]:
    """For each dim that is split, the numbers of ranks that split it in turn."""
    splits: dict[int, list[int]] = {}
    for mesh_dim, placement in enumerate(spec.placements):
        if isinstance(placement, Shard | names.StridedShard):
            splits.setdefault(placement.dim, []).append(spec.device_mesh.size(mesh_dim))
    return splits


def empty_dims(spec: Any) -> list[int]:
    """Those along which some rank may hold no rows."""
    return [
        dim
        for dim, over in splits_of(spec).items()
        # A symbolic length has this guard already.
        if has_shard_under(2 if names.is_symbolic(size := spec.shape[dim]) else 1, size, over)
    ]


def uneven_dims(tensor: DTensor, dims: Collection[int]) -> list[int]:
    """Those that the ranks are not known to divide. It adds no guard."""
    return [
        dim
        for dim, over in splits_of(tensor).items()
        if dim in dims and not names.statically_known_true(tensor.size(dim) % math.prod(over) == 0)
    ]


def as_dims(tensor: DTensor, dims: int | Sequence[int]) -> list[int]:
    return [dim % max(tensor.dim(), 1) for dim in ([dims] if isinstance(dims, int) else dims)]


def dtensors_in(*values: Any) -> list[DTensor]:
    return [each for each in names.pytree.tree_leaves(values) if isinstance(each, DTensor)]


def make_spec(mesh: Any, placements: Sequence[Placement], like: Tensor) -> Any:
    meta = names.TensorMeta(like.shape, like.stride(), like.dtype)
    return names.DTensorSpec(mesh, tuple(placements), meta)


def wrap(
    local: Tensor, mesh: Any, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    meta = names.TensorMeta(torch.Size(shape), global_strides(local, shape), local.dtype)
    return DTensor(local, names.DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


def gather(tensor: DTensor, dims: Collection[int] | None = None) -> DTensor:
    """Replicates along these dims or else all, and ends partial sums."""
    placements = [
        p if dims is not None and getattr(p, "dim", None) not in (None, *dims) else Replicate()
        for p in tensor.placements
    ]
    return place(tensor, placements)


def place(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    if tuple(placements) == tensor.placements:
        return tensor
    spec = make_spec(tensor.device_mesh, placements, tensor)
    local = names.redistribute_local_tensor(tensor._local_tensor, tensor._spec, spec)
    return DTensor(local, spec, requires_grad=False)


def run_on_shards(dispatcher: Any, op: Any, args: Any, kwargs: Any, plan: Any) -> Any:
    """Redistributes the operands as the plan says, and returns the op's local results."""
    call = dispatcher.unwrap_to_op_info(op, args, kwargs)
    call.output_sharding = plan
    return dispatcher._dispatch_get_local_results_slow_path(op, args, call)


def global_strides(local: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Dense, and in the local tensor's order of dims."""
    order = list(range(local.dim()))
    if not local.is_contiguous():
        order = _dims_by_stride(local)
    strides, step = [0] * len(order), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def _dims_by_stride(tensor: Tensor) -> list[int]:
    """As `dim_order()`, which Dynamo cannot trace."""
    order: list[int] = []
    for dim in range(tensor.dim()):
        order.insert(sum([1 for other in order if tensor.stride(other) >= tensor.stride(dim)]), dim)
    return order
