"""From all ranks' descriptions to the result's shapes. Every rank gets the same answer or error."""

from typing import Any, NamedTuple

import torch

from fused_gather._batch.peers import report
from fused_gather._batch.structure import outline

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Joined(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    # Of each rank's rows.
    shapes: list[list[int]]
    home: str
    requires_grad: bool
    all_require_grad: bool
    has_tangent: bool


class _Unlike(Exception):
    """Takes the remedy."""


def common_structure(texts: list[str | None]) -> str | None:
    """None stands for no batch."""
    given = [text for text in texts if text is not None]
    if len(set(map(outline, given))) > 1:
        shown = (text and outline(text) for text in texts)
        remedy = "Pass the same containers and keys, with None for a leaf that a rank lacks."
        raise report("the ranks' batches differ in structure", shown, remedy)
    return given[0] if given else None


def join(name: str, leaves: list[Any], pad_value: Any) -> Joined | None:
    """Takes each rank's description of one leaf. None stands for what no rank has."""
    try:
        return _join_leaf(leaves, pad_value)
    except _Unlike as unlike:
        raise report(f"cannot join {name}", map(_show, leaves), str(unlike)) from None


def _join_leaf(leaves: list[Any], pad_value: Any) -> Joined | None:
    given = [leaf for leaf in leaves if leaf is not None]
    if not given:
        return None
    filled = [leaf for leaf in given if 0 not in leaf[1]]
    dtype, first, home, *_ = filled[0] if filled else max(given, key=_fullness)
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
        elif not is_like or leaf[2] != home:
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
    all_do = requires_grad and all(leaf and leaf[3] for leaf in leaves)
    has_tangent = any(leaf[4] for leaf in given)
    return Joined(_DTYPES[dtype], [rows, *widths], shapes, home, requires_grad, all_do, has_tangent)


def _fullness(leaf: Any) -> tuple[int, int]:
    return leaf[1][0], len(leaf[1])


def _holds(dtype: torch.dtype, value: Any) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(value) < float("inf")
    if dtype == torch.bool:
        return value in (0, 1)
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)


def _show(leaf: Any) -> str | None:
    return leaf and f"{leaf[2]} {leaf[0].removeprefix('torch.')}{leaf[1]}"
