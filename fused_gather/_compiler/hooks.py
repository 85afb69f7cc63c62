"""Our passes, for torch's hooks. Each runs the user's own, which it finds there, first."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import fx

from fused_gather._compiler.rewrites import attention_plans, narrow_copies, pipelines
from fused_gather._compiler.safety import cache_key, passes
from fused_gather._torch import names


@dataclass
class Chained:
    theirs: Any


def unchain(hook: Any) -> Any:
    return hook.theirs if isinstance(hook, Chained) else hook


class BeforePartition(Chained):
    def __call__(self, module: fx.GraphModule, inputs: Any) -> fx.GraphModule:
        module = self.theirs(module, inputs) if self.theirs else module
        passes.pin_to_the_backward(module.graph)
        return module


class _Rewrites(Chained):
    """On the joint graph: the backward pass would otherwise keep the copies alive."""

    def __call__(self, graph: fx.Graph) -> None:
        for each in self._theirs():
            each(graph)
        attention_plans.pad_lengths(graph)
        pipelines.overlap_matmuls(graph)
        narrow_copies.move_copies_to_narrow_sides(graph)

    def uuid(self) -> Any:
        """As for a user's own pass, the cache is off without one."""
        theirs = [each.uuid() if hasattr(each, "uuid") else None for each in self._theirs()]
        return (cache_key.code_digest(), *theirs) if all(theirs) else None

    def _theirs(self) -> list[Any]:
        return list(filter(None, names.pytree.tree_leaves(self.theirs)))


def with_rewrites(theirs: Any) -> Chained:
    _register_rewrites()
    return _Rewrites(theirs)


@functools.cache
def _register_rewrites() -> None:
    names.inductor("custom_graph_pass:CustomGraphPass").register(_Rewrites)


# Dynamo's default, and how many times as many graphs short lengths take as it has room for.
_DEFAULT_LIMIT, _HEADROOM = 8, 3


class _Raised(int):
    """Tells our limit from one that the user has set."""


def raise_limit(limit: int) -> int:
    """A limit that the user chose stays."""
    return _Raised(limit * _HEADROOM) if limit == _DEFAULT_LIMIT else limit


def restore_limit(limit: int) -> int:
    return limit // _HEADROOM if isinstance(limit, _Raised) else limit
