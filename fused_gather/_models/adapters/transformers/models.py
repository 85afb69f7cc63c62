"""What its models need beside their `forward`. It changes only the given model."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fused_gather._chunk import has_shard_under
from fused_gather._collectives.all_reduce import all_reduce
from fused_gather._dtensor.keep_sharded.replicating import enter_in_forward, scopes_of
from fused_gather._models import agreement, scope
from fused_gather._models.adapters import peft, versions
from fused_gather._models.adapters.transformers import kinds
from fused_gather._models.engine import inputs, shards
from fused_gather._models.engine.grid import Grid, replaced
from fused_gather._models.logits import computed, recipe_of, total_loss
from fused_gather._models.plans import weights
from fused_gather._models.rules import cross_entropy


def run_as_linear(grid: Grid, module: Any, forward: Any, /, x: Tensor) -> Tensor:
    """Its own code merges the positions with the batch, which would gather them."""
    return F.linear(x, module.weight.t(), module.bias)


def check_attention(model: nn.Module) -> None:
    """Other kernels run within autograd functions of their own, which the scope cannot split."""
    for each in kinds.models_in(model):
        kind = each.config._attn_implementation or "eager"
        is_adapted = kind == "flex_attention" or ("flash" in kind and "paged" not in kind)
        if is_adapted:
            versions.require_patches("transformers")
        elif kind not in ("sdpa", "eager"):
            raise NotImplementedError(
                f"{type(each).__name__} has the attention {kind!r}, which cannot be split; load it "
                "with attn_implementation='sdpa'"
            )


def check_names_for_split_weights(model: nn.Module) -> None:
    """Those that `tell_of_split_weights` sets. A version without one would ignore it."""
    for each in kinds.models_in(model)[:1]:
        versions.require(each, "gather_sharded_state_dict_for_save", "save split weights")
        versions.require(each, "_is_distributed_loading_by_transformers", "undo its own split")
        if hasattr(each, "generate"):
            versions.require(each, "_get_static_cache_init_shape", "size a static cache")


def use_torchs_layers(model: nn.Module) -> None:
    """`from_pretrained` asks for the Hub's kernels, which cannot take a split tensor. Each
    `train()` and `eval()` would also set those layers' `forward` anew."""
    for each in kinds.models_in(model):
        if getattr(each, "use_kernels", False):
            # The public setter takes the kernels out again, and refuses the meta device.
            setattr(each, "_use_kernels" if each.device.type == "meta" else "use_kernels", False)


def is_split(model: nn.Module) -> bool:
    """By transformers, as it loaded the model."""
    return any((getattr(each, "_tp_size", None) or 1) > 1 for each in kinds.models_in(model))


def check_split(model: nn.Module, mesh: DeviceMesh) -> None:
    theirs = kinds.models_in(model)[0]._device_mesh.mesh.squeeze().tolist()
    options = kinds.models_in(model)[0].config.distributed_config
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
    for each in kinds.models_in(model):
        is_default = getattr(each, "loss_type", None) in ("ForCausalLM", "ForConditionalGeneration")
        if is_default and "_loss_function" not in vars(each):
            each.loss_function = functools.partial(_next_token_loss, each.loss_function)


def can_skip_logits(model: Any) -> bool:
    return (
        getattr(vars(peft.base_model(model)).get("_loss_function"), "func", None)
        is _next_token_loss
    )


def _next_token_loss(
    original: Callable[..., Tensor],
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Transformers' loss, on this rank's positions. It would merge them with the batch."""
    grid = scope.active_grid()
    recipe = recipe_of(logits)
    logits = computed(logits) if recipe is None else logits
    if grid is None or (recipe is None and not _has_own_positions(logits, grid)):
        options = num_items_in_batch, ignore_index, shift_labels
        return original(logits, labels, vocab_size, *options, **kwargs)
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    shift_labels = shift_labels.to(logits.device)
    cross_entropy.check_labels(shift_labels, vocab_size, ignore_index)
    if num_items_in_batch is None:
        num_items_in_batch = (shift_labels != ignore_index).sum()
    if recipe is not None:
        shift_labels = shift_labels.reshape(logits.shape[:2])
        total = inputs.unseen(total_loss, recipe, shift_labels, ignore_index, grid)
        return total / torch.as_tensor(num_items_in_batch, device=total.device)
    own = [
        inputs.unseen(_own_positions, x, grid)
        for x in (logits, shift_labels.reshape(logits.shape[:2]))
    ]
    term = original(own[0], None, vocab_size, num_items_in_batch, ignore_index, own[1], **kwargs)
    return inputs.unseen(all_reduce, term, grid.groups[0])


def _has_own_positions(logits: Tensor, grid: Grid) -> bool:
    return grid.sequence is not None and shards.dims_of(logits, grid)[0] == 1 and logits.dim() == 3


def _own_positions(tensor: Tensor, grid: Grid) -> Tensor:
    """Its vocabulary stays split."""
    rest = tuple([2 if dim == 2 else None for dim in shards.dims_of(tensor, grid)])
    piece = shards.take(tensor, replaced(rest, 0, 1), grid)
    return shards.join(piece.contiguous(), rest, shards.lengths_of(tensor, rest), grid)


def tell_of_split_weights(model: nn.Module, mesh: DeviceMesh) -> None:
    """All ranks then wait for `save_pretrained`. A trainer hears of it from trainer.py."""
    models = kinds.models_in(model)
    if not models:
        return
    from transformers.distributed import DistributedConfig

    outer, shared = models[0], models[0].config
    config = copy.copy(shared)  # another model may have been made from it too
    config.distributed_config = DistributedConfig(tp_size=mesh.size())
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = config
    peft.tell_of_split_weights(model)
    outer._tp_size, outer._device_mesh = None, mesh
    outer._is_distributed_loading_by_transformers = False
    # A static cache is whole here, so it must take its shape from its first keys.
    outer._get_static_cache_init_shape = type(None)
    for each in models:
        each._resize_token_embeddings = functools.partial(_resize_token_embeddings, each)


def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    """On whole weights, since it makes a new head. That one is then split as the old one was."""
    entry = scopes_of(model)[0]
    mesh, layers = (
        entry.scope.grid.weights,
        [model.get_input_embeddings(), model.get_output_embeddings()],
    )
    found = [x for layer in layers if layer is not None for x in layer.parameters()]
    split: dict[Any, None] = dict.fromkeys(each for each in found if isinstance(each, DTensor))
    if any(each.device_mesh != mesh for each in split):
        raise ValueError(
            f"the embeddings of this {type(model).__name__} are sharded by FSDP2; call "
            "resize_token_embeddings before fully_shard"
        )
    named = model.named_parameters(remove_duplicate=False)
    before = {name: weights.dim_of(each) for name, each in named if each in split}
    for each in entry.scope.grid.meshes:
        agreement.share_generators(each)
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
                enter_in_forward(module, dataclasses.replace(entry, roles=()))
        peft.tell_of_split_weights(model)


def gather_to_save(model: nn.Module) -> None:
    """Transformers' own gather would keep the whole model in the host memory of every rank."""
    for each in kinds.models_in(model)[:1]:
        each.gather_sharded_state_dict_for_save = _gather_for_the_writer


def _gather_for_the_writer(
    _: nn.Module, state: dict[str, Any], __: Any, *, save_on_this_rank: bool = True
) -> dict[str, Any]:
    return weights.gather_state(state, save_on_this_rank)
