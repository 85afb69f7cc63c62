"""All that we know of peft."""

from typing import Any

from torch import nn


def base_layer(module: Any) -> Any:
    """The layer itself, within peft's wrapper if it has one."""
    return getattr(module, "base_layer", module)


def base_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def halves_of(module: nn.Module, are_first: bool) -> list[nn.Module]:
    """Of each of a layer's LoRAs."""
    return list(getattr(module, "lora_A" if are_first else "lora_B", {}).values())


def tell_of_split_weights(model: nn.Module) -> None:
    """To peft, this means that an adapter which it adds later sees whole tensors."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            vars(module)["_hf_tp_plan"] = "colwise_gather_output"
