"""The scope of a split model: it hands each call that meets a split tensor to its rule."""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakTensorKeyDictionary

from fused_gather._dtensor import second_derivatives, specs
from fused_gather._dtensor.keep_sharded import own_functions
from fused_gather._dtensor.keep_sharded.replicating import Scope
from fused_gather._dtensor.specs import map_tensors
from fused_gather._models import rules, tally
from fused_gather._models.engine import (
    choice,
    functions,
    gradients,
    layouts,
    masks,
    shards,
    split,
    sums,
    unseen_calls,
)
from fused_gather._models.engine.grid import Grid
from fused_gather._models.engine.split import Split
from fused_gather._models.rules import attention, autograd, layers, pointwise, shortcuts, wholes
from fused_gather._native import native
from fused_gather._torch import names

_MISSING = object()
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


class ModelScope(Scope):
    report: Any

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid.mesh)
        self.grid, grid.scope = grid, self
        # Whether autograd has nodes that no rule made. Only then does a call walk its graph.
        self._has_foreign_nodes = False
        # What its layers share until the next outermost call, and so with a checkpoint's repeat.
        self.of_this_call: dict[Any, Any] = {}
        self.shards_of_tables = WeakTensorKeyDictionary()
        self._by_shortcut = shortcuts.make()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not (_is_dynamo_compiling() or self.grid.meets_compiled_code):
            if names.saved_tensors_hooks(True) is not None:
                self._follow_checkpoint()
            result = self._by_shortcut(self.grid, function, args, kwargs, _MISSING)
            if result is not _MISSING:
                return result
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return self._trace(function, args, kwargs)
        if self.grid.meets_compiled_code:
            self._follow_checkpoint()
        row = rules.TABLE.get(function) or rules.row_of(function)
        if row is rules.DESCRIBES:
            if Split not in types:
                return function(*args, **kwargs)
            with names.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if not names.is_forward_ad_enabled():
            self._note_function(function, args, kwargs)
        if args and type(args[0]) is Split and row.rule is not None and "out" not in kwargs:
            grid = args[0].grid
            result = row.rule(grid, function, *args, **kwargs)
            return wholes.run(grid, function, args, kwargs) if result is NotImplemented else result
        return self._dispatch(row, function, args, kwargs)

    def with_a_tally(self) -> "ModelScope":
        """A copy that counts its calls' arithmetic. So no other call pays for that."""
        scope, counted = copy.copy(self), tally.Tally(self.grid)
        scope._by_shortcut = functools.partial(counted.call, self._by_shortcut)
        scope.report = counted.report
        return scope

    def _trace(self, function: Any, args: Any, kwargs: Any) -> Any:
        if _is_dynamo_compiling():
            unseen_calls.watch_this_graph()
        if getattr(function, "__name__", "") == "unflatten":
            function = torch.unflatten  # Dynamo 2.11 cannot trace the method's call of super()
        # Dynamo shows us a checkpoint as one call, and would trace its body with the scope off.
        if len(args) > 0 and not isinstance(args[0], Tensor) and callable(args[0]):
            return function(lambda *a, **k: self.run(args[0], *a, **k), *args[1:], **kwargs)
        if getattr(function, "__name__", "") in ("__get__", "__set__"):
            return function(*args, **kwargs)
        return self.dispatch(function, args, kwargs)

    def call_from_outside(self, function: Any, args: Any, kwargs: Any) -> Any:
        """As with any DTensor, what the user computes from a `Split` has `full_tensor()`."""
        row = rules.row_of(function)
        token = choice.is_outside.set(True)
        try:
            result = self._dispatch(row, function, args, kwargs)
        finally:
            choice.is_outside.reset(token)
        if row.is_of_the_object or row.is_write or names.current_autograd_node() is not None:
            return result

        def wrap(tensor: Tensor) -> Tensor:
            if type(tensor) is not Tensor or tensor.layout != torch.strided:
                return tensor
            is_given = any(tensor is each for each in specs.tensors_in([args, kwargs]))
            if is_given or tensor.device.type != self.mesh.device_type:
                return tensor
            return split.wrap(tensor, layouts.of_plain(tensor, self.grid.unsplit), self.grid)

        if type(result).__module__ == "torch.return_types":
            return type(result)(map_tensors(wrap, tuple(result)))
        return map_tensors(wrap, result)

    def dispatch(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The scope is off meanwhile."""
        is_traced = torch.compiler.is_compiling()
        row = rules.ROWS[rules.index_of(function)] if is_traced else rules.row_of(function)
        if row.is_write and args and torch.compiler.is_dynamo_compiling():
            masks.check_write(args[0])
        return self._dispatch(row, function, args, kwargs)

    def _dispatch(self, row: rules.Row, function: Any, args: Any, kwargs: Any) -> Any:
        grid, rule = self.grid, row.rule
        if rule is autograd.as_it_is:
            return rule(grid, function, *args, **kwargs)
        tensors, is_plain = specs.tensors_in([args, kwargs] if kwargs else args), True
        for each in tensors:
            if isinstance(each, DTensor):
                is_plain = False
                if type(each) is not Split and not grid.owns(each):
                    return wholes.call_with(_as_ordinary, function, args, kwargs)
        is_recorded = torch.is_grad_enabled()
        if is_recorded and row.is_exact and _is_about_a_weight(rule, tensors):
            result = self._call_on_a_weight(rule, function, args, kwargs)
            if result is not tensors[0]:
                gradients.mark(result)
            return result
        if is_plain and not (row.divides and _splits_wholes(grid, function, tensors)):
            if row.is_of_the_object or not is_recorded:
                return function(*args, **kwargs)
            return self._call_on_wholes(function, tensors, row.is_write, args, kwargs)

        if kwargs.get("out") is not None:
            rule = pointwise.write_otherwise
        elif "out" in kwargs:
            kwargs = {key: value for key, value in kwargs.items() if key != "out"}
        if rule is not None and (args or row.takes_keywords):
            result = rule(grid, function, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return wholes.run(grid, function, args, kwargs)

    def _note_function(self, function: Any, args: Any, kwargs: Any) -> None:
        """FSDP2's function only hands its inputs on, which autograd does by `view_as`."""
        if names.is_in_function() and function is not Tensor.view_as:
            self.note_foreign_node()
            functions.note_operands(specs.tensors_in([args, kwargs]))

    def _call_on_a_weight(self, rule: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if rule is pointwise.cast and len(args) > 1 and isinstance(args[1], Tensor):
            function, args = Tensor.to, (args[0], args[1].device, args[1].dtype, *args[2:])
        if isinstance(args[0], DTensor):
            return shards.by_dtensor(self.grid, function, args, kwargs)
        is_traced = torch.compiler.is_compiling()
        if is_traced or self.grid.weights is not None or not isinstance(args[0], Tensor):
            return function(*args, **kwargs)
        return sums.derive(args[0], lambda x: function(x, *args[1:], **kwargs), self.grid)

    def _call_on_wholes(
        self, function: Any, tensors: list[Tensor], is_write: bool, args: Any, kwargs: Any
    ) -> Any:
        for each in tensors:
            if gradients.is_weight(each):
                break
        else:
            return function(*args, **kwargs)
        # No other node holds the gradient that these give their weight.
        grid, in_place = self.grid, function is F.embedding or function is F.linear
        first = args[0] if args else kwargs.get("tensor", kwargs.get("input"))

        def convert(tensor: Tensor) -> Tensor:
            if is_write and tensor is first:
                return tensor
            return shards.take_all([tensor], [grid.unsplit], grid, in_place)[0]

        return wholes.call_with(convert, function, args, kwargs)

    def is_entered(self) -> bool:
        if not _is_dynamo_compiling() and getattr(native.innermost_mode(), "grid", 0) is self.grid:
            return True
        for each in names.function_modes():
            if type(each) is ModelScope and each.grid.groups == self.grid.groups:
                return True
        return False

    def for_later(self, function: Any) -> Any:
        return sums.in_this_block(super().for_later(function))

    def note_foreign_node(self) -> None:
        self.grid.scope._has_foreign_nodes = True

    def _claim(self, results: list[Any], first: int) -> None:
        if self.grid.scope._has_foreign_nodes:
            with names.DisableTorchFunction():
                super()._claim(results, first)

    def adapt(self, node: Any) -> None:
        if own_functions.is_models_own(node):
            functions.convert_gradients(node, self.grid)
        second_derivatives.keep_graph(node)


def _splits_wholes(grid: Grid, function: Any, tensors: list[Tensor]) -> bool:
    """Whether its rule divides the work even if no operand is split."""
    if function is F.embedding:
        return layers.is_long_sequence(grid, tensors[0])
    is_attention = function is F.scaled_dot_product_attention
    if is_attention and (grid.weights is not None or masks.is_described(tensors[-1])):
        return True
    if grid.sequence is None or not choice.may_divide():
        return False
    if function is F.linear:
        return choice.of_rows(tensors[0].shape) is not None
    return attention.is_long(tensors[0]) if is_attention else True


def _is_about_a_weight(rule: Any, tensors: list[Tensor]) -> bool:
    is_alone = len(tensors) == 1 or (len(tensors) == 2 and rule is pointwise.cast)
    return is_alone and gradients.is_weight(tensors[0])


def _as_ordinary(tensor: Tensor) -> Tensor:
    return split.as_dtensor(tensor) if type(tensor) is Split else tensor


def active_grid() -> Grid | None:
    if not _is_dynamo_compiling() and type(mode := native.innermost_mode()) is ModelScope:
        return mode.grid
    scopes = [each for each in names.function_modes() if type(each) is ModelScope]
    return scopes[-1].grid if scopes else None
