"""Trains the Llama-style model on a stream of lengths, with stock torch and with fused_gather.

Each run has new processes and an empty compile cache.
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

import fused_gather
from bench import measure
from bench.report import add_output_option, hardware, plot, print_table, progress, save_json
from examples import llama

BATCH, VOCABULARY, WIDTH = 4, 1024, 256


def train(device: str, lengths: list[int], fused: bool, result_file: Path) -> None:
    logging.disable(logging.ERROR)  # the table reports a failure
    torch.manual_seed(0)
    unsharded = llama.Llama(VOCABULARY, WIDTH, head_dim=32).to(device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    batches = [torch.randint(VOCABULARY, (BATCH, length + 1)).to(device) for length in lengths]
    torch.compile(torch.sin)(torch.ones(8, device=device))  # Inductor's one-time set-up
    if fused:
        fused_gather.enable()
    torch.compiler.reset()
    model = llama.parallelize(copy.deepcopy(unsharded), mesh)
    model.compile(fullgraph=True)
    losses: list[float] = []

    def epoch() -> float:
        losses.clear()
        dist.barrier()
        start = time.perf_counter()
        for tokens in batches:
            model.zero_grad()
            loss = llama.next_token_loss(model, tokens)
            loss.backward()
            losses.append(loss.item())
        return measure.worst(time.perf_counter() - start)

    first = epoch()
    steady = statistics.median(epoch() for _ in range(5))
    with torch.no_grad():
        expected = [llama.next_token_loss(unsharded, tokens).item() for tokens in batches]
    result = {
        "graphs": measure.worst(sum(FRAME_COMPILE_COUNTER.values())),
        "compile s": first - steady,
        "step ms": steady / len(batches) * 1e3,
        "peak MiB": measure.worst(measure.peak_bytes(epoch, device)) / 2**20,
        "correct": torch.allclose(torch.tensor(losses), torch.tensor(expected), atol=1e-4),
    }
    if dist.get_rank() == 0:
        result_file.write_text(json.dumps(result))


def run(args: argparse.Namespace, lengths: list[int], variant: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        os.environ["FUSED_GATHER_TRANSPORT"] = "staged" if "staged" in variant else "auto"
        result_file = Path(folder, "result.json")
        main = functools.partial(train, args.device, lengths, variant != "stock", result_file)
        try:
            measure.launch(main, args.ranks, args.device)
        except ProcessException as error:
            if variant != "stock":
                raise
            kinds = [line.split(":")[0] for line in str(error).splitlines() if "Error: " in line]
            return {"correct": f"fails ({kinds[-1].split('.')[-1] if kinds else 'aborts'})"}
        return json.loads(result_file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--streams", nargs="+", choices=["mixed", "even"], default=["mixed", "even"]
    )
    add_output_option(parser)
    args = parser.parse_args()
    mixed = random.Random(0).sample(range(64, 256), 16)
    streams = {"mixed": mixed, "even": [length - length % args.ranks for length in mixed]}
    variants = ["stock", "fused"] + (["fused, staged"] if args.device == "cpu" else [])
    results = []
    for stream in args.streams:
        for variant in variants:
            progress(f"{stream} lengths, {variant}")
            results.append(
                {"lengths": stream, "variant": variant} | run(args, streams[stream], variant)
            )

    setup = f"{args.ranks} ranks, {hardware(args.device)}, float32"
    title = f"training: torch {torch.__version__}, {setup}"
    columns = ["lengths", "variant", "graphs", "compile s", "step ms", "peak MiB", "correct"]
    cells = [[result.get(column, "") for column in columns] for result in results]
    print(f"\n{title}")
    print_table(
        columns, [[f"{x:.1f}" if type(x) is float else str(x) for x in row] for row in cells]
    )
    save_json(args.out / "training.json", setup, results)
    figures = {
        f"{column}, {stream}": {
            r["variant"]: r[column] for r in results if r["lengths"] == stream and column in r
        }
        for column in columns[2:6]
        for stream in args.streams
    }
    plot(args.out / "training.png", title, "less is better", figures)
    if any(result["correct"] is not True for result in results if result["variant"] != "stock"):
        sys.exit("some results were wrong")


if __name__ == "__main__":
    main()
