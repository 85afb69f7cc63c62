"""A reversible wrapper around one of torch's private functions."""

import functools
import inspect
import pkgutil
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fused_gather._torch import unsupported


def _forward(*args: Any, _replacement: Any, _original: Any, **kwargs: Any) -> Any:
    return _replacement(_original, *args, **kwargs)


@dataclass(frozen=True)
class Patch:
    owner: str  # "module" or "module:Class"
    name: str
    # The original's parameters, or its first ones and then "...".
    parameters: str
    # Called with the original, then the original's arguments.
    replacement: Callable[..., Any]
    # Changes the function itself, for one that users hold by a name or a partial of their own.
    in_place: bool = False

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
        if self.in_place:
            return self._apply_in_place(original)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self.replacement(original, *args, **kwargs)

        wrapper.fused_gather_patch = self  # type: ignore[attr-defined]
        is_unbound = type(held) in (staticmethod, classmethod)
        setattr(owner, self.name, staticmethod(wrapper) if is_unbound else wrapper)
        return lambda: setattr(owner, self.name, held)

    def _apply_in_place(self, function: Any) -> Callable[[], None]:
        code, keywords = function.__code__, function.__kwdefaults__
        original = types.FunctionType(code, function.__globals__, None, function.__defaults__)
        original.__kwdefaults__ = keywords
        function.__signature__ = inspect.signature(function)
        function.__code__ = _forward.__code__
        function.__kwdefaults__ = {"_replacement": self.replacement, "_original": original}

        def undo() -> None:
            function.__code__, function.__kwdefaults__ = code, keywords
            del function.__signature__

        return undo

    def is_applied(self) -> bool:
        owner, _ = self.find()
        found = inspect.unwrap(getattr(owner, self.name), stop=self._is_own_wrapper)
        return self._is_own_wrapper(found)

    def _is_own_wrapper(self, function: Any) -> bool:
        return getattr(function, "fused_gather_patch", None) is self

    def _unsupported(self, problem: str) -> RuntimeError:
        return unsupported(f"{self.owner}.{self.name}", problem)
