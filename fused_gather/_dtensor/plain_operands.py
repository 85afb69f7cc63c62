"""A plain tensor of symbolic size that meets a DTensor, as in `torch.where(mask, x, 0)`.

DTensor's C++ dispatcher asks it for a number of elements, which raises. A dispatch rule is the one
hook that runs earlier.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from fused_gather._dtensor import specs
from fused_gather._torch import names


def find_rule(original: Callable[..., Any], rules: Any, kind: type) -> Any:
    rule = original(rules, kind)
    if rule is None and kind is DTensor and names.TracingContext.try_get():
        return _replicate if DTensor._op_dispatcher._allow_implicit_replication else None
    return rule


def _replicate(kind: type, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    operands = args, kwargs or {}
    if not any(map(_is_plain_and_symbolic, names.pytree.tree_leaves(operands))):
        return NotImplemented
    mesh = specs.dtensors_in(operands)[0].device_mesh

    def wrap(tensor: Tensor) -> DTensor:
        spec = specs.make_spec(mesh, [Replicate()] * mesh.ndim, tensor)
        return DTensor(tensor.detach(), spec, requires_grad=False)

    wrapped = names.pytree.tree_map_only(_is_plain_and_symbolic, wrap, operands)
    result = op(*wrapped[0], **wrapped[1])
    return args[0] if args and result is wrapped[0][0] else result


def _is_plain_and_symbolic(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and not isinstance(value, DTensor)
    return is_plain and value._has_symbolic_sizes_strides
