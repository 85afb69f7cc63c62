"""Lets a backward pass run a collective that none of its inputs on this rank needs.

`autograd.grad` and `backward(inputs=...)` run only the nodes that lead to their inputs. Such a node
has an anchor, an empty tensor that is added to the inputs of any pass that reaches the node.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

# Each has its `anchor`.
nodes: weakref.WeakSet[Any] = weakref.WeakSet()


def _anchors_below(outputs: Any) -> list[Tensor]:
    pending = [each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return [node.anchor for node in nodes if node in seen]


def add_to_inputs(original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch has no hook for the start of a pass. One that reaches no anchor runs as it did."""
    inputs = args[3] if len(args) > 3 else None
    if not (inputs and nodes and (anchors := _anchors_below(outputs))):
        return original(outputs, *args, **kwargs)
    results = original(outputs, *args[:3], (*inputs, *anchors), *args[4:], **kwargs)
    return results and results[: len(inputs)]
