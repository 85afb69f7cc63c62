"""`keep_sharded=True`: a parallel style hands on a DTensor where a plain shard would lose a length.

The style runs with `use_local_output=False`, and a hook of ours then makes local what may be.
"""

import contextvars
import copy
import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    RowwiseParallel,
    SequenceParallel,
)

from fused_gather._dtensor.keep_sharded import replicating
from fused_gather._torch import names

_parent: contextvars.ContextVar[nn.Module | None] = contextvars.ContextVar("parent", default=None)


def _local_unless_needed(value: Any) -> Any:
    if not isinstance(value, DTensor):
        return value
    for mesh_dim, placement in enumerate(value.placements):
        # An even width is known from a shard's, and attention needs a plain tensor there.
        if isinstance(placement, Shard) and (
            placement.dim % value.dim() < value.dim() - 1
            or value.size(-1) % value.device_mesh.size(mesh_dim) != 0
        ):
            return value
    return value.to_local()


def _localize(values: Sequence[Any], layouts: Sequence[Any] | None) -> list[Any]:
    """A style leaves alone a value for which it has no layout."""
    if layouts is None or len(layouts) != len(values):
        return [_local_unless_needed(value) for value in values]
    pairs = zip(values, layouts, strict=True)
    return [value if layout is None else _local_unless_needed(value) for value, layout in pairs]


def _after(layouts: Sequence[Any] | None, module: nn.Module, inputs: Any, outputs: Any) -> Any:
    if type(outputs) in (tuple, list):
        return type(outputs)(_localize(outputs, layouts))
    return _localize([outputs], layouts)[0]


def _after_norm(head_dim: int | None, module: nn.Module, inputs: Any, output: Any) -> Any:
    """Plans use SequenceParallel for a norm of each head too, amid attention's plain tensors."""
    if isinstance(output, DTensor) and (output.dim() > 3 or output.size(-1) == head_dim):
        n, dims = (
            output.device_mesh.size(),
            [p.dim for p in output.placements if isinstance(p, Shard)],
        )
        if all([names.statically_known_true(output.size(dim) % n == 0) for dim in dims]):
            return output.to_local()
    return _after(None, module, inputs, output)


def _before(layouts: Any, keywords: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    args = args if layouts is None else tuple(_localize(args, layouts))
    return args, {key: _localize([each], [keywords.get(key)])[0] for key, each in kwargs.items()}


def parallelize(
    original: Callable[..., nn.Module],
    module: nn.Module,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: Any = None,
    **options: Any,
) -> nn.Module:
    # These two styles convert their modules' inputs themselves.
    if parallelize_plan and not isinstance(parallelize_plan, ColwiseParallel | RowwiseParallel):
        mesh = device_mesh or names.mesh_resources.get_current_mesh()
        replicating.enter_in_forward(module, replicating.Scope(mesh))
    if not isinstance(parallelize_plan, ParallelStyle):
        token = _parent.set(module)  # the original calls this again for each child
        try:
            return original(module, device_mesh, parallelize_plan, **options)
        finally:
            _parent.reset(token)

    style: Any = copy.copy(parallelize_plan)
    parts = [style]
    if isinstance(style, PrepareModuleInputOutput):
        parts = [copy.copy(style.prepare_module_input), copy.copy(style.prepare_module_output)]
        style.prepare_module_input, style.prepare_module_output = parts
    parts = [part for part in parts if getattr(part, "use_local_output", False)]
    for part in parts:
        _check_heads(part, module, device_mesh)
        part.use_local_output = False
    module = original(module, device_mesh, style if parts else parallelize_plan, **options)
    for part in parts:
        if isinstance(part, PrepareModuleInput):
            hook = functools.partial(_before, part.input_layouts, part.input_kwarg_layouts)
            module.register_forward_pre_hook(hook, with_kwargs=True)
        elif isinstance(part, SequenceParallel):
            head_dim = getattr(_parent.get(), "head_dim", None)
            module.register_forward_hook(functools.partial(_after_norm, head_dim))
        else:
            layouts = getattr(part, "output_layouts", None)
            module.register_forward_hook(functools.partial(_after, layouts))
    return module


def _check_heads(style: ParallelStyle, module: nn.Module, mesh: DeviceMesh | None) -> None:
    head_dim = getattr(_parent.get(), "head_dim", None)
    if not (isinstance(style, ColwiseParallel) and isinstance(module, nn.Linear)):
        return
    if mesh is None or not isinstance(head_dim, int) or not style.output_layouts[0].is_shard():
        return
    heads, rest = divmod(module.out_features, head_dim)
    if rest == 0 and heads % mesh.size() != 0:
        raise ValueError(
            f"{module} in {type(_parent.get()).__name__} makes {heads} heads of {head_dim}, which "
            f"{mesh.size()} ranks do not divide; use a number of ranks that divides the heads, or "
            "leave that attention out of the plan"
        )


def _held_by(hook: Any) -> Iterator[Any]:
    """What one of torch's hooks closes over: its style, or a partial with the style's options."""
    for cell in getattr(hook, "__closure__", None) or ():
        yield cell.cell_contents


def _drops_lengths(module: nn.Module) -> bool:
    state = vars(module)
    hooks = [
        *state.get("_forward_hooks", {}).values(),
        *state.get("_forward_pre_hooks", {}).values(),
    ]
    for held in (held for hook in hooks for held in _held_by(hook)):
        if isinstance(held, ParallelStyle) and getattr(held, "use_local_output", False):
            return True
        name = getattr(getattr(held, "func", None), "__name__", "")
        if name == "_prepare_output_fn" and any(each is True for each in held.args):
            return True
    return False


def warn_if_too_late() -> None:
    def find() -> list[str]:
        modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
        return [type(module).__name__ for module in modules if _drops_lengths(module)]

    if find():
        gc.collect()  # a model that is gone does not count
        if late := find():
            warnings.warn(
                f"keep_sharded=True comes too late for {len(late)} modules, such as a {late[0]}, "
                "which parallelize_module has already set up to return plain shards; call "
                "fused_gather.enable(keep_sharded=True) before parallelize_module",
                stacklevel=4,
            )
