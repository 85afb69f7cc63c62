"""Views and broadcasts of a sharded dim."""

import math
import sys
from typing import Any

import torch
from torch.distributed.tensor import Shard

from fused_gather._dtensor import fallback, specs
from fused_gather._torch import names

aten = torch.ops.aten


def keep_shards(op: Any, args: Any, kwargs: Any) -> Any:
    """Torch's plan for a view guards on lengths that it need not know, and cannot describe a
    symbolic length that is merged into an earlier dim."""
    if op not in (aten.view.default, aten._unsafe_view.default):
        return None
    tensor = args[0]
    is_strided = any(isinstance(p, names.StridedShard) for p in tensor.placements)
    if is_strided or not any(map(names.is_symbolic, tensor.shape)):
        return None
    schema = names.OpSchema(op, (tensor._spec, args[1]), {})
    meta = tensor._op_dispatcher.sharding_propagator._propagate_tensor_meta_non_cached(schema)
    local_shape = list(meta.shape)
    places: dict[int, int] = {}
    for dim in specs.splits_of(tensor):
        starts = _dims_after(math.prod(tensor.shape[:dim]), meta.shape)
        same = [d for d in starts if names.statically_known_true(meta.shape[d] == tensor.size(dim))]
        if same and same[0] not in places.values():
            places[dim], local_shape[same[0]] = same[0], tensor._local_tensor.size(dim)
        elif starts or not names.is_symbolic(tensor.size(dim)):
            return None
        else:
            return fallback.run_whole(op, args, kwargs)
    placements = [Shard(places[p.dim]) if p.is_shard() else p for p in tensor.placements]
    return names.OutputSharding(
        names.DTensorSpec(tensor.device_mesh, tuple(placements), meta),
        names.OpSchema(op, (tensor._spec, local_shape), {}),
        needs_redistribute=True,
        use_val_from_redistribute_schema=True,
    )


def _dims_after(numel: int, shape: Any) -> list[int]:
    """Those before which the shape has that many elements."""
    dims = range(len(shape))
    return [dim for dim in dims if names.statically_known_true(math.prod(shape[:dim]) == numel)]


def skip_whole_slice(op: Any, args: Any, kwargs: Any) -> Any:
    """Torch cannot tell that `x[:, 0:]` reaches the end of a symbolic dim, and moves the shards."""
    if op not in (aten.slice.Tensor, aten.slice_backward.default):
        return None
    start, end, step = map(names.bind(op, args, kwargs).get, ("start", "end", "step"))
    if any(isinstance(each, torch.SymInt) for each in (start, end, step)):
        return None
    if start or step != 1 or end not in (None, sys.maxsize):
        return None
    return aten.alias.default(args[0]) if op.is_view else args[0].clone()


def gather_broadcast_rows(op: Any, args: Any, kwargs: Any) -> Any:
    """Only one rank holds the row of a dim of length 1, and all need it."""
    if torch.Tag.pointwise not in op.tags:
        return None
    shapes = [each.shape for each in args if isinstance(each, torch.Tensor)]

    def spread_dims(tensor: Any) -> list[int]:
        def is_one(shape: Any, dim: int) -> bool:
            return -dim > len(shape) or names.statically_known_true(shape[dim] == 1)

        dims = [dim - tensor.dim() for dim in specs.splits_of(tensor)]
        dims = [
            d for d in dims if is_one(tensor.shape, d) and not all(is_one(s, d) for s in shapes)
        ]
        return [dim % tensor.dim() for dim in dims]

    if not any(map(spread_dims, specs.dtensors_in(args))):
        return None
    gathered = names.pytree.tree_map_only(
        type(specs.dtensors_in(args)[0]),
        lambda x: specs.gather(x, dims) if (dims := spread_dims(x)) else x,
        args,
    )
    return op(*gathered, **kwargs)
