"""Lets code below the table of patches ask for the rows of a feature, when it first needs them."""

from collections.abc import Callable

# The table, which imports that code, adds its function.
listeners: list[Callable[[str], None]] = []


def of(feature: str) -> None:
    for apply_patches in listeners:
        apply_patches(feature)
