"""A reversible wrapper around one of torch's private functions."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

SUPPORTED_TORCH = "2.11 to 2.16"


@dataclass(frozen=True)
class Patch:
    owner: str  # "module" or "module:Class"
    name: str
    # The original's parameters, or its first ones and then "...".
    parameters: str
    # Called with the original, then the original's arguments.
    replacement: Callable[..., Any]

    def find(self) -> tuple[Any, Any]:
        """The owner and what it holds now. Raises unless that is what the patch was written for."""
        try:
            owner = pkgutil.resolve_name(self.owner)
            held = vars(owner)[self.name]
            found = ", ".join(inspect.signature(getattr(owner, self.name)).parameters)
        except (ImportError, AttributeError, KeyError, TypeError):
            raise self._unsupported("is missing") from None
        prefix = self.parameters.removesuffix(", ...")
        if found != prefix and (prefix == self.parameters or not found.startswith(f"{prefix},")):
            raise self._unsupported(f"takes ({found}), not ({self.parameters})")
        return owner, held

    def apply(self) -> Callable[[], None]:
        """Returns the undo."""
        owner, held = self.find()
        original = getattr(owner, self.name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self.replacement(original, *args, **kwargs)

        setattr(owner, self.name, staticmethod(wrapper) if type(held) is staticmethod else wrapper)
        return lambda: setattr(owner, self.name, held)

    def _unsupported(self, problem: str) -> RuntimeError:
        return RuntimeError(
            f"fused_gather.enable() supports torch {SUPPORTED_TORCH}, but in torch "
            f"{torch.__version__}, {self.owner}.{self.name} {problem}. Nothing was changed; "
            "install a supported torch, or call fused_gather.gather_unpad() yourself."
        )
