"""A call of an op on DTensors, as the rules see it, and the form of a rule."""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._torch import TORCH_VERSION, names

# Batch norms update these, though not all of their schemas say so.
_STATISTICS = "running_mean", "running_var"


@dataclass(frozen=True)
class Rule:
    # The scenario of tests/patches/scenarios/ops.py that fails without it.
    test: str
    # The ops, or a test of an op.
    ops: Collection[Any] | Callable[[Any], Any]
    # Whether it applies to a call. It may read only what is equal on all ranks, unless `run` sends
    # nothing.
    when: Callable[["OpCall"], Any]
    # The op's result, or a plan for torch to carry out and to cache.
    run: Callable[["OpCall"], Any]
    # Torch asks nobody about a call whose plan it has cached, that one of its handlers takes, or
    # that has a plain operand. A rule that must see those too costs each call of its ops some time.
    sees_every_call: bool = False
    # The first version of torch on which that scenario fails. Older ones get the rule too.
    since: tuple[int, int] = (2, 11)
    # The first version that does not need it.
    before: tuple[int, int] | None = None

    def takes(self, op: Any) -> bool:
        if self.before is not None and TORCH_VERSION >= self.before:
            return False
        return bool(self.ops(op)) if callable(self.ops) else op in self.ops


class OpCall:
    """Rules run below autograd, so the ops that they call record no gradient."""

    # Why torch has no plan, once `plan` has been read.
    plan_error: RuntimeError | None = None

    def __init__(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        rules: Iterator[Rule],
        planner: Callable[["OpCall"], Any] | None = None,
    ) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self._rules, self._planner = rules, planner

    def proceed(self) -> Any:
        """The outcome of the next rule that applies. Else torch's plan, or NotImplemented if the
        call has yet to reach the planner."""
        for rule in self._rules:
            if rule.when(self):
                return rule.run(self)
        if self._planner is None:
            return NotImplemented
        if self._planned is None and self.plan_error is not None:
            raise self.plan_error
        return self._planned

    @functools.cached_property
    def _planned(self) -> Any:
        assert self._planner is not None, "a rule that sees every call comes before the planner"
        try:
            return self._planner(self)
        except RuntimeError as error:
            self.plan_error = error
            return None

    @property
    def plan(self) -> Any:
        """Torch's plan, or None if it has none or has run the op's decomposition instead."""
        return self._planned if isinstance(self._planned, names.OutputSharding) else None

    @functools.cached_property
    def inputs(self) -> list[DTensor]:
        return specs.dtensors_in(self.args, self.kwargs)

    @functools.cached_property
    def given(self) -> dict[str, Any]:
        """The arguments by name, with their defaults."""
        return names.bind(self.op, self.args, self.kwargs)

    @functools.cached_property
    def written(self) -> list[DTensor]:
        """The operands whose values the op changes."""
        is_training = self.given.get("training") and "backward" not in self.name
        changed = [*names.written_arguments(self.op), *(_STATISTICS if is_training else ())]
        return specs.dtensors_in([self.given.get(name) for name in dict.fromkeys(changed)])

    @property
    def moves(self) -> list[tuple[Any, Any]]:
        """Each positional tensor, and the spec that torch's plan would run the op on."""
        tensors = specs.tensors_in(self.args)
        schema = self.plan.redistribute_schema if self.plan.needs_redistribute else None
        if schema is None:
            return [(each, each._spec) for each in tensors if isinstance(each, DTensor)]
        return list(zip(tensors, specs.specs_in(schema.args_schema), strict=False))

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__

    @property
    def mesh(self) -> DeviceMesh:
        return self.inputs[0].device_mesh

    def again(self, /, **changes: Any) -> Any:
        """Calls the op anew, with other values for these arguments."""
        args = [
            changes.pop(name, value)
            for name, value in zip(names.argument_names(self.op), self.args, strict=False)
        ]
        return self.op(*args, **(self.kwargs | changes))

    def again_on(self, change: Callable[[DTensor], Tensor]) -> Any:
        """Calls the op anew, with `change(x)` in place of each DTensor."""
        args, kwargs = names.pytree.tree_map_only(DTensor, change, (self.args, self.kwargs))
        return self.op(*args, **kwargs)

    def own_results(self, results: Any) -> Any:
        """A write returns the tensors that it was given, and not the stand-ins that it ran on."""
        outputs = [self.given[name] for name in names.returned_arguments(self.op)]
        return results if not outputs else outputs[0] if len(outputs) == 1 else tuple(outputs)

    def by_torchs_handler(self, *args: Any) -> Any:
        handler = DTensor._op_dispatcher._custom_op_handlers[self.op]
        return handler(self.op, args or self.args, self.kwargs)


def always(call: OpCall) -> bool:
    return True


def has_handler(call: OpCall) -> bool:
    """Whether torch would run the op through a handler of its own, and plan nothing."""
    return call.op in DTensor._op_dispatcher._custom_op_handlers and specs.is_ours(call.inputs[0])
