"""Convolutions. Torch's handler redistributes nothing, whatever the placements."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from fused_gather._dtensor import fallback, specs
from fused_gather._torch import names

OPS = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default


def convolve(original: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
    given = names.bind(op, args, kwargs)
    if not isinstance(given["input"], DTensor) or _is_right(given):
        return original(op, args, kwargs)
    return fallback.run_whole(op, args, kwargs)


def _is_right(given: dict[str, Any]) -> bool:
    tensor, weight = given["input"], given["weight"]
    others = specs.dtensors_in(weight, given.get("bias"))
    if not all(p.is_replicate() for each in others for p in each.placements):
        return False
    if all(p.is_replicate() or p == Shard(0) for p in tensor.placements):
        return not specs.empty_dims(tensor) and not names.statically_known_true(tensor.size(0) == 1)
    # Along the last dim it trades borders with the neighbours in the default group.
    last = tensor.dim() - 1
    if tensor.placements != (Shard(last),) or specs.uneven_dims(tensor, [last]):
        return False
    if given["transposed"] or given["dilation"][-1] != 1:
        return False
    rows = tensor.size(last) // tensor.device_mesh.size()
    kernel, stride, padding = weight.size(-1), given["stride"][-1], given["padding"][-1]
    if padding == 0:
        return stride == kernel and rows % kernel == 0
    is_world = tensor.device_mesh.size() == dist.get_world_size() and not names.are_we_tracing()
    return is_world and last == 3 and stride == 1 and kernel == 2 * padding + 1 and padding <= rows
