"""A model that we did not write, under Inductor."""

import copy

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

import fused_gather
from tests.support.world import on_ranks


@pytest.mark.slow
@on_ranks(2, paths=("staged", "cuda"))
def test_losses_and_tokens_match_the_unsharded_model(world):
    transformers = pytest.importorskip("transformers")
    from examples import finetune

    sizes = {"hidden_size": 48, "intermediate_size": 50, "vocab_size": 101, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        num_attention_heads=3, num_key_value_heads=1, tie_word_embeddings=True, **sizes
    )
    config.initializer_range = 0.3  # so that it does not just repeat its last token
    unsharded = transformers.LlamaForCausalLM(config).to(world.device)
    model = fused_gather.tensor_parallel(copy.deepcopy(unsharded), world.mesh)

    batches = [torch.randint(101, (2, length)).to(world.device) for length in (37, 50, 27)]
    before = counters["stats"]["unique_graphs"]
    losses = finetune.train(torch.compile(model, fullgraph=True), batches, 0.1)
    assert counters["stats"]["unique_graphs"] == before + 1
    assert_close(losses, finetune.train(unsharded, batches, 0.1), atol=1e-4, rtol=1e-4)

    def generate(each):
        return each.eval().generate(batches[0][:, :7], max_new_tokens=6, do_sample=False)

    expected = generate(unsharded)
    assert_close(generate(model), expected)
