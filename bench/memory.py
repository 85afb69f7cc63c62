"""The peak activations of a training step of 4 blocks of Llama 3 8B with its loss, in bfloat16.

It runs as the first of 8 ranks on the fake process group. The figure is the peak of CUDA's
allocator, less the parameters and their gradients, which an earlier step has allocated.
"""

import argparse
import gc
import sys
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import fused_gather
from bench import baselines, measure
from bench.lengths import LLAMA_3_8B, RANKS
from bench.report import add_output_option, hardware, print_table, save_json


def peak(split: Any, length: int) -> float:
    gc.collect()
    config = LlamaConfig(vocab_size=128256, num_hidden_layers=4, use_cache=False, **LLAMA_3_8B)
    with torch.device("cuda"):
        model: Any = LlamaForCausalLM(config)
    model = split(model.bfloat16(), init_device_mesh("cuda", (RANKS,)))
    tokens = torch.zeros(1, length, dtype=torch.long, device="cuda")

    def step() -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()

    step()
    result = measure.peak_bytes(step, "cuda") / 2**20
    fused_gather.disable()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_output_option(parser)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("there is no CUDA device; put `python -m tests.stand_in` in front")
    measure.join_fake_group(RANKS)
    baselines.assume_one_document()
    rows: list[dict[str, Any]] = []
    for ours, length, name, theirs, share in [
        (fused_gather.context_parallel, 8191, "unsharded / 8", lambda model, _: model, RANKS),
        (fused_gather.tensor_parallel, 4099, "tp_plan", baselines.by_transformers, 1),
    ]:
        own, other = peak(ours, length), peak(theirs, length) / share
        rows.append(
            {"call": ours.__name__, "tokens": str(length), "MiB": f"{own:.0f}", "beside": name}
            | {"its MiB": f"{other:.0f}", "ratio": f"{own / other:.2f}x"}
        )
    save_json(args.out / "memory.json", hardware("cuda"), rows)
    print(f"\nmemory: torch {torch.__version__}, {hardware('cuda')}")
    print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
