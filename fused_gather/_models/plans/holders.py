"""Puts a new parameter wherever the old one was. A plain one cannot become a DTensor in place."""

import collections
import gc
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


class Holders:
    """The modules and the optimizers that hold some parameters. A head that is tied to the model's
    embedding may lie outside it, and only the garbage collector knows of that one."""

    def __init__(self, model: nn.Module, parameters: Collection[nn.Parameter]) -> None:
        kinds = nn.Module, torch.optim.Optimizer
        alive = {
            id(x): x for x in (*model.modules(), *gc.get_objects()) if issubclass(type(x), kinds)
        }
        wanted = set(map(id, parameters))
        self.modules: list[nn.Module] = []
        # For each parameter's id: a dict or a list, the key in it, and the optimizer if any.
        self._places: dict[int, list[tuple[Any, Any, Any]]] = collections.defaultdict(list)
        for holder in alive.values():
            places = [(x, key) for x, key in _places_in(holder) if id(x[key]) in wanted]
            is_module = isinstance(holder, nn.Module)
            self.modules += [holder] if is_module and places else []
            for container, key in places:
                self._places[id(container[key])].append((container, key, not is_module and holder))

    @torch.no_grad()
    def replace(
        self, old: nn.Parameter, convert: Callable[[Tensor], Tensor], adapt: Callable[[Any], Any]
    ) -> None:
        """`convert` gives the new form of a value, and `adapt` that of a gradient's hook."""
        new = nn.Parameter(convert(old.detach()), old.requires_grad)
        new.grad = None if old.grad is None else convert(old.grad)
        vars(new).update({x: value for x, value in vars(old).items() if x != "_is_param"})
        # The same dicts, since the user's handles remove a hook from those.
        if hooks := old._backward_hooks:
            hooks.update({key: adapt(hook) for key, hook in hooks.items()})
            new._backward_hooks = hooks
        if old._post_accumulate_grad_hooks:
            new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks
        for container, key, optimizer in self._places.pop(id(old)):
            container[key] = new
            if optimizer and old in optimizer.state:
                state = optimizer.state[new] = optimizer.state.pop(old)
                for name, value in state.items():
                    if isinstance(value, Tensor) and value.dim() > 0:
                        is_alike = value.shape == old.shape
                        state[name] = convert(value) if is_alike else whole(value)


def _places_in(holder: Any) -> list[tuple[Any, Any]]:
    """It may be half built, or have failed to be."""
    if isinstance(holder, nn.Module):
        held = vars(holder).get("_parameters", {})
        return [(held, name) for name in held.keys()]  # noqa: SIM118  (a script module's is no dict)
    lists = [group["params"] for group in vars(holder).get("param_groups", ())]
    return [(each, index) for each in lists for index in range(len(each))]


def whole(value: Tensor) -> Tensor:
    if not isinstance(value, DTensor):
        return value
    result = value.full_tensor()
    return result.wait() if hasattr(result, "wait") else result
