"""What transformers' models need beside their `forward`. It changes only the given model."""

import copy
import dataclasses
import functools
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fused_gather._chunk import has_shard_under
from fused_gather._dtensor.scope import Scope, enter_in_forward, scopes_of
from fused_gather._models import agreement, losses, shards, versions, weights


def _models_in(model: nn.Module) -> list[Any]:
    """Its classes are known by name, since the library is optional."""
    return [
        module
        for module in model.modules()
        if any(kind.__module__ == "transformers.modeling_utils" for kind in type(module).__mro__)
    ]


def check_attention(model: nn.Module) -> None:
    """Other kernels run within autograd functions of their own, which the scope cannot split."""
    for each in _models_in(model):
        if (kind := each.config._attn_implementation) not in ("sdpa", "eager", None):
            raise NotImplementedError(
                f"{type(each).__name__} has the attention {kind!r}, which cannot be split; load it "
                "with attn_implementation='sdpa'"
            )


def check_names_for_split_weights(model: nn.Module) -> None:
    """Those that `tell_of_split_weights` sets. A version without one would ignore it."""
    for each in _models_in(model)[:1]:
        versions.require(each, "gather_sharded_state_dict_for_save", "save split weights")
        versions.require(each, "_is_distributed_loading_by_transformers", "tell Trainer of a split")
        if hasattr(each, "generate"):
            versions.require(each, "_get_static_cache_init_shape", "size a static cache")


def use_torchs_layers(model: nn.Module) -> None:
    """`from_pretrained` asks for the Hub's kernels, which cannot take a split tensor. Each
    `train()` and `eval()` would also set those layers' `forward` anew."""
    for each in _models_in(model):
        if getattr(each, "use_kernels", False):
            # The public setter takes the kernels out again, and refuses the meta device.
            setattr(each, "_use_kernels" if each.device.type == "meta" else "use_kernels", False)


def is_split(model: nn.Module) -> bool:
    """By transformers, as it loaded the model."""
    return any((getattr(each, "_tp_size", None) or 1) > 1 for each in _models_in(model))


def check_split(model: nn.Module, mesh: DeviceMesh) -> None:
    theirs = _models_in(model)[0]._device_mesh.mesh.squeeze().tolist()
    options = _models_in(model)[0].config.distributed_config
    if theirs != mesh.mesh.tolist() or options.tp_size != mesh.size() or options.ep_size > 1:
        raise ValueError(
            f"transformers has split this {type(model).__name__} over the ranks {theirs} by "
            f"{options}, but the mesh has the ranks {mesh.mesh.tolist()}; load it with "
            f"tp_size={mesh.size()} alone, or unsplit"
        )


def remove_split(model: nn.Module) -> None:
    """Its weights stay as they are split. The code that it put around each layer goes."""
    for module in model.modules():
        if getattr(vars(module).get("forward"), "__name__", "") == "tp_forward":
            del module.forward
        for key, hook in list(module._forward_pre_hooks.items()):
            if getattr(hook, "__name__", "") == "tp_forward_pre_hook":
                del module._forward_pre_hooks[key]


def keep_logits_split(model: nn.Module) -> None:
    for each in _models_in(model):
        is_default = getattr(each, "loss_type", None) in ("ForCausalLM", "ForConditionalGeneration")
        if is_default and "_loss_function" not in vars(each):
            each.loss_function = functools.partial(losses.next_token_loss, each.loss_function)


def allow_beam_search(model: nn.Module, mesh: DeviceMesh) -> None:
    """It reorders the cache, which holds DTensors, between two forward passes."""
    for each in _models_in(model):
        if hasattr(each, "generate") and not hasattr(each, "_reorder_cache"):
            each._reorder_cache = functools.partial(_reorder_cache, Scope(mesh))


def _reorder_cache(scope: Scope, cache: Any, beams: Tensor) -> Any:
    scope.run(cache.reorder_cache, beams)
    return cache


def tell_of_split_weights(model: nn.Module, mesh: DeviceMesh) -> None:
    """`save_pretrained` then gathers them, and `Trainer` gives all ranks the same batch."""
    models = _models_in(model)
    if not models:
        return
    from transformers.distributed import DistributedConfig

    outer, shared = models[0], models[0].config
    config = copy.copy(shared)  # another model may have been made from it too
    # With more ranks than these, Trainer raises. It would not average their gradients.
    config.distributed_config = DistributedConfig(tp_size=mesh.size())
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = config
    _tell_peft(model)
    outer._tp_size, outer._device_mesh = mesh.size(), mesh
    outer._is_distributed_loading_by_transformers = True
    outer.gather_sharded_state_dict_for_save = _gather_for_the_writer
    # A static cache is whole here, so it must take its shape from its first keys.
    outer._get_static_cache_init_shape = type(None)
    for each in models:
        each._resize_token_embeddings = functools.partial(_resize_token_embeddings, each)


def _tell_peft(model: nn.Module) -> None:
    """To peft, this means that an adapter which it adds later sees whole tensors."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            vars(module)["_hf_tp_plan"] = "colwise_gather_output"


def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    """On whole weights, since it makes a new head. That one is then split as the old one was."""
    entry = scopes_of(model)[0]
    mesh, layers = entry.scope.mesh, [model.get_input_embeddings(), model.get_output_embeddings()]
    found = [x for layer in layers if layer is not None for x in layer.parameters()]
    split: dict[Any, None] = dict.fromkeys(each for each in found if isinstance(each, DTensor))
    if any(each.device_mesh != mesh for each in split):
        raise ValueError(
            f"the embeddings of this {type(model).__name__} are sharded by FSDP2; call "
            "resize_token_embeddings before fully_shard"
        )
    named = model.named_parameters(remove_duplicate=False)
    before = {name: shards.dim_of(each) for name, each in named if each in split}
    agreement.share_generators(mesh)
    weights.gather(model, list(split))
    try:
        return type(model)._resize_token_embeddings(model, *args, **kwargs)
    finally:
        dims: weights.Dims = {}
        for name, dim in before.items():
            each = model.get_parameter(name)
            fits = dim is not None and not has_shard_under(1, each.size(dim), [mesh.size()])
            dims[each] = dim if fits else None
        for module in weights.distribute(model, mesh, dims):
            if not scopes_of(module):
                enter_in_forward(module, dataclasses.replace(entry, role=None))
        _tell_peft(model)


def _gather_for_the_writer(
    _: nn.Module, state: dict[str, Any], __: Any, *, save_on_this_rank: bool = True
) -> dict[str, Any]:
    """Transformers' own would keep the whole model in the host memory of every rank."""
    gathered = {}
    for name, value in state.items():
        value = value.full_tensor() if isinstance(value, DTensor) else value
        if save_on_this_rank:
            gathered[name] = value.cpu().contiguous() if isinstance(value, Tensor) else value
    return gathered
