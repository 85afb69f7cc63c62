"""Convolutions. Torch's handler redistributes nothing, whatever the placements."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Shard

from fused_gather._dtensor import specs
from fused_gather._dtensor.ops import fallback
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import names

FORWARD = torch.ops.aten.convolution.default
OPS = FORWARD, torch.ops.aten.convolution_backward.default


def convolve(call: OpCall) -> Any:
    op, given = call.op, dict(call.given)
    tensor, weights = given["input"], specs.dtensors_in(given["weight"], given.get("bias"))
    if not isinstance(tensor, DTensor):
        return call.proceed()
    if all(each._spec.is_replicated() for each in weights) and not specs.empty_dims(tensor):
        is_by_sample = all(p.is_replicate() or p == Shard(0) for p in tensor.placements)
        if is_by_sample or _has_whole_windows(given):
            return _on_own_shard(op, given)
    return fallback.run_whole(call)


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


def _has_whole_windows(given: dict[str, Any]) -> bool:
    """Whether an image is split by width between windows that do not overlap, as patches are."""
    tensor, kernel = given["input"], given["weight"].size(-1)
    if tensor.dim() != 4 or tensor.placements != (Shard(3),) or given["transposed"]:
        return False
    is_tiling = [given[name][-1] for name in ("stride", "padding", "dilation")] == [kernel, 0, 1]
    unit = kernel * tensor.device_mesh.size()
    return is_tiling and names.statically_known_true(tensor.size(3) % unit == 0)
