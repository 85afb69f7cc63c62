"""Makes the on-disk compile cache safe for DTensor graphs, and lets it serve them.

Dynamo turns from_local, redistribute and to_local into closures over their constant arguments. The
key cannot see into a closure, so torch never caches a graph that has one. We add what they hold.
On 2.11 the key also has a DTensor input's values, which no two launches share.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from fused_gather._compiler.safety import cache_key
from fused_gather._torch import groups, names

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
    if isinstance(value, DeviceMesh):
        return _mesh_text(value)
    raise _Unknown


def _closure_text(node: fx.Node) -> str | None:
    target: Any = node.target
    if not (names.is_dynamos(target) and target.__name__.replace(" ", "_") in _CLOSURES):
        return None
    cells = dict(zip(target.__code__.co_freevars, target.__closure__ or (), strict=True))
    cells.pop("self", None)  # stands for from_local itself
    try:
        return _text([target.__name__, {name: cell.cell_contents for name, cell in cells.items()}])
    except _Unknown:
        return None


def make_key(
    original: Callable[..., Any], gm: Any, example_inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    theirs = cache_key.remove_from_tag(torch.compiler.config.cache_key_tag)
    tag = f"{cache_key.add_to_tag(theirs)} {_context(example_inputs)}"
    if not hasattr(DTensor, "_stable_hash_for_caching"):
        example_inputs = [_without_values(each) for each in example_inputs]
    with torch.compiler.config.patch(cache_key_tag=tag), _closures_spelled_out(gm):  # type: ignore[attr-defined]
        return original(gm, example_inputs, *args, **kwargs)


@contextlib.contextmanager
def _closures_spelled_out(gm: Any) -> Iterator[None]:
    """Meanwhile each is an op that has the closure's text as an argument."""
    modules = [each for each in gm.modules() if isinstance(each, fx.GraphModule)]
    nodes = [node for module in modules for node in module.graph.nodes]
    held = [(node, node.target, node.args) for node in nodes if _closure_text(node) is not None]
    for node, *_ in held:
        node.args = _closure_text(node), *node.args
        node.target = names.print_op
    try:
        for module in modules if held else ():
            module.recompile()
        yield
    finally:
        for node, target, arguments in held:
            node.target, node.args = target, arguments
        for module in modules if held else ():
            module.recompile()


def _context(example_inputs: Any) -> str:
    """DTensor's code runs below the graph that the cache is keyed on. It bakes in the rank's own
    sizes, offsets and groups, and reads settings, none of which that key need show."""
    inputs = [
        (index, each.placements, _mesh_text(each.device_mesh))
        for index, each in enumerate(example_inputs)
        if isinstance(each, DTensor)
    ]
    meshes = list(map(_mesh_text, names.mesh_resources.mesh_stack[-1:]))
    dispatcher = DTensor._op_dispatcher
    handlers = sorted(map(str, dispatcher._custom_op_handlers))  # as loss_parallel() adds
    rank = dist.get_rank() if dist.is_initialized() else None
    return f"{rank} {inputs} {meshes} {handlers} {dispatcher._allow_implicit_replication}"


def _mesh_text(mesh: DeviceMesh) -> str:
    if (place := mesh.get_coordinate()) is None:
        return repr(mesh)
    group_names = [groups.name_of_mesh_dim(mesh, dim) for dim in range(mesh.ndim)]
    return f"{mesh!r} {place} {group_names} {sorted(mesh._get_root_mesh()._flatten_mapping)}"


def _without_values(value: Any) -> Any:
    """Of a plain tensor the key takes only the shape, the strides and the like."""
    if type(value) is not DTensor:
        return value
    whole = value.shape, value.stride(), value.requires_grad, value._spec.shard_order
    return value._local_tensor, repr(whole)
