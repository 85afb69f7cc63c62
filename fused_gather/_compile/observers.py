"""Shows our collectives to torch's tools under torch's own names.

They cannot simply be decomposed there: a rank that is being observed would then pick another
transport than its peers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.library import register_torch_dispatch
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes

import fused_gather._library  # noqa: F401  (defines the ops)
from fused_gather import _groups
from fused_gather._checks import refuse_dtensor

ops = torch.ops.fused_gather
c10d = torch.ops._c10d_functional


def _as_torch_call(func: Any, args: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
    """Torch's op, and its arguments after the tensor."""
    group = (_groups.size_of(args[-1]), args[-1])
    if "reduce_scatter" in func.name():
        return c10d.reduce_scatter_tensor.default, (args[4], *group)
    return c10d.all_gather_into_tensor.default, group


def _count(mode: Any, func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
    result = func(*args, **kwargs)
    op, rest = _as_torch_call(func, args)
    # The mode counts what it runs, so let it run torch's op on a tensor without data.
    with _disable_current_modes():
        mode.__torch_dispatch__(op, (), (torch.empty(0, device="meta"), *rest))
    return result


def _ask_policy(mode: Any, func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
    policy = getattr(mode, "policy_fn", None)
    if policy is None:  # newer versions of torch ask only in the forward pass
        return mode.__torch_dispatch__(func, types, args, kwargs)
    op, rest = _as_torch_call(func, args)
    mode.policy_fn = lambda context, *_: policy(context, op, args[0], *rest)
    try:
        return mode.__torch_dispatch__(func, types, args, kwargs)
    finally:
        mode.policy_fn = policy


def _refuse(cls: type, func: Any, types: Sequence[type], args: Any, kwargs: Any) -> None:
    refuse_dtensor(args[0])


for _name in (
    "gather_unpad",
    "_all_gather",
    "_all_gather_flat",
    "_reduce_scatter",
    "_reduce_scatter_flat",
):
    _op = getattr(ops, _name).default
    register_torch_dispatch(_op, CommDebugMode, _count)
    register_torch_dispatch(_op, checkpoint._CachingTorchDispatchMode, _ask_policy)
    register_torch_dispatch(_op, checkpoint._CachedTorchDispatchMode, _ask_policy)
register_torch_dispatch(ops.gather_unpad.default, DTensor, _refuse)
