"""Its classes and its conventions. They are known by name, since the library is optional."""

from typing import Any

from torch import nn

# The argument of a block that holds the tables of its rotary embeddings.
ROTATIONS = "position_embeddings"


def _comes_from(value: Any, module_name: str) -> bool:
    return any(kind.__module__ == f"transformers.{module_name}" for kind in type(value).__mro__)


def models_in(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if _comes_from(each, "modeling_utils")]


def is_cache(value: Any) -> bool:
    return _comes_from(value, "cache_utils")


def is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's `Conv1D`."""
    kind = type(module)
    return f"{kind.__module__}.{kind.__name__}" == "transformers.pytorch_utils.Conv1D"


def shipped_plan(module: nn.Module) -> dict[str, str]:
    """The style of each name. Diffusers has copied the attribute, with objects for some styles."""
    plan = vars(module).get("_tp_plan") or getattr(type(module), "_tp_plan", None) or {}
    return {name: x if isinstance(x, str) else type(x).__name__.lower() for name, x in plan.items()}
