"""The reversible ways to change torch. Each checks what it changes, and keeps others' changes."""

import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from fused_gather._torch import compiler, unsupported


@dataclass(eq=False)
class Change:
    target: str  # "module:name" or "module:Class.name"

    def check(self) -> None:
        """Raises unless torch is as this change expects."""
        try:
            getattr(self.owner, self.name)
        except (ImportError, AttributeError):
            raise unsupported(self.target.replace(":", "."), "is missing") from None

    def apply(self) -> None:
        raise NotImplementedError

    def undo(self) -> None:
        raise NotImplementedError

    def is_applied(self) -> bool:
        raise NotImplementedError

    @functools.cached_property
    def owner(self) -> Any:
        return pkgutil.resolve_name(self.target[: -len(self.name) - 1])

    @property
    def name(self) -> str:
        return self.target.replace(":", ".").rpartition(".")[2]


@dataclass(eq=False)
class Wrap(Change):
    """Replaces a function by `replacement`, which gets the original before its arguments."""

    # The original's parameters, or its first ones and then "...".
    parameters: str
    replacement: Callable[..., Any]
    _wrapper: Any = field(default=None, init=False)

    def check(self) -> None:
        super().check()
        function = inspect.unwrap(getattr(self.owner, self.name))
        is_hidden = inspect.isbuiltin(function)
        found = "args, kwargs" if is_hidden else ", ".join(inspect.signature(function).parameters)
        prefix = self.parameters.removesuffix(", ...")
        is_alike = found == prefix or (prefix != self.parameters and found.startswith(f"{prefix},"))
        # Another library's wrapper can hide the signature.
        if not is_alike and found not in ("args, kwargs", "self, args, kwargs"):
            what = self.target.replace(":", ".")
            raise unsupported(what, f"takes ({found}), not ({self.parameters})")

    def apply(self) -> None:
        self._peel()
        held, original = inspect.getattr_static(self.owner, self.name), self._current()

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # One that undo() could not take out, from under another's, only passes calls on.
            if self._wrapper is wrapper or (self._wrapper and self._current() is wrapper):
                return self.replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        compiler.never_compile(wrapper)
        wrapper.fused_gather = wrapper, held  # type: ignore[attr-defined]
        is_unbound = type(held) in (staticmethod, classmethod)
        setattr(self.owner, self.name, staticmethod(wrapper) if is_unbound else wrapper)
        self._wrapper = wrapper

    def undo(self) -> None:
        self._wrapper = None
        self._peel()

    def is_applied(self) -> bool:
        if self._wrapper is None:
            return False
        # Not if another library has put torch's own function back since.
        found = inspect.unwrap(self._current(), stop=_is_wrapper)
        return _is_wrapper(found) or not found.__module__.startswith("torch.")

    def _current(self) -> Any:
        return getattr(self.owner, self.name)

    def _peel(self) -> None:
        while _is_wrapper(self._current()):
            setattr(self.owner, self.name, self._current().fused_gather[1])


def _is_wrapper(function: Any) -> bool:
    # functools.wraps copies the attribute to a wrapper around ours.
    return getattr(function, "fused_gather", [None])[0] is function


@dataclass(eq=False)
class Rebind(Wrap):
    """Also renames the function in each module that has imported it."""

    def apply(self) -> None:
        before = self._current()
        super().apply()
        self._rename(before)

    def undo(self) -> None:
        before = self._current()
        super().undo()
        self._rename(before)

    def _rename(self, before: Any) -> None:
        for module in list(sys.modules.values()):
            if isinstance(module, types.ModuleType) and vars(module).get(self.name) is before:
                setattr(module, self.name, self._current())


def _forward(*args: Any, _replacement: Any, _original: Any, **kwargs: Any) -> Any:
    return _replacement(_original, *args, **kwargs)


@dataclass(eq=False)
class SwapCode(Wrap):
    """Changes the function itself, for one that users hold by a name or a partial of their own."""

    def check(self) -> None:
        super().check()
        if inspect.unwrap(self._current()).__closure__:
            raise unsupported(self.target.replace(":", "."), "is hidden by another wrapper")

    def apply(self) -> None:
        function = self._wrapper = inspect.unwrap(self._current())
        original = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__
        )
        original.__kwdefaults__ = function.__kwdefaults__
        function.__signature__ = inspect.signature(function)
        function.__code__ = _forward.__code__
        function.__kwdefaults__ = {"_replacement": self.replacement, "_original": original}

    def undo(self) -> None:
        function, self._wrapper = self._wrapper, None
        original = function.__kwdefaults__["_original"]
        function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__
        del function.__signature__

    def is_applied(self) -> bool:
        return self._wrapper is not None


@dataclass(eq=False)
class Setting(Change):
    """Adds our part to one of torch's settings or hooks, whatever the user has put there."""

    with_ours: Callable[[Any], Any]
    without_ours: Callable[[Any], Any]

    def apply(self) -> None:
        setattr(self.owner, self.name, self.with_ours(self._theirs()))

    def undo(self) -> None:
        setattr(self.owner, self.name, self._theirs())

    def is_applied(self) -> bool:
        return getattr(self.owner, self.name) == self.with_ours(self._theirs())

    def _theirs(self) -> Any:
        return self.without_ours(getattr(self.owner, self.name))


@dataclass(eq=False)
class OnRead(Change):
    """Calls `hook(instance, value)` whenever a slot is read. The hook may set that slot."""

    hook: Callable[[Any, Any], None]
    _slot: Any = field(default=None, init=False)

    def check(self) -> None:
        super().check()
        if not (self.is_applied() or inspect.ismemberdescriptor(getattr(self.owner, self.name))):
            raise unsupported(self.target.replace(":", "."), "is not a slot")

    def apply(self) -> None:
        slot = self._slot = getattr(self.owner, self.name)
        get, hook = slot.__get__, self.hook

        def read(instance: Any) -> Any:
            hook(instance, get(instance))
            return get(instance)

        compiler.never_compile(read)
        setattr(self.owner, self.name, property(read, slot.__set__, slot.__delete__))

    def undo(self) -> None:
        setattr(self.owner, self.name, self._slot)
        self._slot = None

    def is_applied(self) -> bool:
        return self._slot is not None


@dataclass(eq=False)
class Override(Change):
    """Gives a class methods of its own for some that it inherits. The target names the first.

    For an attribute among them, the replacement takes the place of its setter.
    """

    # For each name, what Wrap's `replacement` is.
    replacements: dict[str, Callable[..., Any]]
    _methods: dict[str, Any] = field(default_factory=dict, init=False)

    def check(self) -> None:
        super().check()
        if not self._methods and (own := [x for x in self.replacements if x in vars(self.owner)]):
            raise unsupported(self.target.replace(":", ".").rpartition(".")[0], f"defines {own}")

    def apply(self) -> None:
        for name in self.replacements:
            self._methods[name] = self._method(name)
            setattr(self.owner, name, self._methods[name])

    def undo(self) -> None:
        for name, method in self._methods.items():
            if vars(self.owner).get(name) is method:
                delattr(self.owner, name)
        self._methods.clear()

    def is_applied(self) -> bool:
        return bool(self._methods)

    def _method(self, name: str) -> Any:
        inherited, replacement = getattr(self.owner, name), self.replacements[name]
        original = inherited if callable(inherited) else inherited.__set__

        @functools.wraps(original)
        def method(*args: Any) -> Any:
            return replacement(original, *args)

        compiler.never_compile(method)
        return method if callable(inherited) else property(inherited.__get__, method)


@dataclass(eq=False)
class Registration(Change):
    """Registers something for one of torch's own ops, through torch.library."""

    register: Callable[[torch.library.Library], None]
    _library: Any = field(default=None, init=False)

    def apply(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        self.register(self._library)
        _forget_choices(getattr(self.owner, self.name).default)

    def undo(self) -> None:
        self._library._destroy()
        self._library = None
        _forget_choices(getattr(self.owner, self.name).default)

    def is_applied(self) -> bool:
        return self._library is not None


@dataclass
class _Entry:
    replacement: Callable[..., Any]
    original: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.replacement(self.original, *args, **kwargs)


@dataclass(eq=False)
class Entries(Change):
    """Wraps entries in one of torch's tables of functions. The original is None for a new one."""

    # For each key, what Wrap's `replacement` is.
    replacements: dict[Any, Callable[..., Any]]
    adds_keys: bool = False

    def apply(self) -> None:
        table = getattr(self.owner, self.name)
        compiler.never_compile(_Entry.__call__)
        for key, replacement in self.replacements.items():
            if not isinstance(table.get(key), _Entry) and (key in table or self.adds_keys):
                table[key] = _Entry(replacement, table.get(key))
        _forget_choices(self.owner)

    def undo(self) -> None:
        table = getattr(self.owner, self.name)
        for key in [key for key in self.replacements if isinstance(table.get(key), _Entry)]:
            if (original := table.pop(key).original) is not None:
                table[key] = original
        _forget_choices(self.owner)

    def is_applied(self) -> bool:
        return any(isinstance(each, _Entry) for each in getattr(self.owner, self.name).values())


def _forget_choices(op: Any) -> None:
    """An op remembers which of its kernels a tracer chose, also after that kernel has gone."""
    getattr(op, "_dispatch_cache", {}).clear()
