"""Views of a sharded dim."""

import contextlib
import itertools
import math
import sys
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from fused_gather._dtensor import specs
from fused_gather._dtensor.aliases import gathered_views
from fused_gather._dtensor.ops import fallback
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import names

aten = torch.ops.aten

SLICES = aten.slice.Tensor, aten.slice_backward.default
COMPLEX = aten.view_as_real.default, aten.view_as_complex.default


def _meta_of_view(call: OpCall) -> Any:
    """The result's shape and strides, or None unless the view is ours to plan."""
    tensor = call.args[0]
    if specs.has_pieces(tensor) or not any(map(names.is_symbolic, tensor.shape)):
        return None
    schema = names.OpSchema(call.op, (tensor._spec, call.args[1]), {})
    return tensor._op_dispatcher.sharding_propagator._propagate_tensor_meta_non_cached(schema)


def _dims_after(tensor: DTensor, dim: int, shape: Any) -> list[int]:
    """Those before which the shape has as many elements as the tensor has before `dim`."""
    numel, dims = math.prod(tensor.shape[:dim]), range(len(shape))
    return [d for d in dims if names.statically_known_true(math.prod(shape[:d]) == numel)]


def _places(tensor: DTensor, shape: Any) -> dict[int, int]:
    """Where in the shape each sharded dim is found whole."""
    places: dict[int, int] = {}
    for dim in specs.splits_of(tensor):
        starts = _dims_after(tensor, dim, shape)
        same = [d for d in starts if names.statically_known_true(shape[d] == tensor.size(dim))]
        if same and same[0] not in places.values():
            places[dim] = same[0]
    return places


def merges_symbolic_length(call: OpCall) -> bool:
    """No placement describes one that is merged into an earlier dim."""
    tensor, meta = call.args[0], _meta_of_view(call)
    return meta is not None and any(
        names.is_symbolic(tensor.size(dim)) and not _dims_after(tensor, dim, meta.shape)
        for dim in specs.splits_of(tensor)
    )


def leaves_shards_whole(call: OpCall) -> bool:
    """Torch's plan for a view guards on lengths that it need not know."""
    tensor, meta = call.args[0], _meta_of_view(call)
    return meta is not None and len(_places(tensor, meta.shape)) == len(specs.splits_of(tensor))


def keep_shards(call: OpCall) -> Any:
    tensor, meta = call.args[0], _meta_of_view(call)
    places, local_shape = _places(tensor, meta.shape), list(meta.shape)
    for dim, place in places.items():
        local_shape[place] = tensor._local_tensor.size(dim)
    placements = [Shard(places[p.dim]) if p.is_shard() else p for p in tensor.placements]
    return names.OutputSharding(
        names.DTensorSpec(tensor.device_mesh, tuple(placements), meta),
        names.OpSchema(call.op, (tensor._spec, local_shape), {}),
        needs_redistribute=True,
        use_val_from_redistribute_schema=True,
    )


def merges_uneven_pieces(call: OpCall) -> bool:
    """`[2, 13, 4]`, sharded by 13, can be viewed as `[26, 4]`: two pieces of 7 and 6 rows. Torch
    takes `[104]` for two pieces of 26 and 26 elements, and not of 28 and 24."""
    tensor, result = call.args[0], call.plan.output_spec
    for before, after in zip(tensor.placements, result.placements, strict=True):
        if isinstance(before, Shard | names.StridedShard) and not after.is_replicate():
            rows, new_rows = _rows_of_piece(tensor, before), _rows_of_piece(result, after)
            if names.statically_known_true(rows == new_rows):
                continue
            num_ranks = math.prod(specs.splits_of(tensor)[before.dim])
            is_even = all(names.guard_or_false(x % num_ranks == 0) for x in (rows, new_rows))
            if not is_even and not names.guard_or_false(rows == new_rows):
                return True
    return False


def _rows_of_piece(spec: Any, placement: Any) -> int:
    return spec.shape[placement.dim] // getattr(placement, "split_factor", 1)


def miscounts_pieces(call: OpCall) -> bool:
    """A view keeps the order of elements, and so the number of pieces that a mesh dim splits. Torch
    can put a _StridedShard's on any dim whose length is near that number."""
    tensor, result = call.args[0], call.plan.output_spec
    if not specs.has_pieces(tensor):
        return False
    for at, after in enumerate(result.placements):
        if isinstance(after, Shard | names.StridedShard):
            counts = [_count_pieces(each, at) for each in (tensor, result)]
            is_whole = result.shape[after.dim] % getattr(after, "split_factor", 1) == 0
            if not (
                names.guard_or_false(is_whole) and names.guard_or_false(counts[0] == counts[1])
            ):
                return True
    return False


def _count_pieces(spec: Any, mesh_dim: int) -> Any:
    """In the shard that the mesh dims before it leave, if those split evenly."""
    placement, earlier = spec.placements[mesh_dim], enumerate(spec.placements[:mesh_dim])
    if not isinstance(placement, Shard | names.StridedShard):
        return None
    outer = [at for at, p in earlier if getattr(p, "dim", placement.dim) < placement.dim]
    count = math.prod(spec.shape[: placement.dim]) // math.prod(map(spec.device_mesh.size, outer))
    return count * getattr(placement, "split_factor", 1)


def is_of_pieces(call: OpCall) -> bool:
    """Torch can take the real and the imaginary parts for a _StridedShard's pieces."""
    return specs.has_pieces(call.args[0])


def moves_shards(call: OpCall) -> bool:
    """Torch's plan then returns a view of a copy, as for a slice along a sharded dim."""
    return call.plan is not None and call.moves[0][1].placements != call.args[0].placements


def view_moved_copy(call: OpCall) -> Any:
    return _view_of(call, specs.place(call.args[0], call.moves[0][1].placements))


def _view_of(call: OpCall, value: DTensor) -> Any:
    results = call.op(value, *call.args[1:], **call.kwargs)
    return gathered_views.link(call, value, results) if call.op.is_view else results


def strides_mislead(call: OpCall) -> bool:
    """A redistribution makes a dense shard, but the DTensor keeps its strides. `reshape` goes by
    those, so it may ask for a view that this rank's shard does not have."""
    tensor, local = call.args[0], call.args[0]._local_tensor
    if type(local.numel()) is int and local.is_contiguous():
        return False
    dims = [d for d in range(tensor.dim()) if not names.statically_known_true(tensor.size(d) == 1)]

    def can_merge(x: torch.Tensor, outer: int, inner: int) -> bool:
        return names.statically_known_true(x.stride(outer) == x.stride(inner) * x.size(inner))

    pairs = itertools.pairwise(dims)
    is_misled = any(can_merge(tensor, *pair) and not can_merge(local, *pair) for pair in pairs)
    return is_misled and not local.is_contiguous()


def view_dense_copy(call: OpCall) -> Any:
    tensor = call.args[0]
    dense = tensor._local_tensor.contiguous()
    return _view_of(call, DTensor(dense, tensor._spec, requires_grad=False))


def as_strided(call: OpCall) -> Any:
    """Torch calls it for a compiled function's result that is a view of an input. The offset is
    then always 0, which is sure to be true only of a view that reaches the last element."""
    with contextlib.suppress(RuntimeError):
        return call.by_torchs_handler()
    tensor, size, stride, offset = call.given.values()
    last = sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    is_dense = tensor.is_contiguous() and (
        specs.splits_of(tensor) or tensor._local_tensor.is_contiguous()
    )
    if is_dense and (offset is None or (offset == 0 and last == tensor.numel() - 1)):
        return fallback.run_whole(OpCall(call.op, (tensor, size, stride), {}, iter(())))
    raise NotImplementedError(
        f"{call.op} cannot run on {fallback.describe([tensor])}; run it on full_tensor(), or if a "
        "compiled function returns a view of its input, return a clone() of that"
    )


def is_whole_slice(call: OpCall) -> bool:
    """Torch cannot tell that `x[:, 0:]` reaches the end of a symbolic dim, and moves the shards."""
    start, end, step = map(call.given.get, ("start", "end", "step"))
    if any(isinstance(each, torch.SymInt) for each in (start, end, step)):
        return False
    return not start and step == 1 and end in (None, sys.maxsize)


def skip_slice(call: OpCall) -> Any:
    return aten.alias.default(call.args[0]) if call.op.is_view else call.args[0].clone()
