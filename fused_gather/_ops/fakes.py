"""Each op's result without its data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_gather._arguments import check_dim
from fused_gather._ops.row import Call, Row, ops


def register(row: Row, on_call: Callable[[Call], None]) -> None:
    def fake(*values: Any) -> Tensor:
        call = Call(row, values)
        for name in row.dims:
            check_dim(call.input, getattr(call, name))
        on_call(call)
        return row.fake(call)

    torch.library.register_fake(row.op.name(), fake)


# It takes no tensor, and so has no row.
@torch.library.register_fake(ops._check_shard.default.name())
def _(shape: list[int], dim: int, size: int, device: torch.device, group_name: str) -> Tensor:
    return torch.empty(0, device=device)


torch.fx.node.has_side_effect(ops._check_shard.default)
