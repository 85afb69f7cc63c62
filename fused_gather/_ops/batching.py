"""Under vmap, a whole batch is one call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_gather._arguments import check_dim
from fused_gather._ops.row import Call, Row


def register(row: Row) -> None:
    def rule(_: Any, in_dims: Sequence[Any], *values: Any) -> tuple[Tensor, int | None]:
        call = Call(row, values)
        batch = call.input.movedim(in_dims[0], 0)
        example = torch.empty(batch.shape[1:], device="meta")
        dims = {name: getattr(call, name) for name in row.dims}
        for dim in dims.values():
            check_dim(example, dim)
        shifted = {name: dim % example.dim() + 1 for name, dim in dims.items()}
        result = row.op(*call.arguments(input=batch, async_op=False, **shifted))
        return result, 0 if row.result_is_batched else None

    if row.dims:
        torch.library.register_vmap(row.op, rule)
