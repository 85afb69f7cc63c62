"""Convolutions. Torch's handler redistributes nothing, whatever the placements."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Shard

from fused_gather._dtensor import fallback, specs
from fused_gather._torch import names

FORWARD, BACKWARD = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default


def convolve(original: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
    given = names.bind(op, args, kwargs)
    tensor, weights = given["input"], specs.dtensors_in(given["weight"], given.get("bias"))
    if not (isinstance(tensor, DTensor) and specs.is_ours(tensor)):
        return original(op, args, kwargs)
    if all(each._spec.is_replicated() for each in weights) and not specs.empty_dims(tensor):
        if all(p.is_replicate() or p == Shard(0) for p in tensor.placements):
            return _on_own_shard(op, given)
        if (border := _border_along_width(given)) == 0:
            return _on_own_shard(op, given)
        if border:
            results = original(op, args, kwargs)
            # Older versions lose the input's gradient.
            if op is FORWARD or not (given["output_mask"][0] and results[0] is None):
                return results if op is FORWARD else tuple(results)
    return fallback.run_whole(op, args, kwargs)


def _on_own_shard(op: Any, given: dict[str, Any]) -> Any:
    tensor = given["input"]
    mesh, placements = tensor.device_mesh, tensor.placements
    if isinstance(given.get("grad_output"), DTensor):
        given["grad_output"] = specs.place(given["grad_output"], placements)
    results = op(*(x._local_tensor if isinstance(x, DTensor) else x for x in given.values()))
    first, *of_weights = [results] if op is FORWARD else results
    if first is not None:
        shape = [tensor.size(0), *first.shape[1:]]
        shape[-1] *= mesh.size() if placements == (Shard(3),) else 1
        first = specs.wrap(first, mesh, placements, shape)
    summed = [Partial() if p.is_shard() else p for p in placements]
    of_weights = [None if x is None else specs.wrap(x, mesh, summed, x.shape) for x in of_weights]
    return first if op is FORWARD else (first, *of_weights)


def _border_along_width(given: dict[str, Any]) -> int | None:
    """How many columns of its neighbours a rank needs, if torch can trade them."""
    tensor = given["input"]
    if tensor.dim() != 4 or tensor.placements != (Shard(3),) or specs.uneven_dims(tensor, [3]):
        return None
    if given["transposed"] or given["dilation"][-1] != 1:
        return None
    rows, kernel = tensor.size(3) // tensor.device_mesh.size(), given["weight"].size(3)
    stride, padding = given["stride"][-1], given["padding"][-1]
    if padding == 0:
        return 0 if stride == kernel and rows % kernel == 0 else None
    is_world = tensor.device_mesh.size() == dist.get_world_size() and not names.are_we_tracing()
    is_centred = stride == 1 and kernel == 2 * padding + 1
    return padding if is_world and is_centred and padding <= rows else None
