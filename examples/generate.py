"""Generates with a compiled, tensor-parallel transformers model, from prompts of any length.

torchrun --standalone --nproc-per-node 2 -m examples.generate [MODEL]
"""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import fused_gather
from examples import ranks
from examples.finetune import MODEL

PROMPTS = [
    "The capital of France is Paris, and the capital of Italy is",
    "Water is made of two elements, whose names are, in alphabetical order,",
    "The first three planets of the solar system, counted from the Sun, are",
]


def main(device: str) -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else MODEL
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)

    fused_gather.tensor_parallel(model, init_device_mesh(device, (dist.get_world_size(),)))
    model.forward = torch.compile(model.forward, dynamic=True)
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt").to(device)
        answer = model.generate(**inputs, max_new_tokens=8, do_sample=False)
        ranks.say(f"{inputs.input_ids.size(1)} tokens: {tokenizer.decode(answer[0])!r}")


if __name__ == "__main__":
    ranks.run(main)
