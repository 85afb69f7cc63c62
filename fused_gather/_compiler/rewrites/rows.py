"""Graph nodes seen as matrices, and the matmuls that treat their rows alike.

A collective's buffer is such a matrix: a tensor's rows in another order, and rows of zeros.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fused_gather._torch import names

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
_VIEWS = aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.alias.default


def value(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def width(node: fx.Node) -> Any:
    return value(node).size(-1)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    return dict(zip(names.argument_names(node.target), node.args, strict=True))


def readers(node: fx.Node) -> list[fx.Node]:
    """Its users, but for those that read only a size."""
    return [user for user in node.users if isinstance(value(user), Tensor | None | tuple | list)]


def is_forward(node: fx.Node) -> bool:
    """In a joint graph."""
    return node.meta.get("partitioner_tag") == "is_forward"


def keeps_rows(node: fx.Node) -> bool:
    """Whether this is a view with the same rows as its input."""
    return (
        node.target in _VIEWS
        and min(value(node).dim(), value(node.args[0]).dim()) > 0
        and names.statically_known_true(width(node) == width(node.all_input_nodes[0]))
    )


def beneath_views(node: fx.Node) -> fx.Node:
    while keeps_rows(node):
        node = node.all_input_nodes[0]
    return node


def is_transpose(node: Any) -> bool:
    return node.target is aten.permute.default and list(node.args[1]) == [1, 0]


def is_sum(node: fx.Node) -> bool:
    return node.target is aten.add.Tensor and all(
        isinstance(term := value(each), Tensor)
        and names.statically_known_true(term.numel() == value(node).numel())
        and names.statically_known_true(width(each) == width(node))  # type: ignore[arg-type]
        for each in node.args
    )


def left_operand(node: fx.Node) -> Any:
    """That of a matmul which treats its rows alike, or None."""
    if node.target is aten.mm.default:
        return node.args[0]
    if node.target is aten.addmm.default and value(node.args[0]).dim() == 1 and not node.kwargs:
        return node.args[1]
    return None


def uses(node: fx.Node, transposed: bool = False) -> Iterator[tuple[fx.Node, fx.Node, bool]]:
    """Each user of the node's rows, what it reads, and whether that is their transpose."""
    for user in readers(node):
        if is_transpose(user):
            yield from uses(user, not transposed)
        elif user.target is CAST or (not transposed and keeps_rows(user)):
            yield from uses(user, transposed)
        else:
            yield user, node, transposed


def is_product(user: fx.Node, read: fx.Node, transposed: bool) -> bool:
    return not transposed and left_operand(user) is read and user.args.count(read) == 1


def summed_with(user: fx.Node, read: fx.Node, transposed: bool) -> Any:
    """For `rows.T @ other` or `other.T @ rows`, as in a weight's gradient, the other matrix."""
    if user.target is not aten.mm.default or user.args[not transposed] is not read:
        return None
    other: Any = user.args[transposed]
    if transposed:
        return other
    return other.args[0] if is_transpose(other) else None


def sums_rows(user: Any, transposed: bool) -> bool:
    """As the gradient of a bias does."""
    is_reduction = user.target is aten.sum.dim_IntList and not transposed
    return is_reduction and value(user.args[0]).dim() == 2 and user.args[1] == [0]
