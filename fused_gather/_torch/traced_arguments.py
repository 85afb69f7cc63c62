"""The arguments of a function that Dynamo is tracing, for code that must see their real values.

Reading them in traced code would guard on each, also on a string that the model never uses.
"""

from collections.abc import Callable
from typing import Any

import torch

from fused_gather._torch import names


def _dynamo(path: str) -> Any:
    return names.find(f"torch._dynamo.{path}")


class Arguments:
    """From the `comptime` frame of a function with the locals `args` and `kwargs`. Within an object
    whose class fails `is_record`, numbers and strings are left out."""

    def __init__(self, frame: Any, is_record: Callable[[type], bool]) -> None:
        self._is_record = is_record
        self._frame, self._output = frame, names.Tracer.current_tx().output
        # The parts that exist before the graph runs, each with its argument's position or name.
        self._given: list[tuple[Any, Any]] = []
        # The parts that the graph computes, as its proxies or as numbers.
        self.tensors: list[Any] = []
        self.sizes: list[Any] = []
        for index, variable in enumerate(self._local("args").realize().items):
            self._add(index, variable, (), True)
        for key, variable in self._local("kwargs").realize().items.items():
            self._add(key.vt.as_python_constant(), variable, (), True)

    def value_of(self, name: str) -> Any:
        return self._local(name).realize().value

    def run_before_graph(self, function: Callable[..., None], *locals_: str) -> None:
        """As `function(*locals_, keys, *parts)`."""
        constant = _dynamo("variables:ConstantVariable").create
        keys = constant(tuple(key for key, _ in self._given))
        parts = [*(self._local(x).source for x in locals_), keys, *(x for _, x in self._given)]
        code = _dynamo("codegen:PyCodegen")(self._output.root_tx)
        code.add_push_null(lambda: code.load_import_from(function.__module__, function.__name__))
        code.foreach(parts)
        code.call_function(len(parts), False)
        code.pop_top()
        self._output.pregraph_bytecode.extend(code.get_instructions())

    def add_to_graph(self, op: Any, *constants: Any) -> None:
        """As `op(tensors, sizes, *constants)`, whose result nothing reads."""
        arguments = self.tensors, self.sizes, *constants
        proxy = self._output.create_proxy("call_function", op, arguments, {})
        _dynamo("variables.builder:wrap_fx_proxy")(names.Tracer.current_tx(), proxy)

    def _local(self, name: str) -> Any:
        return self._frame.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()

    def _add(self, key: Any, variable: Any, parents: tuple[int, ...], is_data: bool) -> None:
        kind = variable.realize().python_type() if variable.is_realized() else variable.peek_type()
        if not is_data and issubclass(kind, int | float | str | torch.SymInt):
            return
        source, effects = variable.source, self._output.side_effects
        is_given = source is not None and any(
            _dynamo(f"source:is_from_{each}_source")(source) for each in ("local", "global")
        )
        if is_given:
            self._given.append((key, source))
            if not (variable.is_realized() and _is_changed(variable.realize(), effects)):
                return
        if id(variable := variable.realize()) in parents:
            return
        value = variable.proxy.node.meta.get("example_value") if "proxy" in vars(variable) else None
        if isinstance(variable, _dynamo("variables:ConstantVariable")):
            # One rank's constant can be another's symbol.
            if type(variable.value) is int:
                self.sizes.append(variable.value)
            else:
                self._given.append((key, variable))
        elif isinstance(value, torch.SymInt):
            self.sizes.append(variable.proxy)
        elif type(value) is names.FakeTensor:
            self.tensors.append(variable.proxy)
        else:
            for member in _members_of(variable, effects):
                self._add(key, member, (*parents, id(variable)), is_data and self._is_record(kind))


def _is_changed(variable: Any, effects: Any) -> bool:
    is_container = "proxy" not in vars(variable) and variable.mutation_type is not None
    return is_container and effects.is_modified(variable)


def _members_of(variable: Any, effects: Any) -> list[Any]:
    """A container's items, and the attributes that the traced code has set."""
    found = [*effects.store_attr_mutations.get(variable, {}).values()]
    for name in ("items", "_dict_vt", "_list_vt", "_tuple_vt", "_base_vt"):
        held = vars(variable).get(name)
        found += held.values() if isinstance(held, dict) else held if type(held) is list else [held]
    return [each for each in found if isinstance(each, _dynamo("variables:VariableTracker"))]
