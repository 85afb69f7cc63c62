"""Hooks and gradients of a `Split`. Rules pass its own node by, so these go to its shard."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._models.engine import shards, split
from fused_gather._models.engine.grid import Grid
from fused_gather._models.engine.layouts import Layout
from fused_gather._models.engine.split import Split
from fused_gather._models.rules import views
from fused_gather._torch import names


def as_it_is(_: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For what describes a tensor, and reads none of its values."""
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    with names.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def _origin(tensor: Any) -> Any:
    """All of a tensor's gradient reaches the one for which it stands."""
    while type(tensor) is Split and tensor.origin is not None:
        tensor = tensor.origin
    return tensor


def _is_by_shard(tensor: Any) -> bool:
    return type(tensor) is Split and tensor.is_linked and not tensor.is_adopted


def _like(tensor: Split) -> Any:
    """Wraps a gradient of its shard. It does not hold the tensor, whose node may hold it."""
    place = Layout(tensor.dims, tensor.shape, None), tensor.grid
    if not shards.is_split(tensor):
        return lambda grad: grad
    return lambda grad: None if grad is None else split.wrap(grad.contiguous(), *place)


def register_hook(grid: Grid, function: Any, tensor: Tensor, /, hook: Any) -> Any:
    if not _is_by_shard(tensor := _origin(tensor)):
        return as_it_is(grid, function, tensor, hook)
    wrap, dims = _like(tensor), tensor.dims

    def run(grad: Tensor) -> Any:
        result = hook(wrap(grad))
        return None if result is None else shards.take(result, dims, grid)

    return split.shard_of(tensor).register_hook(run)


def of_the_shard(grid: Grid, function: Any, tensor: Any, /) -> Any:
    """`retain_grad` and `retains_grad`."""
    tensor = _origin(tensor)
    return as_it_is(grid, function, tensor.shard if _is_by_shard(tensor) else tensor)


def get_grad(grid: Grid, function: Any, tensor: Any, /) -> Any:
    if _is_by_shard(tensor := _origin(tensor)) and tensor.shard.retains_grad:
        return _like(tensor)(tensor.shard.grad)
    return as_it_is(grid, function, tensor)


def set_data(grid: Grid, function: Any, tensor: Any, value: Any, /) -> Any:
    if type(tensor) is not Split:
        if not isinstance(tensor, DTensor):
            value = shards.whole(value, grid)
        elif type(value) is Split:
            value = split.as_dtensor(value)
        tensor.data = value
        return None
    if value.shape != tensor.shape:
        raise NotImplementedError(
            f"`.data` of a split tensor of {list(tensor.shape)} is set to one of "
            f"{list(value.shape)}; use that tensor in its place"
        )
    shard = split.shard_of(tensor)
    with torch.no_grad():
        shard.data = shards.take(value, tensor.dims, grid).contiguous()
    views.become(tensor, split.wrap(shard, Layout(tensor.dims, tensor.shape, None), grid))
    return None


def deep_copy(grid: Grid, function: Any, tensor: Any, memo: Any, /) -> Any:
    if type(tensor) is not Split:
        return as_it_is(grid, function, tensor, memo)
    shard = copy.deepcopy(split.shard_of(tensor), memo)
    return split.wrap(shard, tensor.form, grid)


def refuse_pointer(grid: Grid, function: Any, tensor: Any, /) -> Any:
    if not isinstance(tensor, DTensor):
        return function(tensor)
    raise NotImplementedError(
        f"a kernel asks for the memory of a split model's tensor of {list(tensor.shape)}, of which "
        "this rank may hold only a part; use the layer's PyTorch code in place of kernels such as "
        "Liger's, or call the kernel through torch.library.custom_op, which gets whole tensors"
    )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _roots(grid: Grid, outputs: Any, grads: Any) -> tuple[list[Any], list[Any]]:
    """As plain tensors, so that torch's function does not come here again."""
    outputs = _as_list(outputs)
    grads = [None] * len(outputs) if grads is None else _as_list(grads)
    if len(grads) != len(outputs):
        raise RuntimeError(f"got {len(outputs)} tensors and {len(grads)} gradients; pass as many")
    for at, (output, grad) in enumerate(zip(outputs, grads, strict=True)):
        if type(output) is Split:
            dims = grid.unsplit if grad is None else output.dims
            with torch.enable_grad():
                outputs[at] = shards.take(output, dims, grid)
            grads[at] = None if grad is None else shards.take(grad, dims, grid)
        elif type(grad) is Split:
            is_plain = not isinstance(output, DTensor)
            grads[at] = shards.whole(grad, grid) if is_plain else split.as_dtensor(grad)
    return outputs, grads


def _target(tensor: Any) -> Any:
    if type(tensor) is not Split:
        return tensor
    with names.DisableTorchFunction():
        is_shard = _is_by_shard(tensor)
        return tensor.shard if is_shard else torch.autograd.graph.get_gradient_edge(tensor)


def _has_split(*values: Any) -> bool:
    return any([type(each) is Split for each in specs.tensors_in(values)])


def grad(grid: Grid, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not _has_split(args, kwargs):
        return function(*args, **kwargs)
    outputs, inputs = args[0], [_origin(each) for each in args[1]]
    outputs, kwargs["grad_outputs"] = _roots(grid, outputs, kwargs.get("grad_outputs"))
    results = function(outputs, [_target(each) for each in inputs], **kwargs)
    pairs = zip(inputs, results, strict=True)
    return tuple(_like(x)(result) if _is_by_shard(x) else result for x, result in pairs)


def backward(grid: Grid, function: Any, outputs: Any, /, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not _has_split(outputs, kwargs):
        return function(outputs, **kwargs)
    grads = kwargs.pop("gradient", kwargs.pop("grad_tensors", None))
    if kwargs.get("inputs") is not None:
        kwargs["inputs"] = [_target(_origin(each)) for each in _as_list(kwargs["inputs"])]
    return torch.autograd.backward(*_roots(grid, outputs, grads), **kwargs)
