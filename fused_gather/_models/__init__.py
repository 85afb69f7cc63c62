"""The two calls that split a model. Its code then runs in one scope, whose rules take each call."""

import functools
from typing import Any, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fused_gather import _groups, _switch
from fused_gather._dtensor import model_meshes
from fused_gather._dtensor.keep_sharded.replicating import (
    enter_in_forward,
    replace_scopes,
    scopes_of,
)
from fused_gather._models import agreement, modules, scope, structure
from fused_gather._models.adapters import diffusers, patches
from fused_gather._models.adapters.transformers import experts, kinds, scans
from fused_gather._models.adapters.transformers import models as transformers
from fused_gather._models.engine.grid import Grid, are_two_dims
from fused_gather._models.plans import inferring, reading, weights

Model = TypeVar("Model", bound=nn.Module)


def context_parallel(model: Model, mesh: DeviceMesh) -> Model:
    """Splits the sequence or the image over the ranks, in place. The model computes what it did.

    Every rank passes the same whole inputs, and gets whole outputs and gradients. In training mode
    with `labels`, `logits` is a DTensor. All ranks take the first one's weights and random state.

    Args:
        model: Any model of sequences, images, videos or sounds. Its parameters stay plain tensors.
        mesh: A mesh of one dim. If the model also gets `tensor_parallel`, another dim of that mesh.

    Returns:
        `model`.

    Example:
        model = context_parallel(model, mesh)
        model(input_ids=tokens, labels=tokens).loss.backward()
    """
    grid = _check(model, mesh, splits_weights=False)
    if grid.weights is None and not any(isinstance(x, FSDPModule) for x in model.modules()):
        _refuse_split_weights(model)
    if grid.weights is None and transformers.is_split(model):
        raise ValueError(f"transformers has split this {type(model).__name__}; load it unsplit")
    blocks = set(structure.blocks_of(model))
    if not blocks and not any(each.dim() >= 2 for each in model.parameters()):
        raise ValueError(
            f"{type(model).__name__} has no layer whose input could be split; pass a model with a "
            "Linear or a convolution"
        )
    _enable()
    agreement.at_split(model, mesh, shares_parameters=True)

    around = [each for each in model.modules() if not blocks.isdisjoint(each.modules())]
    # A method other than `forward`, such as a VAE's `decode`, calls these.
    around += [model, *filter(structure.has_layers, model.children())]
    layers_of_experts = list(filter(experts.is_layer_of_experts, model.modules()))
    of_images = {each for each in blocks or [model] if structure.is_convolutional(each)}
    grid.joins_rows = bool(of_images) or diffusers.holds_a_model(around)
    grid.flattens_rows, keywords = bool(layers_of_experts), diffusers.further_sequences(around)
    roles: dict[nn.Module, modules.Role] = {
        each: functools.partial(modules.split_sequence, keywords, each not in of_images)
        for each in blocks
    }
    roles |= dict.fromkeys(layers_of_experts, experts.run)
    _install(model, grid, around + layers_of_experts, roles)
    return model


def tensor_parallel(model: Model, mesh: DeviceMesh, plan: Any = None) -> Model:
    """Splits the weights over the ranks, in place, and the sequence between them. The model still
    computes what it did.

    Inputs, outputs and gradients are as for `context_parallel`. The parameters become DTensors,
    also in the optimizers and the other modules that hold them.

    Args:
        model: On any device, the meta device too, or split by transformers as it was loaded.
        mesh: A mesh of one dim. Its size need divide neither the length nor the heads.
        plan: As for `parallelize_module`. Its styles say which weights are split, and how. The
            layouts of activations are found here. With None, the plan that the model ships is
            completed, or one is guessed from the widths of its layers.

    Returns:
        `model`.

    Example:
        model = tensor_parallel(AutoModelForCausalLM.from_pretrained(name), mesh)
    """
    grid = _check(model, mesh, splits_weights=True)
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
    if plan is None:
        splits = inferring.completed(model, reading.of_model(model))
    else:
        splits = reading.of_styles(model, plan)
    split = reading.split_dims(splits, mesh.size())
    if plan is None:
        split = inferring.with_the_rest(model, split, mesh.size())
        splits = inferring.unpaired(model, split) | splits
    if not (splits or split):
        raise ValueError(
            f"{type(model).__name__} holds no Linear, no Embedding and no other weight that could "
            "be split; pass a model that does, or call context_parallel"
        )
    roles = reading.roles(model, splits, mesh.size())
    grid.cuts_heads = grid.sequence is None and reading.cuts_heads(model, splits, mesh.size())
    reading.report_whole_weights(model, split)
    dims: weights.Dims = dict.fromkeys(model.parameters()) | split
    del split  # so that each whole weight is freed once it is replaced
    _enable()
    agreement.at_split(model, mesh, shares_parameters=False)
    transformers.remove_split(model)
    weights.move_buffers(model, mesh)
    holders = weights.distribute(model, mesh, dims)
    entries = [each for each in model.modules() if next(each.parameters(), None) is not None]
    _install(model, grid, entries + holders, roles)
    transformers.tell_of_split_weights(model, mesh)
    return model


def _check(model: nn.Module, mesh: DeviceMesh, splits_weights: bool) -> Grid:
    """Returns the grid that this call makes, with the other call's axis if it came first."""
    if not isinstance(model, nn.Module) or not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"got a {type(model).__name__} and a {type(mesh).__name__}; pass an nn.Module and a "
            "DeviceMesh"
        )
    if mesh.ndim != 1:
        raise ValueError(f"the mesh has {mesh.ndim} dims; pass one of them, as mesh[name]")
    _groups.name_of(mesh)  # raises outside the mesh
    patches.watch_imports()
    transformers.check_attention(model)
    experts.check_version(model)
    entries = [each for module in model.modules() for each in scopes_of(module)]
    if not entries:
        return Grid(None, mesh) if splits_weights else Grid(mesh, None)
    is_alike = all(isinstance(x, modules.Entry) and x.agreement.model is model for x in entries)
    earlier = entries[0].scope.grid if is_alike else None
    if earlier is None or (earlier.weights if splits_weights else earlier.sequence) is not None:
        raise ValueError(
            f"this {type(model).__name__} is split already; pass the same whole model to each of "
            "context_parallel and tensor_parallel at most once"
        )
    if not are_two_dims(earlier.mesh, mesh):
        raise ValueError(
            f"this {type(model).__name__} is split already over the ranks "
            f"{earlier.mesh.mesh.tolist()}, and the mesh has {mesh.mesh.tolist()}; give the two "
            "calls different dims of one mesh, as mesh['cp'] and mesh['tp']"
        )
    grid = Grid(earlier.sequence, mesh) if splits_weights else Grid(mesh, earlier.weights)
    grid.joins_rows, grid.flattens_rows = earlier.joins_rows, earlier.flattens_rows
    return grid


def _refuse_split_weights(model: nn.Module) -> None:
    if name := next((name for name, x in model.named_parameters() if isinstance(x, DTensor)), None):
        raise ValueError(
            f"{name} of {type(model).__name__} is a DTensor already; pass a model that is not "
            "split, and call fully_shard afterwards"
        )


def _enable() -> None:
    if not _switch.is_enabled():
        _switch.enable()


def _install(
    model: nn.Module, grid: Grid, entries: list[nn.Module], roles: dict[nn.Module, modules.Role]
) -> None:
    transformers.use_torchs_layers(model)
    transformers.keep_logits_split(model)
    transformers.gather_to_save(model)
    scans.give_plain_tensors(model)
    modules.hide_from_dynamo()
    model_meshes.add(grid.mesh)
    turned = list(filter(kinds.is_transposed_linear, model.modules()))
    entries, roles = entries + turned, roles | dict.fromkeys(turned, transformers.run_as_linear)
    shared, common = scope.ModelScope(grid), agreement.Agreement(model, grid)
    earlier = {module: scopes_of(module)[0] for module in model.modules() if scopes_of(module)}
    for module in filter(structure.has_forward, dict.fromkeys([*entries, *earlier])):
        own: list[Any] = [*(earlier[module].roles if module in earlier else ()), roles.get(module)]
        # The sequence is split before anything else is done to it.
        own = sorted(dict.fromkeys(filter(None, own)), key=modules.splits_sequence)
        is_plain = grid.weights is None and "forward" not in vars(module)
        entry = modules.Entry(shared, tuple(own), common, is_plain)
        if module in earlier:
            replace_scopes(module, entry)
        else:
            enter_in_forward(module, entry)
