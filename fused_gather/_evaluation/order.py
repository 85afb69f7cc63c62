"""The order of the joined rows or samples: by rank, or one from each rank in turn."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def show(interleave: Any) -> str:
    if not isinstance(interleave, bool):
        raise TypeError(f"interleave is {interleave!r}; pass True or False")
    return f"interleave={interleave}"


def _in_turn(counts: list[int]) -> np.ndarray:
    """For each place in the result, the index in rank order of what goes there."""
    return np.argsort(np.concatenate([np.arange(count) for count in counts]), kind="stable")


def interleave_rows(rows: Tensor, counts: list[int]) -> Tensor:
    indices = torch.from_numpy(_in_turn(counts)).to(rows.device, non_blocking=True)
    return rows.index_select(0, indices)


def join_lists(lists: list[list[Any]], interleave: bool) -> list[Any]:
    joined: list[Any] = []
    for each in lists:
        joined += each
    if not interleave:
        return joined
    return list(map(joined.__getitem__, _in_turn(list(map(len, lists))).tolist()))
