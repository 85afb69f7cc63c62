"""What FSDP2 keeps private about the parameters that it manages."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from fused_gather._torch import names


def _records() -> Iterator[tuple[Any, Any]]:
    """Each group of parameters, with FSDP2's record of each of them."""
    for state in {each() for each in names.composable_states.values()}:
        groups = vars(state).get("_fsdp_param_groups") if state else []
        for group in [vars(state).get("_fsdp_param_group")] if groups is None else groups:
            yield from ((group, each) for each in getattr(group, "fsdp_params", ()))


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
