"""What FSDP2 keeps private about the parameters that it manages."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from fused_gather._torch import names


class Unit:
    """The parameters that FSDP2 gathers, and whose gradients it reduces, together."""

    def __init__(self, group: Any, is_alone: bool) -> None:
        self.group, self._is_alone = group, is_alone
        self.module = group.modules[0]

    @property
    def ranks(self) -> set[int]:
        return set(self.group.mesh_info.mesh.mesh.flatten().tolist())

    def takes_a_hook(self) -> bool:
        return self._is_alone and self.group._all_reduce_hook is None

    def sharded_parameters(self) -> list[Tensor]:
        return [each.sharded_param for each in self.group.fsdp_params]

    def gathered_parameters(self) -> list[Tensor]:
        found = [vars(each).get("_unsharded_param") for each in self.group.fsdp_params]
        return [each for each in found if each is not None]


def _units() -> Iterator[Unit]:
    for state in {each() for each in names.composable_states.values()}:
        groups = vars(state).get("_fsdp_param_groups") if state else []
        groups = [vars(state).get("_fsdp_param_group")] if groups is None else groups
        yield from (Unit(each, len(groups) == 1) for each in groups if each is not None)


def units_of(model: nn.Module) -> list[Unit]:
    """A wrapper around the model may be what was sharded."""
    modules = set(model.modules())
    return [
        unit
        for unit in _units()
        if any(each._module_info.module in modules for each in unit.group.fsdp_params)
    ]


def ids_of_parameters(units: list[Unit]) -> set[int]:
    """In either form."""
    return {id(x) for unit in units for x in unit.sharded_parameters() + unit.gathered_parameters()}


def _records() -> Iterator[tuple[Any, Any]]:
    """Each group of parameters, with FSDP2's record of each of them."""
    return ((unit.group, each) for unit in _units() for each in unit.group.fsdp_params)


def sharded_parameters_of(model: nn.Module) -> dict[str, Tensor]:
    """Those for which a module holds a gathered copy at the moment."""
    prefixes = {module: prefix for prefix, module in model.named_modules()}
    found = {}
    for _, record in _records():
        module, name = record._module_info.module, record._module_info.param_name
        if module in prefixes and getattr(module, name) is not record.sharded_param:
            found[f"the shard of {prefixes[module]}.{name}"] = record.sharded_param
    return found


def note_new_data(parameter: Tensor) -> None:
    """FSDP2 gathers from an alias of its own, and may hold the result of an earlier gather."""
    for group, record in _records():
        if record.sharded_param is parameter:
            group._to_sharded()
            record.reset_sharded_param()
