"""What the table says of one op, and one call of it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import fused_gather._native  # noqa: F401  (defines the ops)
from fused_gather._torch import names

ops = torch.ops.fused_gather


class Call:
    """An op's arguments, as attributes named as in its schema. Its tensor is always `input`."""

    input: Any
    input_shape: Sequence[Any]

    def __init__(self, row: "Row", values: Sequence[Any]) -> None:
        vars(self).update(row.implied)
        vars(self).update(zip(row.argument_names, values, strict=True))
        self.row = row
        self.input_shape = self.input.shape

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the op has no argument {name!r}")

    def arguments(self, **changes: Any) -> list[Any]:
        """In the schema's order. A change to an argument that the op lacks is left out."""
        return [changes.get(name, vars(self)[name]) for name in self.row.argument_names]


@dataclass(frozen=True, eq=False)
class Row:
    op: Any
    # A tensor like the result.
    fake: Callable[[Call], Tensor]
    # The arguments that are dims of the input.
    dims: tuple[str, ...] = ()
    # Arguments that this op lacks and that the functions below read.
    implied: Mapping[str, Any] = field(default_factory=dict)
    # The input's gradient, from the result's. An op that has one is linear.
    adjoint: Callable[[Call, Tensor], Tensor] | None = None
    # Why this call has no derivative after all, or nothing.
    why_not_linear: Callable[[Call], str] = lambda _: ""
    # Under vmap, whether the result has the batch dim.
    result_is_batched: bool = True
    # For a collective: torch's op that tools should see, and its arguments after the tensor.
    stands_for: Callable[[Call], tuple[Any, tuple[Any, ...]]] | None = None
    # The overload that starts the collective in a compiled graph, for a wait_tensor to end.
    started: Any = None
    # Whether this op is such an overload.
    is_started: bool = False

    @functools.cached_property
    def argument_names(self) -> tuple[str, ...]:
        return ("input", *names.argument_names(self.op)[1:])
