"""Trains SmolLM2 on a long text, and embeds an image with DINOv2, under `context_parallel`.

torchrun --standalone --nproc-per-node 2 -m examples.long_sequence [text] [image]
"""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import fused_gather
from examples import ranks
from examples.finetune import MODEL, train


def text(mesh: DeviceMesh) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    manual = (Path(__file__).parents[1] / "docs" / "design.md").read_text()
    tokens = tokenizer(manual, return_tensors="pt").input_ids[:, :1027].to(mesh.device_type)
    # A split model runs no kernels from the Hub, so neither should the one beside it.
    unsharded = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False)
    unsharded = unsharded.to(tokens.device)
    model = fused_gather.context_parallel(copy.deepcopy(unsharded), mesh)
    losses = [train(each.train(), [tokens] * 3, rate=2e-3) for each in (model, unsharded)]
    for ours, theirs in zip(*losses, strict=True):
        ranks.say(f"{tokens.size(1)} tokens: loss {ours:.4f}, unsharded {theirs:.4f}")


@torch.no_grad()
def image(mesh: DeviceMesh) -> None:
    unsharded = AutoModel.from_pretrained("facebook/dinov2-small").to(mesh.device_type)
    model = fused_gather.context_parallel(copy.deepcopy(unsharded), mesh)
    pixels = torch.randn(1, 3, 224, 224, device=mesh.device_type)
    ours, theirs = (each(pixels).last_hidden_state for each in (model, unsharded))
    ranks.say(f"{ours.size(1)} tokens: at most {(ours - theirs).abs().max():.1e} from unsharded")


def main(device: str) -> None:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for job in sys.argv[1:] or ["text", "image"]:
        {"text": text, "image": image}[job](mesh)


if __name__ == "__main__":
    ranks.run(main)
