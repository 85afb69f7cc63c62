"""Makes the on-disk compile cache safe for DTensor graphs, and lets it serve them.

Dynamo turns from_local, redistribute and to_local into closures over their constant arguments. The
key cannot see into a closure, so torch never caches a graph that has one. We add what they hold.
On 2.11 the key also has a DTensor input's values, which no two launches share.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from fused_gather._torch import TORCH_VERSION, groups
from fused_gather._torch.cache_key import lowering_key
from fused_gather._torch.patch import Patch

_TOLD_BY_REPR = bool, int, str, torch.dtype, torch.Size, Shard, Replicate, Partial
_CLOSURES = "prim_from_local", "prim_redistribute", "prim_to_local"


class _Unknown(Exception):
    """A value whose text might not tell all that it means."""


def _text(value: Any) -> str:
    kind = type(value)
    if value is None or kind in _TOLD_BY_REPR:
        return repr(value)
    if kind in (list, tuple, dict):
        return f"[{', '.join(map(_text, value.items() if kind is dict else value))}]"
    if isinstance(value, DeviceMesh) and value.get_coordinate() is not None:
        names = [groups.name_of_mesh_dim(value, dim) for dim in range(value.ndim)]
        return f"{value!r} {value.get_coordinate()} {names}"
    raise _Unknown


def _closure_text(node: fx.Node) -> str | None:
    target: Any = node.target
    is_dynamos = (getattr(target, "__module__", None) or "").startswith("torch._dynamo.")
    if not (is_dynamos and target.__name__.replace(" ", "_") in _CLOSURES):
        return None
    cells = dict(zip(target.__code__.co_freevars, target.__closure__ or (), strict=True))
    cells.pop("self", None)  # stands for from_local itself
    try:
        return _text([target.__name__, {name: cell.cell_contents for name, cell in cells.items()}])
    except _Unknown:
        return None


def _key_with_closures_spelled_out(
    original: Callable[..., Any], gm: Any, *args: Any, **kwargs: Any
) -> Any:
    """For as long as the key is made, each is an op that has the closure's text as an argument."""
    modules = [each for each in gm.modules() if isinstance(each, fx.GraphModule)]
    nodes = [node for module in modules for node in module.graph.nodes]
    held = [(node, node.target, node.args) for node in nodes if _closure_text(node) is not None]
    if not held:
        return original(gm, *args, **kwargs)
    for node, *_ in held:
        node.args = _closure_text(node), *node.args
        node.target = torch.ops.aten._print.default
    try:
        for module in modules:
            module.recompile()
        return original(gm, *args, **kwargs)
    finally:
        for node, target, arguments in held:
            node.target, node.args = target, arguments
        for module in modules:
            module.recompile()


def _extend_key(
    original: Callable[..., None],
    details: Any,
    gm: fx.GraphModule,
    example_inputs: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """DTensor's code runs below the graph that the cache is keyed on, and bakes in the rank's own
    sizes, offsets and groups, which that key need not show."""
    original(details, gm, example_inputs, *args, **kwargs)
    inputs = [
        (index, each.placements, each.device_mesh)
        for index, each in enumerate(example_inputs)
        if isinstance(each, DTensor) and each.device_mesh.get_coordinate() is not None
    ]
    details.fused_gather = (
        lowering_key(),
        dist.get_rank() if dist.is_initialized() else None,
        [f"{index} {placements} {_text(mesh)}" for index, placements, mesh in inputs],
    )
    if not hasattr(DTensor, "_stable_hash_for_caching"):
        details.example_inputs = [_without_values(each) for each in example_inputs]


def _without_values(value: Any) -> Any:
    """Of a plain tensor the key takes only the shape, the strides and the like."""
    if type(value) is not DTensor:
        return value
    whole = value.shape, value.stride(), value.requires_grad, value._spec.shard_order
    return value._local_tensor, repr(whole)


_CACHE = "torch._functorch._aot_autograd.autograd_cache"
PATCHES = [
    Patch(
        f"{_CACHE}:AOTAutogradCacheDetails",
        "__init__",
        "self, gm, example_inputs, ...",
        _extend_key,
    ),
    Patch(
        _CACHE,
        "autograd_cache_key",
        "gm, ..." if TORCH_VERSION < (2, 12) else "mod, ...",
        _key_with_closures_spelled_out,
    ),
]
