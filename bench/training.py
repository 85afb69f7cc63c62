"""Trains a Llama on a stream of lengths, with stock torch and with fused_gather.

Stock torch gets each batch padded to a multiple of the ranks, or as it is, which only newer
versions can run. Each run has new processes and an empty compile cache.
"""

import argparse
import copy
import functools
import json
import logging
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._dynamo.convert_frame import FRAME_COMPILE_COUNTER
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing.spawn import ProcessException
from transformers import LlamaConfig, LlamaForCausalLM

import fused_gather
from bench import measure
from bench.report import add_output_option, hardware, plot, print_table, progress, save_json
from examples import finetune, llama

BATCH, VOCABULARY, WIDTH = 4, 1024, 256
LENGTHS = random.Random(0).sample(range(64, 256), 16)
# On a GPU the two of ours are the same.
OURS = ["ours", "staged"]
VARIANTS = ["padded", "unpadded", *OURS]


def transformers_llama() -> Any:
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": 2}
    widths = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 3 * WIDTH}
    return LlamaForCausalLM(LlamaConfig(**heads, **widths))  # type: ignore[arg-type]


def transformers_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return finetune.loss_of(model, tokens[:, :-1].contiguous())


# How to make each, shard it and find its loss.
MODELS: dict[str, Any] = {
    "example": (
        functools.partial(llama.Llama, VOCABULARY, WIDTH, head_dim=32),
        llama.parallelize,
        llama.next_token_loss,
    ),
    "transformers": (transformers_llama, plan.parallelize, transformers_loss),
}


def train(name: str, device: str, variant: str, result_file: Path) -> None:
    logging.disable(logging.ERROR)  # the table reports a failure
    torch.manual_seed(0)
    make, parallelize, loss_of = MODELS[name]
    unsharded, n = make().to(device), dist.get_world_size()
    mesh = init_device_mesh(device, (n,))
    lengths = [-(-length // n) * n for length in LENGTHS] if variant == "padded" else LENGTHS
    batches = [torch.randint(VOCABULARY, (BATCH, length + 1)).to(device) for length in lengths]
    torch.compile(torch.sin)(torch.ones(8, device=device))  # Inductor's one-time set-up
    if variant in OURS:
        fused_gather.enable(keep_sharded=True)
    torch.compiler.reset()
    # Stock torch needs its plan to keep DTensors too: the model takes its positions from a shape.
    with fused_gather.enabled(keep_sharded=True):
        model = parallelize(copy.deepcopy(unsharded), mesh)
    model.compile(fullgraph=True)
    losses: list[float] = []

    def epoch() -> float:
        losses.clear()
        dist.barrier()
        start = time.perf_counter()
        for tokens in batches:
            model.zero_grad()
            loss = loss_of(model, tokens)
            loss.backward()
            losses.append(loss.item())
        return measure.worst(time.perf_counter() - start)

    first = epoch()
    steady = statistics.median(epoch() for _ in range(5))
    with torch.no_grad():
        expected = [loss_of(unsharded, tokens).item() for tokens in batches]
    result = {
        "graphs": measure.worst(sum(FRAME_COMPILE_COUNTER.values())),
        "compile s": first - steady,
        "step ms": steady / len(batches) * 1e3,
        "peak MiB": measure.worst(measure.peak_bytes(epoch, device)) / 2**20,
        "correct": torch.allclose(torch.tensor(losses), torch.tensor(expected), atol=1e-4),
    }
    if dist.get_rank() == 0:
        result_file.write_text(json.dumps(result))


def run(args: argparse.Namespace, name: str, variant: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        os.environ["FUSED_GATHER_TRANSPORT"] = "staged" if "staged" in variant else "auto"
        result_file = Path(folder, "result.json")
        main = functools.partial(train, name, args.device, variant, result_file)
        try:
            measure.launch(main, args.ranks, args.device)
        except ProcessException as error:
            if variant in OURS:
                raise
            kinds = [line.split(":")[0] for line in str(error).splitlines() if "Error: " in line]
            return {"correct": f"fails ({kinds[-1].split('.')[-1] if kinds else 'aborts'})"}
        return json.loads(result_file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    add_output_option(parser)
    args = parser.parse_args()
    results = []
    for name in args.models:
        for variant in args.variants:
            results.append({"model": name, "variant": variant} | run(args, name, variant))
            progress(str(results[-1]))

    setup = f"{args.ranks} ranks, {hardware(args.device)}, float32"
    title = f"training: torch {torch.__version__}, {setup}"
    columns = ["model", "variant", "graphs", "compile s", "step ms", "peak MiB", "correct"]
    cells = [[result.get(column, "") for column in columns] for result in results]
    print(f"\n{title}")
    print_table(
        columns, [[f"{x:.1f}" if type(x) is float else str(x) for x in row] for row in cells]
    )
    save_json(args.out / "training.json", setup, results)
    figures = {
        f"{column}, {name}": {
            r["variant"]: r[column] for r in results if r["model"] == name and column in r
        }
        for column in columns[2:6]
        for name in args.models
    }
    plot(args.out / "training.png", title, "less is better", figures)
    if any(result["correct"] is not True for result in results if result["variant"] in OURS):
        sys.exit("some results were wrong")


if __name__ == "__main__":
    main()
