"""What a DTensor's placements say of its shards, and DTensors made below autograd."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fused_gather._chunk import has_shard_under
from fused_gather._torch import names


def is_ours(tensor: DTensor) -> bool:
    """Torch keeps a rank outside the mesh, and the ranks that LocalTensor mode simulates."""
    return tensor.device_mesh.get_coordinate() is not None and names.local_tensor_mode() is None


def mesh_dims_of(placements: Sequence[Placement], ndim: int) -> dict[int, list[int]]:
    """For each dim that is split, the mesh dims that split it in turn."""
    splits: dict[int, list[int]] = {}
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, Shard | names.StridedShard):
            splits.setdefault(placement.dim % ndim, []).append(mesh_dim)
    return splits


def splits_of(spec: Any) -> dict[int, list[int]]:
    """The same, with the sizes of those mesh dims."""
    splits = mesh_dims_of(spec.placements, spec.ndim)
    return {dim: [spec.device_mesh.size(each) for each in over] for dim, over in splits.items()}


def has_pieces(spec: Any) -> bool:
    """Whether a dim consists of several pieces, each of which is split: a _StridedShard."""
    return any(isinstance(p, names.StridedShard) for p in spec.placements)


def empty_dims(spec: Any) -> list[int]:
    """Those along which some rank may hold no rows."""
    lengths = [(dim, spec.shape[dim], over) for dim, over in splits_of(spec).items()]
    for dim, over in mesh_dims_of(spec.placements, spec.ndim).items():
        if strided := [at for at in over if isinstance(spec.placements[at], names.StridedShard)]:
            pieces = max(spec.placements[at].split_factor for at in strided)
            lengths.append((dim, spec.shape[dim] // pieces, [*map(spec.device_mesh.size, strided)]))
    # A symbolic length has this guard already.
    empty = [
        d for d, s, over in lengths if has_shard_under(2 if names.is_symbolic(s) else 1, s, over)
    ]
    return sorted(set(empty))


def uneven_dims(tensor: DTensor, dims: Collection[int]) -> list[int]:
    """Those that the ranks are not known to divide. It adds no guard."""
    return [
        dim
        for dim, over in splits_of(tensor).items()
        if dim in dims and not names.statically_known_true(tensor.size(dim) % math.prod(over) == 0)
    ]


def as_dims(tensor: DTensor, dims: int | Sequence[int]) -> list[int]:
    return [dim % max(tensor.dim(), 1) for dim in ([dims] if isinstance(dims, int) else dims)]


def requires_grad(tensor: Tensor) -> bool:
    """Dynamo takes `random.random()` for a scalar tensor, and fails to guard on its attributes."""
    is_suspect = torch.compiler.is_dynamo_compiling() and tensor.dim() == 0
    return (tensor.view_as(tensor) if is_suspect else tensor).requires_grad


def tensors_in(values: Any) -> list[Tensor]:
    """Also in lists, tuples and dicts. This runs for each op, where a pytree would be slow."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple, dict)):
            # Dynamo takes long over each call, so the second level needs none.
            for each in value.values() if isinstance(value, dict) else value:
                if isinstance(each, Tensor):
                    found.append(each)
                elif isinstance(each, (list, tuple, dict)):
                    found += tensors_in((each,))
    return found


def dtensors_in(*values: Any) -> list[DTensor]:
    return [each for each in tensors_in(values) if isinstance(each, DTensor)]


def specs_in(*values: Any) -> list[Any]:
    return [x for x in names.pytree.tree_leaves(values) if isinstance(x, names.DTensorSpec)]


def is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, DTensor)


def terms_of(spec: Any) -> list[Placement]:
    """The partial placements that other ranks hold terms of."""
    pairs = enumerate(spec.placements)
    return [p for dim, p in pairs if p.is_partial() and spec.device_mesh.size(dim) > 1]


def without_terms(placements: Sequence[Placement]) -> list[Placement]:
    return [Replicate() if p.is_partial() else p for p in placements]


def make_spec(mesh: Any, placements: Sequence[Placement], like: Tensor) -> Any:
    meta = names.TensorMeta(like.shape, like.stride(), like.dtype)
    # Newer versions tell a view's _StridedShard from FSDP2's by this.
    flag = "use_strided_shard_as_shard_order"
    is_of_view = getattr(getattr(like, "_spec", None), flag, None) is False
    return names.DTensorSpec(mesh, tuple(placements), meta, **{flag: False} if is_of_view else {})


def wrap(
    local: Tensor, mesh: Any, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    meta = names.TensorMeta(torch.Size(shape), global_strides(local, shape), local.dtype)
    return DTensor(local, names.DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


def replicated(tensor: Tensor, mesh: Any) -> DTensor:
    return DTensor(tensor, make_spec(mesh, [Replicate()] * mesh.ndim, tensor), requires_grad=False)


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
    return _move(tensor, make_spec(tensor.device_mesh, placements, tensor))


def _move(tensor: DTensor, spec: Any) -> DTensor:
    local = names.redistribute_local_tensor(tensor._local_tensor, tensor._spec, spec)
    return DTensor(local, spec, requires_grad=False)


def assign(target: DTensor, value: DTensor) -> None:
    """Gives the target the value of another of its shape, and keeps its placements."""
    pairs = list(zip(target.placements, value.placements, strict=True))
    placements = tuple(Replicate() if p.is_partial() and p != q else p for p, q in pairs)
    is_alike = placements == target.placements  # its spec also tells the order of nested shards
    spec = target._spec if is_alike else make_spec(target.device_mesh, placements, value)
    local = _move(value, spec)._local_tensor
    # The first rank's term is the value, so the others' must change nothing.
    for at, (p, q) in zip(target.device_mesh.get_coordinate() or (), pairs, strict=True):
        if at and p != q and isinstance(p, Partial) and p.reduce_op in ("sum", "product"):
            neutral = int(p.reduce_op == "product")
            # A constant would let this rank's graph drop or move the collectives before it.
            is_real = local.is_floating_point()
            local = local.clamp(neutral, neutral) if is_real else torch.full_like(local, neutral)
    target._local_tensor.copy_(local)


def run_on_shards(op: Any, args: Any, kwargs: Any, plan: Any) -> Any:
    """Redistributes the operands as the plan says, and returns the op's local results."""
    call = DTensor._op_dispatcher.unwrap_to_op_info(op, args, kwargs)
    call.output_sharding = plan
    return DTensor._op_dispatcher._dispatch_get_local_results_slow_path(op, args, call)


def global_strides(local: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Dense, and in the local tensor's order of dims."""
    order = list(range(local.dim()))
    if not local.is_contiguous():
        order = dims_by_stride(local.stride())
    strides, step = [0] * len(order), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def dims_by_stride(strides: Sequence[int]) -> list[int]:
    """As `dim_order()`, which Dynamo cannot trace."""
    order: list[int] = []
    for dim in range(len(strides)):
        order.insert(sum([1 for other in order if strides[other] >= strides[dim]]), dim)
    return order


def map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(convert, each) for each in value])
    if isinstance(value, (list, tuple, dict)) and dtensors_in(value):
        return names.pytree.tree_map_only(Tensor, convert, value)
    return value
