"""The two calls that split a model. Its code then runs on DTensors, in one scope."""

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fused_gather import _groups, _switch
from fused_gather._dtensor.scope import enter_in_forward, scopes_of
from fused_gather._models import (
    agreement,
    experts,
    kernels,
    modules,
    plans,
    scope,
    transformers,
    weights,
)

Model = TypeVar("Model", bound=nn.Module)


def context_parallel(model: Model, mesh: DeviceMesh) -> Model:
    """Splits the sequence over the ranks, in place. The model still computes what it did.

    Every rank passes the same whole inputs, and gets whole outputs and gradients. In training mode
    with `labels`, `logits` is a DTensor. All ranks take the first one's weights and random state.

    Args:
        model: Its blocks lie in a `ModuleList`, a `ModuleDict` or a `Sequential`, and take
            [batch, positions, width] first. Its parameters stay plain tensors.
        mesh: A mesh of one dim.

    Returns:
        `model`.

    Example:
        model = context_parallel(model, mesh)
        model(input_ids=tokens, labels=tokens).loss.backward()
    """
    _check(model, mesh)
    if not any(isinstance(each, FSDPModule) for each in model.modules()):
        _refuse_split_weights(model)
    if transformers.is_split(model):
        raise ValueError(f"transformers has split this {type(model).__name__}; load it unsplit")
    if not (blocks := set(_blocks_of(model))):
        raise ValueError(
            f"{type(model).__name__} has no blocks whose input could be split; keep them in a "
            "ModuleList, a ModuleDict or a Sequential"
        )
    _enable()
    agreement.at_split(model, mesh, shares_parameters=True)

    around = [each for each in model.modules() if not blocks.isdisjoint(each.modules())]
    # Diffusers' models join the text to the image, and cut them apart again.
    is_joint = any(getattr(type(each), "_cp_plan", None) for each in around)
    layers_of_experts = list(filter(experts.is_layer_of_experts, model.modules()))
    rules = scope.RULES | (scope.JOINT_SEQUENCES if is_joint else {})
    rules |= scope.TOKENS if layers_of_experts else {}
    role = functools.partial(modules.split_sequence, ("encoder_hidden_states",) * is_joint)
    roles: dict[nn.Module, modules.Role] = dict.fromkeys(blocks, role)
    roles |= dict.fromkeys(layers_of_experts, experts.run)
    _install(model, scope.ModelScope(mesh, rules, False), around + layers_of_experts, roles)
    transformers.keep_logits_split(model)
    return model


def tensor_parallel(model: Model, mesh: DeviceMesh, plan: Any = None) -> Model:
    """Splits the weights over the ranks, in place, and the sequence between them. The model still
    computes what it did.

    Inputs, outputs and gradients are as for `context_parallel`. The parameters become DTensors,
    also in the optimizers and the other modules that hold them.

    Args:
        model: On any device, the meta device too, or split by transformers as it was loaded.
        mesh: A mesh of one dim. Its size need divide neither the length nor the heads.
        plan: As for `parallelize_module`, or None for the plan that the model ships. Its styles say
            which weights are split, and how. The layouts of activations are found here.

    Returns:
        `model`.

    Example:
        model = tensor_parallel(AutoModelForCausalLM.from_pretrained(name), mesh)
    """
    _check(model, mesh)
    if transformers.is_split(model):
        transformers.check_split(model, mesh)
    else:
        _refuse_split_weights(model)
    for name, parameter in model.named_parameters():
        if type(parameter) not in (nn.Parameter, DTensor):
            raise NotImplementedError(
                f"{name} of {type(model).__name__} is a {type(parameter).__name__}, which cannot "
                "be split; pass a model with ordinary parameters"
            )
    transformers.check_names_for_split_weights(model)
    splits = plans.of_model(model) if plan is None else plans.of_styles(model, plan)
    roles = plans.roles(model, splits, mesh.size())
    dims: weights.Dims = dict.fromkeys(model.parameters()) | plans.split_dims(splits, mesh.size())
    _enable()
    agreement.at_split(model, mesh, shares_parameters=False)
    transformers.remove_split(model)
    weights.move_buffers(model, mesh)
    holders = weights.distribute(model, mesh, dims)
    entries = [each for each in model.modules() if next(each.parameters(), None) is not None]
    _install(model, scope.ModelScope(mesh, scope.RULES, True), entries + holders, roles)
    transformers.tell_of_split_weights(model, mesh)
    return model


def _check(model: nn.Module, mesh: DeviceMesh) -> None:
    if not isinstance(model, nn.Module) or not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"got a {type(model).__name__} and a {type(mesh).__name__}; pass an nn.Module and a "
            "DeviceMesh"
        )
    if mesh.ndim != 1:
        raise ValueError(f"the mesh has {mesh.ndim} dims; pass one of them, as mesh[name]")
    _groups.name_of(mesh)  # raises outside the mesh
    if any(map(scopes_of, model.modules())):
        raise ValueError(f"this {type(model).__name__} is split already; split a model only once")
    transformers.check_attention(model)
    experts.check_version(model)


def _refuse_split_weights(model: nn.Module) -> None:
    if name := next((name for name, x in model.named_parameters() if isinstance(x, DTensor)), None):
        raise ValueError(
            f"{name} of {type(model).__name__} is a DTensor already; pass a model that is not "
            "split, and call fully_shard afterwards"
        )


def _enable() -> None:
    if not _switch.is_enabled():
        _switch.enable()


def _blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost containers that are themselves made of layers."""
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    for child in module.children():
        has_layers = any("." in name for name, _ in child.named_parameters())
        if is_container and has_layers and _has_forward(child):
            yield child
        else:
            yield from _blocks_of(child)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _install(
    model: nn.Module,
    shared: scope.ModelScope,
    entries: list[nn.Module],
    roles: dict[nn.Module, modules.Role],
) -> None:
    transformers.use_torchs_layers(model)
    kernels.give_plain_tensors(model)
    common = agreement.Agreement(model, shared.mesh)
    for module in filter(_has_forward, dict.fromkeys(entries)):
        is_plain = not shared.splits_weights and "forward" not in vars(module)
        enter_in_forward(module, modules.Entry(shared, roles.get(module), common, is_plain))
    transformers.allow_beam_search(model, shared.mesh)
