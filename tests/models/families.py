"""Transformers' models, tiny and random, and their comparison with a split copy."""

import collections
import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fused_gather import context_parallel, gather_unpad, tensor_parallel
from fused_gather._dtensor.ops import fallback
from tests.support.models import whole

each_call = pytest.mark.parametrize("call", [context_parallel, tensor_parallel])
VOCABULARY = 101
# Each is set where a family's config has it.
SMALL = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "num_hidden_layers"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "mamba_n_groups"), 1),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "ffn_hidden_size"), 44),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 24),
    **dict.fromkeys(("shared_intermediate_size", "expert_ffn_hidden_size"), 24),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "index_head_dim"), 16),
    **dict.fromkeys(("head_dim", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"), 8),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "mamba_d_state"), 8),
    **dict.fromkeys(("hidden_size_per_layer_input", "global_head_dim", "swa_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "index_n_heads"), 2),
    **dict.fromkeys(("num_kv_shared_layers", "pad_token_id", "bos_token_id"), 0),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "chunk_size"), 5),
    **dict.fromkeys(("n_layer", "num_layers", "num_global_key_value_heads"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers", "n_layers"), 2),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "ffn_dim", "d_ff", "hidden_dim"), 44),
    "d_kv": 8,
    "mamba_chunk_size": 4,
    "mamba_n_heads": 4,
    "mamba_d_head": "auto",
    "rotary_dim": 4,
    **dict.fromkeys(("n_shared_experts", "attn_layer_offset", "num_expert_group"), 1),
    **dict.fromkeys(("attn_layer_period", "num_experts_per_token"), 2),
    "eos_token_id": 1,
    "initializer_range": 0.2,  # so that it does not just repeat its last token
}
MOST_PARAMETERS = 40_000_000


def text_families():
    """Each with the head that it is tried with."""
    from transformers.models.auto import modeling_auto as auto

    return (
        dict.fromkeys(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "ForCausalLM")
        | dict.fromkeys(auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "ForMaskedLM")
        | dict.fromkeys(auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, "ForSeq2SeqLM")
    )


def names_with_a_plan():
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as NAMES

    return [x for x in NAMES if x in CONFIG_MAPPING and CONFIG_MAPPING[x].base_model_tp_plan]


def small_settings(defaults, heads, depth=2):
    sizes = SMALL | dict.fromkeys(("num_attention_heads", "n_head"), heads[0])
    sizes |= dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), heads[0])
    sizes |= dict.fromkeys(("num_heads", "n_heads", "attention_heads"), heads[0])
    sizes |= dict.fromkeys(("hidden_size", "n_embd", "d_model", "dim"), 8 * heads[0])
    sizes["num_key_value_heads"] = heads[0] if defaults.get("kv_lora_rank") else heads[1]
    sizes |= {key: 0.0 for key, value in defaults.items() if "drop" in key and type(value) is float}
    settings = {key: value for key, value in sizes.items() if key in defaults}
    settings |= {"decoder_start_token_id": 0} if defaults.get("is_encoder_decoder") else {}
    for key, value in defaults.items():  # one entry for each layer, and of different kinds
        if isinstance(value, list) and len(value) == defaults.get("num_hidden_layers"):
            other = next((each for each in value if each != value[0]), value[0])
            settings[key] = (
                [settings[key]] * depth if key in settings else [value[0], other][:depth]
            )
    return settings


def tiny_config(family, heads=(4, 2), **options):
    import transformers

    defaults = transformers.AutoConfig.for_model(family).to_dict()
    settings = small_settings(defaults, heads, options.get("num_hidden_layers", 2))
    return transformers.AutoConfig.for_model(family, **settings | options)


def tiny(family, heads=(4, 2), head="ForCausalLM", **options):
    import transformers

    config, kind = tiny_config(family, heads, **options), getattr(transformers, f"AutoModel{head}")
    with torch.device("meta"):
        count = kind.from_config(copy.deepcopy(config)).num_parameters()
    assert count <= MOST_PARAMETERS, f"{family} has {count} parameters"
    torch.manual_seed(0)
    return kind.from_config(config)


def text(batch, length, device="cpu"):
    generator = torch.Generator().manual_seed(length)
    tokens = torch.randint(2, VOCABULARY, (batch, length), generator=generator).to(device)
    return {"input_ids": tokens, "labels": tokens}


def assert_near(actual, expected, name="the result", tolerance=1e-3, least_scale=1e-3):
    """Relative to the largest element, so that a small gradient is checked as well as a large."""
    assert (actual is None) == (expected is None), f"{name} is None in only one model"
    if expected is not None:
        scale = max(expected.abs().max().item() if expected.numel() else 0, least_scale)
        assert_close(
            whole(actual), expected, atol=tolerance * scale, rtol=0, msg=lambda m: f"{name}: {m}"
        )


def loss_of(output):
    if getattr(output, "loss", None) is not None:
        return output.loss
    assert type(output[0]) is torch.Tensor
    return output[0].float().sin().mean()


def check_step(model, unsharded, inputs, tolerance=1e-3):
    """The loss and all gradients."""
    outputs, losses = [], []
    for each in (model, unsharded):
        torch.manual_seed(0)  # some routers draw numbers
        outputs.append(each(**inputs))
        losses.append(loss_of(outputs[-1]))
        losses[-1].backward()  # at once, since some models write to their inputs
    assert type(losses[0]) is torch.Tensor
    assert_near(*losses, "the loss", tolerance / 10)
    pairs = zip(model.parameters(), unsharded.named_parameters(), strict=True)
    for ours, (name, theirs) in pairs:
        assert_near(ours.grad, theirs.grad, name, tolerance)
        if isinstance(ours.grad, DTensor):
            assert ours.grad.placements == ours.placements, (name, ours.grad.placements)
        ours.grad = theirs.grad = None
    return outputs


def both(world, call, unsharded, *plan):
    """A split copy, and the model itself."""
    unsharded = unsharded.to(world.device)
    return call(copy.deepcopy(unsharded), world.mesh, *plan), unsharded


def collectives_of(run):
    """How many of each kind."""
    counts, kinds = collections.Counter(), ("gather", "reduce_scatter", "all_to_all", "all_reduce")

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            if op.namespace != "aten":
                name = op.__name__.replace("allreduce", "all_reduce")
                found = [kind for kind in kinds if kind in name]
                counts.update(kind.replace("gather", "all_gather") for kind in found)
            return op(*args, **kwargs or {})

    with Count():
        run()
    return counts


def collectives_of_a_block(world, call, make, inputs):
    """In the forward and in the backward pass: what a second block adds to a model."""
    counts = []
    for depth in (1, 2):
        model, losses = call(make(depth).to(world.device), world.mesh), []
        model(**inputs)  # the first call compares the inputs
        forward = collectives_of(lambda m=model, x=losses: x.append(loss_of(m(**inputs))))
        counts.append((forward, collectives_of(losses[0].backward)))
    return [dict(two - one) for one, two in zip(*counts, strict=True)]


@contextlib.contextmanager
def logged_gathers():
    lines = []
    with (
        mock.patch.object(fallback, "_logged", set()),
        mock.patch.object(fallback._log, "warning", lambda text, *x: lines.append(text % x)),
    ):
        yield lines


def assert_equal_on_all_ranks(*tensors, group=None):
    for each in tensors:
        gathered = gather_unpad(whole(each).detach()[None], 0, dist.get_world_size(group), group)
        assert all(torch.equal(other, gathered[0]) for other in gathered)


class Block(nn.Module):
    """`extra(block, x)` runs on what enters it."""

    def __init__(self, extra=lambda _, x: x):
        super().__init__()
        self.up, self.down, self.extra = nn.Linear(4, 5), nn.Linear(5, 4), extra

    def forward(self, x):
        return x + self.down(self.up(self.extra(self, x)).tanh())


def plan_for(call, blocks="*"):
    """The further arguments of that call, for a model of `Block`s."""
    styles = {f"{blocks}.up": ColwiseParallel(), f"{blocks}.down": RowwiseParallel()}
    return [styles] * (call is tensor_parallel)
