"""Keeps compiled DTensor graphs from being reused where they would be wrong, and only there."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from fused_gather._chunk import has_shard_under
from fused_gather._dtensor import second_derivatives
from fused_gather._dtensor.aliases import gathered_views
from fused_gather._dtensor.ops import planner
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._dtensor.specs import global_strides, splits_of
from fused_gather._torch import compiler, names

aten = torch.ops.aten
# For each function that Dynamo has traced, which of its graphs first had a symbolic sharded length.
first_symbolic: dict[Any, Any] = {}
# Marks an input whose class has changed since Dynamo first looked at it.
NEEDS_NEW_TRACE = "_fused_gather_needs_new_trace"


def _constants(values: Sequence[Any]) -> list[tuple[int, int]]:
    return [(dim, int(value)) for dim, value in enumerate(values) if names.is_concrete_int(value)]


def guard_global_shape(original: Callable[..., None], builder: Any, guard: Any) -> None:
    """Dynamo guards a DTensor's local shape and its symbolic global sizes, but not the constant
    ones. A rank whose shard stays the same while the whole changes would keep the old length."""
    original(builder, guard)
    source = guard.originating_source.base
    traced = builder.check_fn_manager.output_graph.input_source_to_sizes_strides[source]
    sizes, strides = _constants(traced["size"]), _constants(traced["stride"])
    ndim = len(traced["size"])
    # A quick answer for parameters, whose sizes are all constant.
    constant = tuple(size for _, size in sizes), tuple(step for _, step in strides)

    def matches(spec: Any) -> bool:
        shape, stride, _ = spec.tensor_meta
        return len(shape) == ndim and (
            (shape, stride) == constant
            or (
                all(shape[dim] == size for dim, size in sizes)
                and all(stride[dim] == step for dim, step in strides)
            )
        )

    reason = f"{source.name} has the global sizes {dict(sizes)} and strides {dict(strides)}"
    builder.get_guard_manager(guard).add_lambda_guard(matches, [reason], guard.user_stack)
    # A tensor's own guards run before those of its attributes.
    manager = builder.get_guard_manager_from_source(source)
    manager.add_lambda_guard(_finish_collective, [f"{source.name} has arrived"], guard.user_stack)


def vary_shards_with_the_whole(
    original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any
) -> Any:
    """Dynamo makes a size symbolic once it has changed, which a shard's does at other calls on
    each rank. It also takes sizes that are equal by chance, on one rank, for the same."""
    if isinstance(tensor, DTensor):
        if hasattr(tensor, "become_ordinary"):  # a split model's, from its eager code
            tensor.become_ordinary()
        if vars(tensor).pop(NEEDS_NEW_TRACE, False):
            compiler.restart_trace()
        _give_own_placements(tensor)
        _finish_collective(tensor)
        if gathered_views.is_copy(tensor):
            args[0].output.add_graph_finalizer(
                functools.partial(_check_replay, tensor.placements, args[1])
            )
    context = original(tensor, *args, **kwargs)
    if isinstance(tensor, DTensor) and hasattr(context, "inner_contexts"):
        kinds, local = names.DimDynamic, context.inner_contexts["_local_tensor"].dynamic_sizes
        for dim in splits_of(tensor):
            if context.dynamic_sizes[dim] in (kinds.DYNAMIC, kinds.DUCK):
                local[dim] = kinds.DYNAMIC
            elif context.dynamic_sizes[dim] is kinds.STATIC:
                note_length(tensor.size(dim), splits_of(tensor)[dim])
    return context


def _check_replay(placements: Any, source: Any, module: Any) -> None:
    """Dynamo traces an input that is a view by making it again from its base. At symbolic sizes a
    view that gathers may then get other placements than the real one has."""
    for node in module.graph.find_nodes(op="placeholder"):
        given, traced = node.meta.get("grapharg"), node.meta.get("example_value")
        if given and given.source == source and traced.placements != placements:
            raise NotImplementedError(
                f"{source.name} is a gathered view placed {list(placements)}, which torch would "
                f"trace as {list(traced.placements)}; pass a clone() of it to the compiled function"
            )


def _give_own_placements(tensor: DTensor) -> None:
    """If an input's placement is the very object that a style holds, as the first block's is,
    Dynamo guards on that identity, and the next block compiles again."""
    own = tuple(Shard(p.dim) if type(p) is Shard else p for p in tensor.placements)
    tensor._spec = copy.copy(tensor._spec)
    tensor._spec.placements = tuple(Replicate() if p.is_replicate() else p for p in own)


def _finish_collective(tensor: Any) -> bool:
    """The first block's input is often still on its way, in a wrapper that would take a graph of
    its own. That graph would begin by waiting for it too."""
    if isinstance(tensor, DTensor) and type(tensor._local_tensor) is names.AsyncCollectiveTensor:
        tensor._local_tensor = tensor._local_tensor.trigger_wait()  # type: ignore[attr-defined]
    return True


def note_lengths(tensor: DTensor) -> None:
    for dim, over in splits_of(tensor).items():
        note_length(tensor.size(dim), over)


def note_length(size: int, splits: list[int]) -> None:
    """A constant length and a symbolic one can get other plans, so at any call all ranks must use
    the same kind of graph. Only at short lengths do their symbolic graphs serve different calls.
    There a constant's graph ends, on all ranks, once its function has had a symbolic one."""
    trace = names.CompileContext.current_compile_id()
    if trace is None or not compiler.is_compiling() or compiler.is_exporting():
        return
    is_short = has_shard_under(2, size, splits)  # so that no short graph serves another length
    frame, graph = trace.frame_id, trace.frame_compile_id
    if names.is_symbolic(size):
        first_symbolic.setdefault(frame, graph)
    elif is_short and size > 1:
        reason = "this function has had no symbolic length since"
        compiler.recompile_unless(lambda: first_symbolic.get(frame, graph) <= graph, reason)


# Their derivatives take the sizes of the inputs for constants, or only that of `dim`.
FIX_SIZES = {
    *(aten.cumprod.default, aten.sgn.default),
    *(aten.ormqr.default, aten.linalg_householder_product.default),
}


def has_symbolic_derivative(call: OpCall) -> bool:
    """Not in a backward pass, such as that of `abs`, where a size must stay as it is."""
    is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in call.inputs)
    return is_recorded and planner.is_symbolic(call)


def fix_sizes(call: OpCall) -> Any:
    """Torch miscounts a graph's outputs if a DTensor's size becomes a constant only then."""
    for each in call.inputs:
        sizes = [each.size(call.given["dim"])] if "dim" in call.given and each.dim() else each.shape
        for size in filter(names.has_hint, sizes):
            names.guard_scalar(size)
    return call.proceed()


def keep_forward_strides(original: Callable[..., Any], ctx: Any, grad: Any) -> Any:
    """The backward of to_local() guesses the whole's strides from the shard's, and compares them
    with the true ones, which guards on whether the length is even. Older ones record no graph."""
    spec, is_recorded = ctx.dtensor_spec, second_derivatives.is_recorded(grad)
    may_vary = any(p.is_shard() and _may_vary(spec.shape[p.dim]) for p in spec.placements)
    # From wrong strides autograd would copy a weight's gradient into a replicated tensor.
    is_odd = any(
        names.statically_known_true(spec.shape[dim] % math.prod(over) != 0)
        for dim, over in splits_of(spec).items()
        if dim > 0
    )
    if grad is None or not (may_vary or is_recorded or is_odd):
        return original(ctx, grad)
    grad = grad.contiguous()
    placements = ctx.grad_placements or [
        Replicate() if p.is_partial() else p for p in spec.placements
    ]
    stride = global_strides(grad, spec.shape)
    result = DTensor.from_local(grad, spec.mesh, placements, shape=spec.shape, stride=stride)
    if is_recorded:  # the node before this one may be that of a full_tensor() outside any scope
        for node in (result.grad_fn, ctx.next_functions[0][0]):
            second_derivatives.keep_graph(node)
    return result, None


def _may_vary(size: int) -> bool:
    return names.has_hint(size) and names.is_symbolic(size)
