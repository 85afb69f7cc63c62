"""The plan that the manual of release babf348 had users copy, which must keep working."""

import copy
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fused_gather

Plan = dict[str, ParallelStyle]
SEQUENCE, WHOLE = Shard(1), Replicate()
GATHER = PrepareModuleInput(input_layouts=SEQUENCE, desired_input_layouts=WHOLE)
# The module runs on plain, whole tensors, alike on every rank.
UNSHARDED = PrepareModuleInputOutput(
    input_layouts=SEQUENCE,
    desired_input_layouts=WHOLE,
    use_local_input=True,
    output_layouts=WHOLE,
    desired_output_layouts=SEQUENCE,
)


def parallelize(model: Any, mesh: DeviceMesh) -> Any:
    """Call `fused_gather.enable(keep_sharded=True)` first, and peft's `get_peft_model` if any."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    body = inner.base_model
    is_encoder = hasattr(body, "encoder")
    layers = body.encoder.layer if is_encoder else body.layers
    plans = [(_encoder_layer if is_encoder else _decoder_layer)(layer) for layer in layers]
    for layer, plan in zip(layers, plans, strict=True):
        _check_gradients(layer, plan)
    frozen = {
        name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad
    }
    for layer, plan in zip(layers, plans, strict=True):
        parallelize_module(layer, mesh, plan)

    if is_encoder:
        split = PrepareModuleOutput(output_layouts=WHOLE, desired_output_layouts=SEQUENCE)
        parallelize_module(body.embeddings, mesh, split)
    else:
        embedding = RowwiseParallel(input_layouts=WHOLE, output_layouts=SEQUENCE)
        parallelize_module(body, mesh, {"embed_tokens": embedding, "norm": SequenceParallel()})
    if not is_encoder and hasattr(inner, "lm_head"):
        head = ColwiseParallel(input_layouts=SEQUENCE, output_layouts=WHOLE)
        parallelize_module(inner.lm_head, mesh, head)
        if inner.config.tie_word_embeddings:  # the plan made two parameters of the one
            inner.lm_head.weight = body.embed_tokens.weight
    else:  # any other head is small, and stays unsharded
        join = PrepareModuleOutput(output_layouts=SEQUENCE, desired_output_layouts=WHOLE)
        parallelize_module(layers[-1].output if is_encoder else body.norm, mesh, join)
    for name, parameter in model.named_parameters():  # some of torch's styles thaw them
        parameter.requires_grad_(name not in frozen)
    return model


def _decoder_layer(layer: Any) -> Plan:
    plan: Plan = {name: SequenceParallel() for name, _ in layer.named_children() if "norm" in name}
    plan["self_attn"] = PrepareModuleInput(
        input_kwarg_layouts={"hidden_states": SEQUENCE},
        desired_input_kwarg_layouts={"hidden_states": WHOLE},
    )
    plan |= _region(layer, "self_attn", ["q_proj", "k_proj", "v_proj"], "qkv_proj", "o_proj")
    for name, norm in layer.self_attn.named_children():
        if name in ("q_norm", "k_norm") and norm.weight.shape == (layer.self_attn.head_dim,):
            # Each rank has heads of its own, so the weight's gradient is a sum over the ranks.
            plan[f"self_attn.{name}"] = SequenceParallel(sequence_dim=2, use_local_output=True)
    if hasattr(layer.mlp, "experts"):
        return plan | {"mlp": UNSHARDED}
    mlp = _region(layer, "mlp", ["gate_proj", "up_proj"], "gate_up_proj", "down_proj")
    return plan | {"mlp": GATHER} | mlp


def _encoder_layer(layer: Any) -> Plan:
    plan: Plan = {"attention.self": GATHER, "intermediate": GATHER}
    for name in ("attention.self.query", "attention.self.key", "attention.self.value"):
        plan |= _columns(layer, name)
    plan |= _columns(layer, "intermediate.dense")
    for name in ("attention.output", "output"):
        plan |= _rows(layer, f"{name}.dense") | {f"{name}.LayerNorm": SequenceParallel()}
    return plan


def _region(layer: Any, name: str, separate: list[str], fused: str, last: str) -> Plan:
    if hasattr(getattr(layer, name), fused):  # the model splits that output by its whole width
        return _columns(layer, f"{name}.{fused}", WHOLE) | _rows(layer, f"{name}.{last}", WHOLE)
    plan = _rows(layer, f"{name}.{last}")
    for each in separate:
        plan |= _columns(layer, f"{name}.{each}")
    return plan


def _columns(layer: nn.Module, name: str, output: Placement | None = None) -> Plan:
    style = ColwiseParallel(output_layouts=output)
    return _with_lora(layer, name, style, ColwiseParallel(output_layouts=WHOLE), style)


def _rows(layer: nn.Module, name: str, given: Placement | None = None) -> Plan:
    style = RowwiseParallel(input_layouts=given, output_layouts=SEQUENCE)
    return _with_lora(layer, name, style, style, SequenceParallel())


def _with_lora(
    layer: nn.Module, name: str, base: ParallelStyle, first: ParallelStyle, second: ParallelStyle
) -> Plan:
    adapters = getattr(layer.get_submodule(name), "lora_A", None)
    if adapters is None:
        return {name: base}
    plan = {f"{name}.base_layer": base}
    for adapter in adapters:
        plan |= {f"{name}.lora_A.{adapter}": first, f"{name}.lora_B.{adapter}": second}
    return plan


def _check_gradients(layer: nn.Module, plan: Plan) -> None:
    """Within a layer a rank sees only its own positions or heads."""
    served = tuple(
        f"{name}." for name, style in plan.items() if not isinstance(style, PrepareModuleInput)
    )
    if left := [name for name, _ in layer.named_parameters() if not name.startswith(served)]:
        raise ValueError(
            f"the plan has no style for {left} of {type(layer).__name__}, so each rank would get "
            "only a part of the gradient; add one, such as SequenceParallel for a norm"
        )


FAMILIES = {
    "llama": {"num_key_value_heads": 4, "tie_word_embeddings": True},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 5},
    "phi3": {},
    "mixtral": {"num_local_experts": 4, "experts_implementation": "batched_mm"},
    "bert": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
}


def tiny(world, family, head=None, **options):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 101, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    # Large weights, so that it does not just repeat its last token.
    others = {"initializer_range": 0.3, "pad_token_id": 0, "eos_token_id": None}
    settings = sizes | heads | others | FAMILIES.get(family, {}) | options
    config = transformers.AutoConfig.for_model(family, **settings)
    head = head or ("SequenceClassification" if family == "bert" else "CausalLM")
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).to(world.device)


def sharded_copy(world, model):
    fused_gather.enable(keep_sharded=True)
    return parallelize(copy.deepcopy(model), world.mesh)
