"""From all ranks' descriptions to the result's shapes. Every rank gets the same answer or error."""

from typing import Any, NamedTuple

import torch

from fused_gather._evaluation.leaves import DTYPES
from fused_gather._evaluation.peers import report
from fused_gather._evaluation.structure import outline


class Description(NamedTuple):
    """Of one rank's leaf."""

    dtype: str
    shape: list[int]
    # "cpu", "cuda", "numpy", or "list" for Python values, packed into bytes.
    home: str
    requires_grad: bool
    has_tangent: bool


class Joined(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    # Of each rank's rows.
    shapes: list[list[int]]
    is_padded: bool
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
        if any("list(" in outline(text) or "tuple(" in outline(text) for text in given):
            remedy += " For samples that each rank has a different number of, use gather_samples."
        if any('"registered":true' in text for text in given):
            remedy += (
                " But a dataclass that is registered with pytree, such as a ModelOutput, leaves "
                "out a field that is None: set that field to an empty tensor."
            )
        raise report("the ranks' batches differ in structure", shown, remedy)
    return given[0] if given else None


def join(path: str, leaves: list[Any], pad_value: Any) -> Joined | None:
    """Takes each rank's description of one leaf. None stands for what no rank has."""
    described = [leaf and Description(*leaf) for leaf in leaves]
    try:
        return _join_leaf(described, pad_value)
    except _Unlike as unlike:
        raise report(f"cannot join batch{path}", map(_show, described), str(unlike)) from None


def _join_leaf(leaves: list[Description | None], pad_value: Any) -> Joined | None:
    given = [leaf for leaf in leaves if leaf is not None]
    if not given:
        return None
    filled = [leaf for leaf in given if 0 not in leaf.shape]
    dtype, first, home, _, _ = filled[0] if filled else max(given, key=_fullness)
    widths, ndim = first[1:], len(first) or 1
    shapes, rows, requires_grad, is_padded = [], 0, False, False
    for leaf in leaves:
        shape = [0] if leaf is None else leaf.shape or [1]
        is_like = leaf is not None and leaf.dtype == dtype and len(shape) == ndim
        # Rows of no width, such as [3, 0], still count where they fit.
        fits = is_like and shape[0] and (pad_value is not None or shape[1:] == widths)
        if leaf is None or (0 in shape and not fits):
            shapes.append([0, *first[1:]])
            continue
        if 0 not in shape and not (is_like and leaf.home == home):
            raise _Unlike("Pass the same dtype, number of dims, and kind of leaf and device.")
        if shape[1:] != widths:
            if pad_value is None:
                raise _Unlike("Only dim 0 may differ. Pass a pad_value to pad the others.")
            widths, is_padded = list(map(max, widths, shape[1:])), True
        shapes.append(shape)
        rows += shape[0]
        requires_grad |= leaf.requires_grad
    if is_padded and not _holds(DTYPES[dtype], pad_value):
        raise _Unlike(f"That dtype cannot hold pad_value={pad_value}. Give the leaf its own.")
    requires_grad &= home != "numpy"
    all_do = requires_grad and all(leaf and leaf.requires_grad for leaf in leaves)
    has_tangent = home in ("cpu", "cuda") and any(leaf.has_tangent for leaf in given)
    return Joined(
        DTYPES[dtype], [rows, *widths], shapes, is_padded, home, requires_grad, all_do, has_tangent
    )


def _fullness(leaf: Description) -> tuple[int, int, bool]:
    return leaf.shape[0], len(leaf.shape), leaf.home != "list"


def _holds(dtype: torch.dtype, value: Any) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(value) < float("inf")
    if dtype == torch.bool:
        return value in (0, 1)
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)


def _show(leaf: Description | None) -> str | None:
    if leaf is None:
        return None
    if leaf.home == "list":
        return "Python values"
    return f"{leaf.home} {leaf.dtype.removeprefix('torch.')}{leaf.shape}"
