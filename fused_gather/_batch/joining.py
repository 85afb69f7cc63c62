"""From all ranks' descriptions to the result's shapes. Every rank gets the same answer or error."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from fused_gather._batch.descriptions import Description
from fused_gather._batch.structure import leaf_paths, outline

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Joined(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    # Of each rank's rows.
    shapes: list[list[int]]
    is_cuda: bool
    requires_grad: bool


class _Unlike(Exception):
    """Takes the remedy."""


def join(everyone: list[Description], pad_value: Any) -> tuple[str | None, list[Joined | None]]:
    """The batches' structure, and each leaf. None stands for what no rank has."""
    _check_calls(everyone)
    texts = [each.structure for each in everyone if each.structure is not None]
    if not texts:
        return None, []
    if len(set(map(outline, texts))) > 1:
        shown = (each.structure and outline(each.structure) for each in everyone)
        remedy = "Pass the same containers and keys, with None for a leaf that a rank lacks."
        raise ValueError(_report("the ranks' batches differ in structure", shown, remedy))

    count = len(leaf_paths(texts[0]))
    by_rank = ([None] * count if each.structure is None else each.leaves for each in everyone)
    joined = []
    for index, leaves in enumerate(zip(*by_rank, strict=True)):
        try:
            joined.append(_join_leaf(leaves, pad_value))
        except _Unlike as unlike:
            what = f"cannot join {leaf_paths(texts[0])[index]}"
            raise ValueError(_report(what, map(_show, leaves), str(unlike))) from None
    return texts[0], joined


def _check_calls(everyone: list[Description]) -> None:
    for rank, each in enumerate(everyone):
        if each.error:
            kind, message = each.error
            raise (TypeError if kind == "TypeError" else ValueError)(f"on rank {rank}, {message}")
    if len({(each.pad_value, each.dst) for each in everyone}) > 1:
        shown = (f"pad_value={each.pad_value}, dst={each.dst}" for each in everyone)
        raise ValueError(_report("the ranks' calls differ", shown, "Pass the same on all ranks."))


def _join_leaf(leaves: tuple[Any, ...], pad_value: Any) -> Joined | None:
    given = [leaf for leaf in leaves if leaf is not None]
    if not given:
        return None
    filled = [leaf for leaf in given if 0 not in leaf[1]]
    dtype, first, is_cuda, _ = filled[0] if filled else max(given, key=_fullness)
    widths, ndim = first[1:], len(first) or 1
    shapes, rows, requires_grad, is_padded = [], 0, False, False
    for leaf in leaves:
        shape = [0] if leaf is None else leaf[1] or [1]
        is_like = leaf is not None and leaf[0] == dtype and len(shape) == ndim
        if 0 in shape:
            # Rows of no width, such as [3, 0], still count where they fit.
            if not (is_like and shape[0] and (pad_value is not None or shape[1:] == widths)):
                shapes.append([0, *first[1:]])
                continue
        elif not is_like or leaf[2] != is_cuda:
            raise _Unlike("Pass the same dtype, number of dims and kind of device on all ranks.")
        if shape[1:] != widths:
            if pad_value is None:
                raise _Unlike("Only dim 0 may differ. Pass a pad_value to pad the others.")
            widths, is_padded = list(map(max, widths, shape[1:])), True
        shapes.append(shape)
        rows += shape[0]
        requires_grad |= leaf[3]
    if is_padded and not _holds(_DTYPES[dtype], pad_value):
        raise _Unlike(f"That dtype cannot hold pad_value={pad_value}. Convert the leaf first.")
    return Joined(_DTYPES[dtype], [rows, *widths], shapes, is_cuda, requires_grad)


def _fullness(leaf: Any) -> tuple[int, int]:
    return leaf[1][0], len(leaf[1])


def _holds(dtype: torch.dtype, value: Any) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(value) < float("inf")
    if dtype == torch.bool:
        return value in (0, 1)
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)


def _show(leaf: Any) -> str | None:
    return leaf and f"{'cuda' if leaf[2] else 'cpu'} {leaf[0].removeprefix('torch.')}{leaf[1]}"


def _report(what: str, by_rank: Iterable[str | None], remedy: str) -> str:
    lines = []
    for shown, run in itertools.groupby(enumerate(by_rank), lambda item: item[1]):
        first, *others = (rank for rank, _ in run)
        lines.append(f"  {f'ranks {first}-{others[-1]}' if others else f'rank {first}'}: {shown}")
    return "\n".join([f"{what}:", *lines, f"{remedy} The group can still be used."])
