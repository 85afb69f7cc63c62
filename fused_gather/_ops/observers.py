"""Shows our collectives to torch's tools under torch's own names.

They cannot simply be decomposed there: a rank that is being observed would then pick another
transport than its peers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.library import register_torch_dispatch

from fused_gather._arguments import check_tensor
from fused_gather._ops.row import Call, Row
from fused_gather._torch import names


def register(row: Row) -> None:
    if (stands_for := row.stands_for) is None:
        return

    def count(mode: Any, func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        op, rest = stands_for(Call(row, args))
        # The mode counts what it runs, so let it run torch's op on a tensor without data.
        with names.disable_current_modes():
            mode.__torch_dispatch__(op, (), (torch.empty(0, device="meta"), *rest))
        return result

    def ask_policy(mode: Any, func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
        policy = getattr(mode, "policy_fn", None)
        if policy is None:  # newer versions of torch ask only in the forward pass
            return mode.__torch_dispatch__(func, types, args, kwargs)
        call = Call(row, args)
        op, rest = stands_for(call)
        mode.policy_fn = lambda context, *_: policy(context, op, call.input, *rest)
        try:
            return mode.__torch_dispatch__(func, types, args, kwargs)
        finally:
            mode.policy_fn = policy

    def refuse(cls: type, func: Any, types: Sequence[type], args: Any, kwargs: Any) -> None:
        check_tensor(Call(row, args).input)

    for observer, rule in [
        (names.CommDebugMode, count),
        (names.CachingMode, ask_policy),
        (names.CachedMode, ask_policy),
        (DTensor, refuse),
    ]:
        if names.exists(observer):
            register_torch_dispatch(row.op, observer, rule)
