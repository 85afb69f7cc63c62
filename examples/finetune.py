"""Fine-tunes a split transformers model, saves it, and generates text.

torchrun --standalone --nproc-per-node 2 -m examples.finetune [MODEL] [--compare] [--save FOLDER]
"""

import argparse
import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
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


def loss_of(model: Any, tokens: Tensor) -> Tensor:
    # Only the length varies. Unmarked, the first length would get a static graph of its own.
    torch._dynamo.maybe_mark_dynamic(tokens, 1)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def train(model: Any, batches: list[Tensor], rate: float, per_step: int = 1) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), rate), []
    for count, tokens in enumerate(batches, 1):
        loss = loss_of(model, tokens)
        (loss / per_step).backward()
        losses.append(loss.item())
        if count % per_step == 0:
            optimizer.step()
            optimizer.zero_grad()
    return losses


def main(device: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--split", choices=["tensor", "context"], default="tensor")
    parser.add_argument("--replicas", type=int, default=1, help="which FSDP2 shards the model over")
    parser.add_argument("--checkpointing", action="store_true", help="in place of compiling")
    parser.add_argument("--compare", action="store_true", help="train the unsharded model too")
    parser.add_argument("--save", help="a folder, from which plain transformers loads it again")
    args = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    # A split model runs no kernels from the Hub, so neither should the one beside it.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False)
    model = model.to(device)
    unsharded = copy.deepcopy(model) if args.compare and dist.get_rank() == 0 else None

    shape = args.replicas, dist.get_world_size() // args.replicas
    mesh = init_device_mesh(device, shape, mesh_dim_names=("dp", "split"))
    getattr(fused_gather, f"{args.split}_parallel")(model, mesh["split"])
    if args.checkpointing:  # Dynamo refuses transformers' attention within a checkpoint
        model.gradient_checkpointing_enable()
    else:
        for block in model.model.layers:  # they share one graph, within FSDP2's hooks
            block.forward = torch.compile(block.forward, fullgraph=True)
    for module in (*model.model.layers, model) if args.replicas > 1 else ():
        fully_shard(module, mesh=mesh["dp"])

    def encode(text: str) -> Tensor:
        return tokenizer(text, return_tensors="pt").input_ids.to(device)

    # The ranks that split a replica share its batches.
    batches = [encode(text) for text in TEXTS * 3 * args.replicas]
    own = batches[mesh["dp"].get_local_rank() :: args.replicas]
    losses = train(model.train(), own, rate=2e-3)
    expected = train(unsharded.train(), batches, 2e-3, args.replicas) if unsharded else []
    for step, tokens in enumerate(own):
        beside = f", unsharded {expected[step * args.replicas]:.4f}" if expected else ""
        ranks.say(f"{tokens.size(1)} tokens: loss {losses[step]:.4f}{beside}")

    def answer(each: Any) -> str:
        with torch.compiler.set_stance("force_eager"):
            tokens = each.eval().generate(encode("A shard is"), max_new_tokens=12, do_sample=False)
        return tokenizer.decode(tokens[0])

    ranks.say(f"split: {answer(model)!r}")
    if args.save:
        model.save_pretrained(args.save)
        dist.barrier()  # only the first rank writes
        ranks.say(f"saved: {answer(AutoModelForCausalLM.from_pretrained(args.save).to(device))!r}")


if __name__ == "__main__":
    ranks.run(main)
