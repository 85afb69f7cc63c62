"""`local_map` gives a dim that passes through it its true length, where torch guesses one."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from fused_gather._torch import names
from fused_gather._torch.dtensor.from_local import global_strides
from fused_gather._torch.patch import Patch

# An input's dim, the mesh dims that split it, its global length and its local one.
Source = tuple[int, list[int], int, int]


def _splits(placements: Sequence[Placement], ndim: int) -> dict[int, list[int]]:
    """For each dim that is split, the mesh dims that split it."""
    splits: dict[int, list[int]] = {}
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, Shard):
            splits.setdefault(placement.dim % ndim, []).append(mesh_dim)
    return splits


def _length(output: Tensor, dim: int, over: list[int], mesh: Any, sources: list[Source]) -> int:
    rows, num_ranks = output.size(dim), 1
    for mesh_dim in over:
        num_ranks *= mesh.size(mesh_dim)
    alike = [source for source in sources if source[1] == over]
    alike = [source for source in alike if source[0] == dim] or alike
    if alike and all([size == alike[0][2] for _, _, size, _ in alike]) and rows == alike[0][3]:
        return alike[0][2]
    if all([size % num_ranks == 0 for _, _, size, _ in alike]):
        return rows * num_ranks
    raise ValueError(
        f"local_map cannot know the length of dim {dim} of its result: this rank has {rows} rows, "
        f"from inputs with {[source[3] for source in alike]} of {[source[2] for source in alike]}, "
        f"which {num_ranks} ranks do not divide. Use to_local() and DTensor.from_local with a "
        "shape and stride, or in eager mode fused_gather.enable(exchange_sizes=True)"
    )


def _wrap(output: Tensor, mesh: DeviceMesh, placements: Any, sources: list[Source]) -> DTensor:
    shape = list(output.shape)
    for dim, over in _splits(placements, output.dim()).items():
        shape[dim] = _length(output, dim, over, mesh, sources)
    stride = global_strides(output, shape)
    return DTensor.from_local(output, mesh, placements, shape=tuple(shape), stride=stride)  # type: ignore[arg-type]


def _keep_lengths(
    num_options: int,
    original: Callable[..., Any],
    func: Callable[..., Any],
    out_placements: Any,
    in_placements: Any,
    in_grad_placements: Any,
    mesh: DeviceMesh | None,
    *rest: Any,
    **kwargs: Any,
) -> Any:
    options, args = rest[:num_options], rest[num_options:]
    inputs = names.pytree.tree_leaves(args)
    specs = out_placements if isinstance(out_placements, tuple) else (out_placements,)
    dtensors = [each for each in inputs if isinstance(each, DTensor)]
    # Any option after `redistribute_inputs` has torch check the results' types itself.
    if not dtensors or not _are_plain_shards(specs) or any(options[1:]):
        return original(
            func, out_placements, in_placements, in_grad_placements, mesh, *rest, **kwargs
        )

    # Torch checks and unwraps the inputs, and gets no outputs to wrap.
    seen = []

    def run(*args: Any, **keywords: Any) -> tuple[()]:
        seen.append((names.pytree.tree_leaves(args), func(*args, **keywords)))
        return ()

    original(run, (), in_placements, in_grad_placements, mesh, *rest, **kwargs)
    local_inputs, result = seen[0]
    sources = []
    for index, (each, local) in enumerate(zip(inputs, local_inputs, strict=True)):
        if isinstance(each, DTensor):
            placements = each.placements if in_placements is None else in_placements[index]
            for dim, over in _splits(placements, each.dim()).items():
                sources.append((dim, over, each.size(dim), local.size(dim)))
    outputs, structure = names.pytree.tree_flatten(result)
    if len(outputs) != len(specs):
        raise ValueError(
            f"the function returns {len(outputs)} values, but local_map has {len(specs)} "
            "out_placements; pass one for each"
        )
    mesh = dtensors[0].device_mesh if mesh is None else mesh
    pairs = zip(outputs, specs, strict=True)
    wrapped = [_wrap(x, mesh, spec, sources) if isinstance(x, Tensor) else x for x, spec in pairs]
    return names.pytree.tree_unflatten(wrapped, structure)


def _are_plain_shards(specs: Sequence[Any]) -> bool:
    """Whether some result is split, and none in a way that only torch knows."""
    placements = [placement for spec in specs for placement in spec or ()]
    if any([isinstance(placement, names.StridedShard) for placement in placements]):
        return False
    return any([isinstance(placement, Shard) for placement in placements])


def patch(*, exchange_sizes: bool) -> Patch:
    module, name = "torch.distributed.tensor.experimental._func_map", "_local_map_wrapped"
    names.require(function := names.find(f"{module}:{name}"))
    parameters = list(inspect.signature(function).parameters)
    num_options = (
        len(parameters) - parameters.index("device_mesh") - len(["mesh", "args", "kwargs"])
    )

    def replacement(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # An exchange knows every length, but only eager mode can make one.
        if exchange_sizes and not torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return _keep_lengths(num_options, original, *args, **kwargs)

    expected = "func, out_placements, in_placements, in_grad_placements, device_mesh, ..."
    return Patch(module, name, expected, replacement, in_place=True)
