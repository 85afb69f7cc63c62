"""Models that we did not write, tiny and random, under the example's plan."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import fused_gather
from tests.support.compiling import graphs_so_far, one_graph_after
from tests.support.errors import assert_says, error_of
from tests.support.models import whole
from tests.support.world import on_ranks

slow = pytest.mark.slow
ONE_PATH = ("staged", "cuda")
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
    from examples.plan import parallelize

    fused_gather.enable(keep_sharded=True)
    return parallelize(copy.deepcopy(model), world.mesh)


def check_training(world, model, unsharded, lengths=(13, 18)):
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for step, (run, length) in enumerate(
        [*((compiled, n) for n in lengths), (model, 7), (model, 1)]
    ):
        tokens = torch.randint(1, 101, (3, length)).to(world.device)
        torch._dynamo.maybe_mark_dynamic(tokens, 1)
        with one_graph_after(step):
            logits = [each(input_ids=tokens, use_cache=False).logits for each in (run, unsharded)]
        assert_close(*logits, atol=1e-3, rtol=1e-3)
        for each in logits:
            each.sin().mean().backward()
        for ours, theirs in zip(model.parameters(), unsharded.parameters(), strict=True):
            assert_close(whole(ours.grad), theirs.grad, atol=1e-3, rtol=1e-3)
            ours.grad = theirs.grad = None


@slow
@pytest.mark.parametrize("family", [each for each in FAMILIES if each != "llama"])  # see below
@on_ranks(2, paths=ONE_PATH)
def test_training_takes_one_graph(world, family):
    unsharded = tiny(world, family)
    check_training(world, sharded_copy(world, unsharded), unsharded)


@on_ranks(2, paths=("staged",))
def test_a_parameter_that_would_get_a_partial_gradient(world):
    """This family's norms span all heads."""
    message = error_of(sharded_copy, world, tiny(world, "olmo2"))
    assert_says(message, "self_attn.q_norm.weight", "only a part of the gradient")


@slow
@on_ranks(2, paths=ONE_PATH)
def test_lora(world, tmp_path):
    import peft

    base = tiny(world, "llama")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    unsharded = peft.get_peft_model(copy.deepcopy(base), config)
    model = sharded_copy(world, unsharded)
    check_training(world, model, unsharded)

    state = {name: p.full_tensor() for name, p in model.named_parameters() if p.requires_grad}
    if world.rank == 0:
        model.save_pretrained(tmp_path, state_dict=state)
    dist.barrier()
    tokens = torch.randint(101, (1, 9)).to(world.device)
    assert_close(
        peft.PeftModel.from_pretrained(base, tmp_path)(tokens).logits, unsharded(tokens).logits
    )


def check_generation(world, model, unsharded, batch, length, **options):
    tokens = torch.randint(1, 101, (batch, length)).to(world.device)
    tokens[1:, : length // 3] = 0  # left padding
    options |= {"attention_mask": (tokens != 0).long(), "max_new_tokens": 4, "do_sample": False}
    assert_close(
        *(each.generate(tokens, disable_compile=True, **options) for each in (model, unsharded))
    )


@slow
@pytest.mark.parametrize(
    ("cache", "batch", "backend"), [("dynamic", 1, "aot_eager"), ("static", 2, "eager")]
)
@on_ranks(2, paths=ONE_PATH)
def test_compiled_generation(world, cache, batch, backend):
    unsharded = tiny(world, "llama").eval()
    model = sharded_copy(world, unsharded)
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    for prompt, length in enumerate((7, 10, 13, 8, 21, 3, 1)):
        before = graphs_so_far()
        check_generation(world, model, unsharded, batch, length, cache_implementation=cache)
        assert prompt < 3 or length <= 3 or graphs_so_far() == before


@slow
@on_ranks(2, paths=ONE_PATH)
def test_a_head_on_the_last_token(world):
    unsharded = tiny(world, "llama", "SequenceClassification")
    check_training(world, sharded_copy(world, unsharded), unsharded)
