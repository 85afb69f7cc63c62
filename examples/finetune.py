"""Fine-tunes a transformers Llama under a default sequence-parallel plan, and generates text.

torchrun --standalone --nproc-per-node 3 -m examples.finetune [MODEL]

The number of ranks must divide the model's key-value heads.
"""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import fused_gather
from examples import ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "A shard is the piece of a tensor that one rank holds.",
    "When the ranks do not divide a length, the last shard is shorter than the others are.",
    "An all-gather joins the shards, so that every rank holds the whole tensor again.",
    "A reduce-scatter sums a tensor over all the ranks and hands each rank one shard of the sum.",
]


def parallelize(model: Any, mesh: DeviceMesh) -> Any:
    """Torch's usual plan. Nothing in it knows of uneven lengths."""
    plan: dict[str, ParallelStyle] = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "model.layers.*.input_layernorm": SequenceParallel(),
        "model.layers.*.self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        ),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(output_layouts=Shard(1)),
        "model.layers.*.post_attention_layernorm": SequenceParallel(),
        "model.layers.*.mlp": PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate()
        ),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(output_layouts=Shard(1)),
        "model.norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)
    if model.config.tie_word_embeddings:  # the plan made two parameters of the one
        model.lm_head.weight = model.model.embed_tokens.weight
    return model


def loss_of(model: Any, tokens: Tensor) -> Tensor:
    # Only the length varies. Unmarked, the first length would get a static graph of its own.
    torch._dynamo.maybe_mark_dynamic(tokens, 1)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def train(model: Any, batches: list[Tensor], rate: float) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), rate), []
    for tokens in batches:
        optimizer.zero_grad()
        loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(device: str) -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else MODEL
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)

    fused_gather.enable(keep_sharded=True)
    parallelize(model, init_device_mesh(device, (dist.get_world_size(),)))

    def encode(text: str) -> Tensor:
        return tokenizer(text, return_tensors="pt").input_ids.to(device)

    batches = [encode(text) for text in TEXTS * 3]
    losses = train(torch.compile(model.train(), fullgraph=True), batches, rate=2e-3)
    for tokens, loss in zip(batches, losses, strict=True):
        ranks.say(f"{tokens.size(1)} tokens: loss {loss:.4f}")
    answer = model.eval().generate(encode("A shard is"), max_new_tokens=12, do_sample=False)
    ranks.say(tokenizer.decode(answer[0]))


if __name__ == "__main__":
    ranks.run(main)
