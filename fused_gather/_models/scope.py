"""The scope of a split model: what becomes of each call that meets a split tensor.

A rule of the table may take it. DTensor runs what can keep the split, such as views and pointwise
ops. Any other function runs on whole tensors, which is right whatever it does.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import functions, specs
from fused_gather._dtensor.scope import COMPUTE_NOTHING, Scope, is_write, map_tensors
from fused_gather._models import attention, copies, gradients, layers, losses, rows, shards
from fused_gather._torch import names

Rules = dict[str, Callable[..., Any]]
ATTENTION = "scaled_dot_product_attention"
RULES: Rules = {
    ATTENTION: attention.attend,
    "linear": layers.linear,
    "embedding": layers.embedding,
    "matmul": layers.matmul,
    "cross_entropy": losses.cross_entropy,
    **dict.fromkeys(("gather", "scatter"), losses.check_index),
    **dict.fromkeys(("cat", "concat", "concatenate"), layers.cat),
}
# These two sets return copies in place of views, so only the models that need them get them.
JOINT_SEQUENCES: Rules = {
    **dict.fromkeys(("cat", "concat", "concatenate"), rows.cat),
    **dict.fromkeys(("split", "split_with_sizes"), rows.split),
    **dict.fromkeys(("__getitem__", "getitem"), rows.take_slice),
}
TOKENS: Rules = dict.fromkeys(("view", "reshape"), rows.reshape)

# Beside views and pointwise ops. DTensor gathers for these only if they work along the split dim.
_KEEP_SPLITS = {
    *("sum", "mean", "max", "min", "amax", "amin", "argmax", "topk", "sort", "argsort", "gather"),
    *("softmax", "log_softmax", "layer_norm", "rms_norm", "normalize", "dropout", "stack"),
    *("scatter", "repeat", "repeat_interleave", "masked_fill", "where", "type_as", "softplus"),
    *("multiply", "divide", "subtract", "and", "or", "xor", "invert", "truediv", "float"),
}
_DESCRIBE = {
    *("size", "dim", "ndimension", "numel", "nelement", "len", "element_size", "get_device"),
    *("stride", "storage_offset", "dim_order", "retain_grad", "result_type", "has_names"),
}
# These are about a weight itself, and give it no gradient.
_OF_THE_OBJECT = {
    *("register_hook", "register_post_accumulate_grad_hook", "detach", "requires_grad_", "grad"),
    *("backward", "to_local", "__deepcopy__", "__reduce_ex__", "__repr__", "__get__", "__set__"),
}
_READ_VALUES = {"tolist", "numpy", "item", "__bool__", "__int__", "__float__", "__rmatmul__"}


@functools.cache
def _find_kind(name: str) -> str:
    bare = name.strip("_")
    if name in COMPUTE_NOTHING or bare in _DESCRIBE or bare.startswith("is_") or is_write(name):
        return "as it is"
    if name in _READ_VALUES or bare == "matmul":
        return "whole"
    packet = getattr(torch.ops.aten, bare, None)
    overloads = [getattr(packet, x) for x in packet.overloads()] if hasattr(packet, "op") else []  # type: ignore[union-attr]
    if bare == "getitem" or any(op.is_view for op in overloads):
        return "view"
    is_pointwise = any(torch.Tag.pointwise in op.tags for op in overloads)
    is_like = bare.startswith("new_") or bare.endswith("_like")
    is_alias = not overloads and hasattr(Tensor, name)  # an operator, a cast or a hook
    return "split" if is_pointwise or is_like or is_alias or bare in _KEEP_SPLITS else "whole"


@torch.compiler.assume_constant_result
def _kind_of(name: str) -> str:
    return _find_kind(name)


@torch.compiler.assume_constant_result
def _may_write(function: Any) -> bool:
    """For one of torch.ops, whose name need not say so."""
    if hasattr(function, "overloads"):
        function = getattr(function, function.overloads()[0])
    return hasattr(function, "_schema") and len(names.written_arguments(function)) > 0


class ModelScope(Scope):
    def __init__(self, mesh: DeviceMesh, rules: Rules, splits_weights: bool) -> None:
        super().__init__(mesh)
        self.rules, self.splits_weights = rules, splits_weights

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
            name = name if name in gradients.EXACT else "__get__"
        if name in _OF_THE_OBJECT or name in _DESCRIBE or not torch.is_grad_enabled():
            return super().__torch_function__(function, types, args, kwargs)
        tensors = specs.tensors_in([*args, *kwargs.values()])
        if not any([gradients.is_replica(each, self.mesh) for each in tensors]):
            return super().__torch_function__(function, types, args, kwargs)
        if name in gradients.EXACT and (len(tensors) == 1 or name in COMPUTE_NOTHING):
            result = super().__torch_function__(function, types, args, kwargs)
            if result is not tensors[0] and gradients.is_replica(tensors[0], self.mesh):
                gradients.mark(result)
            return result
        if not any([_is_split(each) for each in tensors]):
            kept = 1 if is_write(name) else 0
            args = (*args[:kept], *gradients.equalized(args[kept:], self.mesh, name))
            kwargs = gradients.equalized(kwargs, self.mesh, name)
        return super().__torch_function__(function, types, args, kwargs)

    def adapt(self, node: Any) -> None:
        super().adapt(node)
        if functions.is_models_own(node):
            gradients.equalize_in(node, self.mesh)

    def takes(self, function: Any, args: Any, kwargs: Any) -> bool:
        if self.splits_weights and getattr(function, "__name__", "") == ATTENTION:
            return True
        return super().takes(function, args, kwargs)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        kind = "as it is" if "out" in kwargs or kwargs.get("inplace") else _kind_of(name)
        if kind == "as it is":
            if (is_write(name) or kwargs.get("inplace")) and args and isinstance(args[0], DTensor):
                layers.forget_products(args[0])
                copies.check_write(name, args[0])
            elif isinstance(kwargs.get("out"), DTensor):
                copies.check_write(name, kwargs["out"])
            return super().call(function, args, kwargs)
        if name in self.rules:
            result = self.rules[name](self.mesh, *args, **kwargs)
            if result is not NotImplemented:
                if kind == "view":
                    copies.note(args[0], result)
                return result

        is_split = any([_is_split(x) for x in specs.tensors_in([*args, *kwargs.values()])])
        if name.strip("_") == "getitem" and specs.tensors_in([args[1]]):
            kind = "whole"
        if kind == "whole" and is_split and _may_write(function):
            raise NotImplementedError(
                f"{name} writes to an argument, and would get a gathered copy of a split tensor; "
                "use an op that returns a new tensor"
            )
        if kind == "whole" and is_split:
            args, kwargs = [gradients.equalized(each, self.mesh, name) for each in (args, kwargs)]
        if kind != "view":  # a view stays a DTensor, so that a write to it reaches its base
            convert = shards.whole if kind == "whole" else _whole_unless_sharded
            args = map_tensors(convert, args)
            kwargs = {key: map_tensors(convert, value) for key, value in kwargs.items()}
        if specs.dtensors_in(args, kwargs):
            result = super().call(function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        tensors = specs.tensors_in([result])
        is_gathered = kind == "whole" or (tensors and not any([_is_split(x) for x in tensors]))
        if is_split and is_gathered and not _needs_no_log(name.strip("_"), args):
            shards.log_gather(name)
        return result


def _is_split(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and not tensor.placements[0].is_replicate()


def _whole_unless_sharded(tensor: Tensor) -> Tensor:
    return shards.whole(tensor) if shards.dim_of(tensor) is None else tensor


def _needs_no_log(name: str, args: Any) -> bool:
    """A head that reads the first or the last positions mixes none."""
    if name != "getitem":
        return name.startswith("new_")
    index = args[1] if isinstance(args[1], tuple) else (args[1],)
    starts = [each.start if isinstance(each, slice) else each for each in index]
    return any([type(x) is int and x == 0 for x in index]) or any(
        [type(x) is int and x < 0 for x in starts]
    )
