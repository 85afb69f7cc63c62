"""Transformers builds a mask from a few known functions. Here those give each query's span of keys.

A span is a pair of tensors on the host, as [batch, queries]: the first key and one past the last.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_gather._dtensor import fallback
from fused_gather._models import scope
from fused_gather._models.engine.masks import Described
from fused_gather._torch import names

# A shorter mask is small, and one call of the kernel is then faster than several.
_SHORTEST = 4096
_CHECKED_ROWS = 32
_FAR = 2**40
Span = tuple[Tensor, Tensor]


class _Unknown(Exception):
    pass


def describe(original: Callable[..., Any], *args: Any, **given: Any) -> Any:
    """In place of `sdpa_mask`. Compiled code gets the mask itself."""
    grid = None if torch.compiler.is_compiling() else scope.active_grid()
    if grid is None or args or grid.uses_dtensor() or given.get("q_length", 0) < _SHORTEST:
        return original(*args, **given)
    size, offsets = given["q_length"], (given.get("q_offset", 0), given.get("kv_offset", 0))
    is_square = given["kv_length"] == size and all(type(x) is int and x == 0 for x in offsets)
    if not is_square or _needs_none(given) or grid.scope.has_compiled_parts():
        return original(**given)
    with names.DisableTorchFunction():
        try:
            return _described(original, given)
        except _Unknown as error:
            fallback.say_once(
                f"builds a mask of length by length, since it cannot describe {error}"
            )
    return original(**given)


def _needs_none(given: dict[str, Any]) -> bool:
    """Transformers then builds nothing, and reads no value."""
    name = getattr(given["mask_function"], "__name__", "").removesuffix("_mask_function")
    is_plain = name in ("causal", "bidirectional") and given.get("attention_mask") is None
    return is_plain and bool(given.get(f"allow_is_{name}_skip"))


def _described(original: Callable[..., Any], given: dict[str, Any]) -> Any:
    batch, size, function = given["batch_size"], given["q_length"], given["mask_function"]
    places = torch.arange(size, device="cpu").expand(batch, -1)
    first, last = (each.clamp(0, size) for each in _span_of(function, places))
    _check(function, first, last, given["device"])
    kept = given.get("attention_mask")
    if kept is not None:
        if kept.shape != (batch, size):
            raise _Unknown(f"a padding mask of {list(kept.shape)}")
        on_host = kept.cpu()
        start = on_host.int().argmax(1, keepdim=True)
        end = size - on_host.flip(1).int().argmax(1, keepdim=True)
        first, last = first.maximum(start), last.minimum(end)
        has_holes = (on_host.sum(1, keepdim=True) != end - start).any()
        kept = kept.clone()[:, None, None] if has_holes else None
    if kept is None and not first.any():  # as transformers would find out
        if given.get("allow_is_causal_skip", True) and torch.equal(last, places + 1):
            return None
        if given.get("allow_is_bidirectional_skip") and (last == size).all():
            return None
    always = given | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    bounds = torch.stack([first, last.maximum(first)], 1)
    return Described.of(bounds, kept, given["device"], functools.partial(original, **always))


def _check(function: Any, first: Tensor, last: Tensor, device: Any) -> None:
    """On a few rows, in case a function of that name has come to mean something else."""
    batch, size = first.shape
    rows = torch.linspace(0, size - 1, _CHECKED_ROWS, device="cpu").long()
    keys, zero = torch.arange(size, device=device), torch.zeros((), dtype=torch.long, device=device)
    batches = torch.arange(batch, device=device)[:, None, None]
    start, end = (each[:, rows, None].to(device) for each in (first, last))
    is_seen = function(batches, zero, rows.to(device)[:, None], keys)
    if (is_seen != ((keys >= start) & (keys < end))).any():
        raise _Unknown(function.__qualname__)


def _span_of(function: Any, places: Tensor, is_remapped: bool = False) -> Span:
    name = getattr(function, "__qualname__", repr(function)).partition(".")[0]
    if getattr(function, "__module__", "") != "transformers.masking_utils":
        raise _Unknown(name)
    held = inspect.getclosurevars(function).nonlocals
    if name in ("and_masks", "or_masks"):
        parts = [_span_of(each, places, is_remapped) for each in held["mask_functions"]]
        return functools.reduce(_common if name == "and_masks" else _joined, parts)
    if name == "causal_mask_function":
        return torch.full_like(places, -_FAR), places + 1
    if name == "bidirectional_mask_function":
        return torch.full_like(places, -_FAR), torch.full_like(places, _FAR)
    if name == "sliding_window_overlay":
        return places - held["sliding_window"] + 1, torch.full_like(places, _FAR)
    if name == "sliding_window_bidirectional_overlay":
        return places - held["sliding_window"], places + held["sliding_window"] + 1
    if name == "chunked_overlay":
        first = places - (places - held["left_padding"].cpu()[:, None]) % held["chunk_size"]
        return first, first + held["chunk_size"]
    if is_remapped:  # the rest read tensors by a position
        raise _Unknown(name)
    if name == "packed_sequence_mask_function":
        return _runs(held["packed_sequence_mask"].cpu(), name)
    if name == "blockwise_overlay":
        numbers = held["block_sequence_ids"].cpu()[:, : places.size(1)]
        first, last = _runs(numbers, name)
        return first, torch.where(numbers >= 0, last, first)
    if name == "remap_positions_for_packed_sequence":
        # Right within each document, to which transformers then limits it.
        positions = held["position_ids"].cpu()
        first, last = _span_of(held["mask_function"], positions, True)
        return first + places - positions, last + places - positions
    raise _Unknown(name)


def _common(one: Span, other: Span) -> Span:
    return one[0].maximum(other[0]), one[1].minimum(other[1])


def _joined(one: Span, other: Span) -> Span:
    has_one, has_other = one[1] > one[0], other[1] > other[0]
    first, last = _common(one, other)
    if (has_one & has_other & (first > last)).any():
        raise _Unknown("two spans of keys with a gap")
    both = one[0].minimum(other[0]), one[1].maximum(other[1])
    first, last = (
        torch.where(has_other, torch.where(has_one, x, z), y)
        for x, y, z in zip(both, one, other, strict=True)
    )
    return first, last


def _runs(numbers: Tensor, name: str) -> Span:
    """Of equal numbers, each of which must have only one run unless it is negative."""
    is_start = torch.ones_like(numbers, dtype=torch.bool)
    is_start[:, 1:] = numbers[:, 1:] != numbers[:, :-1]
    for row, starts in zip(numbers, is_start & (numbers >= 0), strict=True):
        if len(row[starts].unique()) != starts.sum():
            raise _Unknown(name)
    runs = is_start.cumsum(1)
    return torch.searchsorted(runs, runs), torch.searchsorted(runs, runs, right=True)
