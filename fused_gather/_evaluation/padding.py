"""Each leaf's `pad_value`."""

from typing import Any

from torch import Tensor

from fused_gather._evaluation import structure
from fused_gather._evaluation.joining import Joined
from fused_gather._evaluation.structure import Place

# By a place's keys. A number stands for all the leaves at or below its place.
PadValues = dict[tuple[str, ...], float]


def read(pad_value: Any) -> PadValues:
    if pad_value is None:
        return {}
    if type(pad_value) in (bool, int, float):
        return {(): pad_value}
    own, values = structure.flatten(pad_value, "pad_value", lambda _: False)
    found = {}
    for place, value in zip(structure.places(own.text), values, strict=True):
        if type(value) in (bool, int, float):
            found[place.keys] = value
        elif value is not None:
            raise TypeError(
                f"pad_value{place.path} is {value!r}; pass a Python int or float, or None"
            )
    return found


def show(pad_values: PadValues) -> str:
    """As Python prints the numbers, so that NaN equals itself."""
    shown = (f"{_path('pad_value', keys)}={value}" for keys, value in sorted(pad_values.items()))
    return ", ".join(shown) or "pad_value=None"


def _path(name: str, keys: tuple[str, ...]) -> str:
    return name + "".join(f"[{key}]" for key in keys)


def for_leaves(pad_values: PadValues, places: list[Place]) -> list[float | None]:
    if pad_values.keys() <= {()}:
        return [pad_values.get(())] * len(places)
    above = [[each.keys[:end] for end in range(len(each.keys) + 1)] for each in places]
    if unused := pad_values.keys() - {keys for some in above for keys in some}:
        raise ValueError(
            f"{_path('pad_value', min(unused))} matches no leaf; leave it out, or name one of "
            + ", ".join(f"batch{place.path}" for place in places)
        )
    return [next((pad_values[keys] for keys in some if keys in pad_values), None) for some in above]


def fill(result: Tensor, joined: Joined, pad_value: float) -> None:
    """Writes the padding alone."""
    start = 0
    for rows, *widths in joined.shapes:
        for dim, width in enumerate(widths, 1):
            if rows and width < joined.shape[dim]:
                padding = result.narrow(dim, width, joined.shape[dim] - width)
                padding[start : start + rows].fill_(pad_value)
        start += rows
