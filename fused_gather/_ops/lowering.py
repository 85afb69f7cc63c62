"""Lowers each collective, below Dynamo, to one that starts and a `wait_tensor` that ends it.

An opaque op could be dropped, reordered or recomputed. Where the extension says that a call is one
plain collective, the graph gets torch's own between two local copies. Otherwise it gets our
`started` overload, which picks the transport when it runs. Either way the group sees the same call
as in eager mode, because ranks need not run the same graph, or any.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_gather._arguments import check_dim
from fused_gather._ops import graph
from fused_gather._ops.row import Call, Row
from fused_gather._torch import compiler, names


def register(row: Row) -> None:
    def rule(mode: Any, func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Tensor:
        # Other subclasses must unwrap themselves first.
        if not set(types) <= {Tensor, names.FakeTensor, names.FunctionalTensor}:
            return mode.__torch_dispatch__(func, types, args, kwargs)
        compiler.apply_patches()
        with mode:
            return _lower(Call(row, args))

    if row.started is not None and names.exists(names.FunctionalTensorMode):
        torch.library.register_torch_dispatch(row.op, names.FunctionalTensorMode, rule)


def _lower(call: Call) -> Tensor:
    row = call.row
    for name in row.dims:
        check_dim(call.input, getattr(call, name))
    if (result := row.lower_to_torch(call)) is not None:
        return result
    arguments = [getattr(call, name) for name in names.argument_names(row.started)[1:]]
    flat = graph.start_and_wait(call, row.started, call.input, *arguments)
    return graph.prefix(flat, row.fake(call).shape)
