"""What `attention` asks of its arguments, before anything is sent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_gather import _arguments, _groups
from fused_gather._chunk import shard_extent
from fused_gather._collectives.attention.documents import on_host
from fused_gather._collectives.attention.tiles import Limits
from fused_gather._torch import names


def cast_operands(*operands: Any) -> list[Any]:
    """The query, the key, the value and the mask, as autocast would pass them to the kernel."""
    given = list(operands[: 3 if operands[3] is None else 4])
    for each in given:
        _arguments.check_tensor(each)
    query, key, value, *mask = _arguments.autocast(given)
    are_alike = [x.dtype == query.dtype and x.device == query.device for x in (key, value)]
    if not (query.is_floating_point() and all(are_alike)):
        raise ValueError(
            f"query, key and value are {_kind(query)}, {_kind(key)} and {_kind(value)}; convert "
            "them to one floating-point dtype and one device"
        )
    for each in mask:
        if (
            each.dtype not in (torch.bool, torch.float32, query.dtype)
            or each.device != query.device
        ):
            raise ValueError(
                f"attn_mask is {_kind(each)}, but query is {_kind(query)}; pass one of that dtype, "
                "float32 or bool, on that device"
            )
    return [query, key, value, mask[0] if mask else None]


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype} on {tensor.device}"


def check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    remedy = ""
    if not query.dim() == key.dim() == value.dim() == 4:
        remedy = "pass each as [batch, heads, positions, d]"
    elif key.shape[:3] != value.shape[:3]:
        remedy = "key and value may differ only in their last dim"
    elif query.size(0) != key.size(0) or query.size(3) != key.size(3):
        remedy = "query and key must have the same batch and d, in [batch, heads, positions, d]"
    elif query.size(1) == 0 or key.size(1) == 0 or query.size(1) % key.size(1) != 0:
        remedy = "in [batch, heads, positions, d], key's heads must divide query's"
    if remedy:
        raise ValueError(
            f"query, key and value are {list(query.shape)}, {list(key.shape)} and "
            f"{list(value.shape)}; {remedy}"
        )


def check_options(
    mask: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None, attend: Any
) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; pass a probability, from 0 to 1")
    if attend is None:
        return
    if not callable(attend):
        raise TypeError(f"attend is {attend!r}; pass a function of a query, a key and a value")
    if mask is not None or dropout_p > 0 or is_causal or scale is not None:
        raise ValueError(
            "attend takes the place of torch's kernel, so attn_mask, dropout_p, is_causal and "
            "scale would do nothing; apply them within attend"
        )


def limits(
    window: Any, documents: Any, query: Tensor, sizes: list[int], key_sizes: list[int], attend: Any
) -> Limits | None:
    if window is None and documents is None:
        return None
    if attend is not None:
        raise ValueError(
            "attend takes the place of torch's kernel, so window and documents would do nothing; "
            "apply them within attend"
        )
    if window is not None and (window := _arguments.as_length("window", window)) < 1:
        raise ValueError(f"window is {window}; pass 1 or more, or None for no limit")
    if documents is None:
        return Limits(window, None)
    _arguments.check_tensor(documents)
    shape = [query.size(0), sum(sizes)]
    is_whole = documents.dim() == 2 and documents.size(1) == shape[1] == sum(key_sizes)
    is_whole = is_whole and (documents.size(0) == shape[0] or documents.size(0) == 1)
    if documents.is_floating_point() or documents.is_complex() or not is_whole:
        raise ValueError(
            f"documents is {documents.dtype}{list(documents.shape)}, for {shape[1]} queries and "
            f"{sum(key_sizes)} keys; pass integers as {shape} on every rank, and as many keys"
        )
    return Limits(window, on_host(documents))


def lengths(
    name: str, size: int | Sequence[int], tensor_name: str, tensor: Tensor, group_name: str
) -> list[int]:
    """Each rank's."""
    rank, num_ranks = _groups.place_in(group_name)
    if isinstance(size, Sequence | Tensor):
        sizes = _arguments.as_sizes(name, size)
        is_valid = len(sizes) == num_ranks and all([each >= 0 for each in sizes])
    else:
        size = _arguments.as_length(name, size)
        sizes = [shard_extent(size, num_ranks, each)[0] for each in range(num_ranks)]
        is_valid = size >= 0
    if not is_valid:
        raise ValueError(
            f"{name} is {size}; pass the whole length, or one length for each of the {num_ranks} "
            "ranks, and none below 0"
        )
    if tensor.size(2) != sizes[rank]:
        raise ValueError(
            f"{tensor_name} is {list(tensor.shape)}, but rank {rank} has {sizes[rank]} of the "
            f"positions {sizes}; pass [batch, heads, positions, d], and as {name} the whole length "
            "of torch.chunk's pieces or a list of each rank's"
        )
    return sizes


def check_result(result: Any, query: Tensor, value: Tensor) -> None:
    _arguments.check_tensor(result)
    shape = [*query.shape[:3], value.size(3)]
    if list(result.shape) != shape or result.dtype != query.dtype:
        raise ValueError(
            f"attend returned {result.dtype}{list(result.shape)}; return {query.dtype}{shape}, as "
            "[batch, heads, positions, d]"
        )


def fix_heads(query: Tensor, key: Tensor, value: Tensor) -> list[int]:
    """Their numbers decide which ranks talk, so a graph serves one shape of heads."""
    lengths = [query.size(1), key.size(1), key.size(3), value.size(3)]
    if torch.compiler.is_compiling():
        lengths = [names.guard_scalar(each) for each in lengths]
    return lengths[:2]
