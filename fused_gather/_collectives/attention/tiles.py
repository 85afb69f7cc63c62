"""Which keys each query sees, and the calls of a kernel that this takes. The host plans them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The queries of a tile that needs a mask. A document of an eighth of that gets a call of its own.
_ROWS_ON_CPU, _ROWS_ON_GPU = 256, 1024
HIDDEN = -2


class Limits(NamedTuple):
    window: int | None = None
    # On the host, as [batch, 2, queries]: each query's first key, and one past its last. Three more
    # rows limit it to a span within that, and to the keys that have a given label.
    bounds: Tensor | None = None
    # On the host, as [batch, keys]. No query sees a key whose label is HIDDEN.
    labels: Tensor | None = None
    # As under a mask that adds a large negative number: a query that sees no key weighs all alike.
    is_additive: bool = False
    # Scores pass through `cap * tanh(score / cap)`.
    cap: float | None = None
    # As [1, heads, 1, 1]: the score of one more key, whose value is zero.
    sinks: Tensor | None = None


class Tile(NamedTuple):
    batch: slice
    queries: slice
    keys: slice
    # Its queries' bounds and its keys' labels, if it needs a mask.
    bounds: Tensor | None = None
    labels: Tensor | None = None
    # Where it needs none and is causal: the first query's place among the keys.
    start: int | None = None
    is_uniform: bool = False


def mask_of(bounds: Tensor, labels: Tensor | None, keys: Tensor) -> Tensor:
    """Whether each query sees the keys at these positions."""
    first, last, *inner = bounds.to(keys.device, non_blocking=True)[..., None].unbind(-3)
    is_seen = (keys >= first) & (keys < last)
    if labels is None:
        return is_seen
    labels = labels.to(keys.device, non_blocking=True)[..., None, :]
    if inner:
        is_seen = is_seen & ((keys >= inner[0]) & (keys < inner[1]) | (labels == inner[2]))
    return is_seen & (labels != HIDDEN)


def plan(
    query: Tensor, key: Tensor, has_mask: bool, start: int, is_causal: bool, limits: Limits
) -> Iterator[Tile]:
    """`start` is the first query's position. A later tile takes the place of an earlier one."""
    if query.numel() == 0 or key.numel() == 0:
        return
    most, count = _ROWS_ON_GPU if query.is_cuda else _ROWS_ON_CPU, key.size(2)
    places = torch.arange(start, start + query.size(2), device="cpu")
    rows = [None] if limits.bounds is None else list(limits.bounds)
    for index, given in enumerate(rows):
        batch = slice(None) if len(rows) == 1 else slice(index, index + 1)
        bounds = _bounds(places, count, given, is_causal, limits.window)
        labels = None if limits.labels is None else limits.labels[index]
        labels = labels if labels is not None and _needs_labels(bounds, labels) else None
        is_plain = not has_mask and labels is None and limits.cap is None
        runs, done = _plain_runs(places, bounds[0], bounds[1], most // 8) if is_plain else [], 0
        for begin, end, is_triangle in [*runs, (len(places), len(places), False)]:
            for at in range(done, begin, most):
                queries = slice(at, min(at + most, begin))
                if keys := _keys_of(bounds[:, queries]):
                    own = None if labels is None else labels[keys]
                    yield Tile(batch, queries, keys, bounds[:, queries], own)
            if keys := _keys_of(bounds[:, begin:end]):
                offset = start + begin - keys.start if is_triangle else None
                yield Tile(batch, slice(begin, end), keys, start=offset)
            done = end
        if limits.is_additive and limits.sinks is None:
            for begin, end in _blind_runs(bounds, labels):
                for at in range(begin, end, most):
                    queries = slice(at, min(at + most, end))
                    yield Tile(batch, queries, slice(0, count), is_uniform=True)


def _bounds(
    places: Tensor, num_keys: int, given: Tensor | None, is_causal: bool, window: int | None
) -> Tensor:
    first, last, inner = torch.zeros_like(places), torch.full_like(places, num_keys), []
    if given is not None:
        first, last, *inner = given[:, places]
    if window is not None:
        first, last = first.maximum(places - window + 1), last.minimum(places + window)
    return torch.stack([first, last.minimum(places + 1) if is_causal else last, *inner])


def _needs_labels(bounds: Tensor, labels: Tensor) -> bool:
    if len(bounds) > 2 and ((bounds[2] > bounds[0]) | (bounds[3] < bounds[1])).any():
        return True
    return bool((labels[_keys_of(bounds) or slice(0)] == HIDDEN).any())


def _keys_of(bounds: Tensor) -> slice | None:
    first, last = bounds[:2, bounds[1] > bounds[0]]
    return slice(int(first.min()), int(last.max())) if len(first) else None


def _plain_runs(places: Tensor, first: Tensor, last: Tensor, fewest: int) -> list[Any]:
    """Long runs of queries that all start at one key, and end at one key or each at its own."""
    is_diagonal = (last == places + 1) & (last != last.roll(1)) & (last > first)
    ends = torch.where(is_diagonal, -1, last)
    is_start = (first != first.roll(1)) | (ends != ends.roll(1))
    is_start[0] = True
    begins = is_start.nonzero()[:, 0]
    stops = torch.cat([begins[1:], begins.new_full([1], len(places))])
    return torch.stack([begins, stops, is_diagonal[begins]], 1)[stops - begins >= fewest].tolist()


def _blind_runs(bounds: Tensor, labels: Tensor | None) -> list[Any]:
    """Of queries that see no key."""
    first, last = bounds[:2]
    if labels is not None:
        first, last = torch.cat([first.new_zeros(1), (labels != HIDDEN).cumsum(0)])[bounds[:2]]
    ends = torch.nn.functional.pad(last <= first, (1, 1)).diff().nonzero()
    return ends.view(-1, 2).tolist()
