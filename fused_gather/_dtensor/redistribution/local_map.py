"""`local_map` gives a dim that passes through it its true length, where torch guesses one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from fused_gather._chunk import has_shard_under
from fused_gather._dtensor.redistribution import from_local
from fused_gather._dtensor.specs import global_strides, mesh_dims_of
from fused_gather._ops import ops
from fused_gather._torch import TORCH_VERSION, groups, names

# An input's dim, the mesh dims that split it, its global length and its local one.
Source = tuple[int, list[int], int, int]
_CANNOT_KNOW = "local_map cannot know the length of"
_REMEDY = "Use to_local(), and DTensor.from_local with a shape and stride"
_OPTIONS = ["redistribute_inputs", *(["enable_spmd_types"] if TORCH_VERSION >= (2, 14) else [])]
PARAMETERS = (
    "func, out_placements, in_placements, in_grad_placements, device_mesh, "
    f"{', '.join(_OPTIONS)}, args, kwargs"
)


def _wrap(output: Tensor, mesh: DeviceMesh, placements: Any, sources: list[Source]) -> DTensor:
    shape = list(output.shape)
    for dim, over in mesh_dims_of(placements, output.dim()).items():
        alike = [source for source in sources if source[1] == over]
        alike = [source for source in alike if source[0] == dim] or alike
        find = _guess_length if torch.compiler.is_compiling() else _exchange_length
        shape[dim] = find(output, dim, mesh, over, alike)
    stride = global_strides(output, shape)
    return DTensor.from_local(output, mesh, placements, shape=tuple(shape), stride=stride)  # type: ignore[arg-type]


def _exchange_length(output: Tensor, dim: int, mesh: Any, over: list[int], alike: Any) -> int:
    num_ranks = math.prod(map(mesh.size, over))
    if not from_local.is_asked_for and all(size % num_ranks == 0 for _, _, size, _ in alike):
        return output.size(dim) * num_ranks
    try:
        return from_local.global_shape(output, mesh, dict.fromkeys(over, Shard(dim)))[dim]
    except ValueError as error:
        raise ValueError(f"{_unknown(dim, alike)}; {error}") from None


def _guess_length(output: Tensor, dim: int, mesh: Any, over: list[int], alike: Any) -> int:
    """A graph needs the length before it runs. A symbol tells where it came from; a constant can
    equal the input's length by chance, on some ranks, so there they compare their guesses."""
    splits = [mesh.size(mesh_dim) for mesh_dim in over]
    rows, num_ranks = output.size(dim), math.prod(splits)
    if all([names.statically_known_true(size % num_ranks == 0) for _, _, size, _ in alike]):
        return rows * num_ranks
    _, _, size, given = alike[0]
    is_sure = not names.has_static_value(size) and not has_shard_under(2, size, splits)
    is_one_size = all([source[2] == size for source in alike])
    is_kept = is_one_size and (
        names.statically_known_true(rows == given) if is_sure else rows == given
    )
    length = size if is_kept else rows * num_ranks
    if is_sure:
        if is_kept or names.has_static_value(rows) or all([s[2] % num_ranks == 0 for s in alike]):
            return length
        raise ValueError(_unknown(dim, alike))
    for mesh_dim in over:
        name = groups.name_of_mesh_dim(mesh, mesh_dim)
        guesses = ops._all_gather_lengths.default(
            output.new_empty(length, 0).detach(), 0, "sum", name
        )
        names.assert_async((guesses == length).all(), f"{_CANNOT_KNOW} its result. {_REMEDY}")
    return length


def _unknown(dim: int, alike: list[Source]) -> str:
    sizes = [source[2] for source in alike]
    return f"{_CANNOT_KNOW} dim {dim} of its result, from inputs of {sizes}. {_REMEDY}"


def keep_lengths(
    original: Callable[..., Any],
    func: Callable[..., Any],
    out_placements: Any,
    in_placements: Any,
    in_grad_placements: Any,
    mesh: DeviceMesh | None,
    *rest: Any,
    **kwargs: Any,
) -> Any:
    options, args = rest[: len(_OPTIONS)], rest[len(_OPTIONS) :]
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
            for dim, over in mesh_dims_of(placements, each.dim()).items():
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
