"""A compiled Llama's prefill and decode, with stock torch at padded lengths and with fused_gather.

They are compiled first, and then take turns.
"""

import argparse
import copy
import functools
import statistics
import time
import types
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fused_gather
from bench import baselines, measure
from bench.report import add_output_option, hardware, print_table, save_json
from bench.training import VOCABULARY, llama

PROMPTS, NEW_TOKENS, ROUNDS = (201, 77, 131), 8, 15


def step(model: Any, tokens: torch.Tensor, cache: Any) -> Any:
    output = model(input_ids=tokens, cache=cache, use_cache=True)
    return output.logits, output.cache


def generate(run: Any, model: Any, tokens: torch.Tensor) -> tuple[float, float, torch.Tensor]:
    """The seconds of the prefill and of each later token, and the last logits."""
    dist.barrier()
    times, cache = [time.perf_counter()], None
    for index in range(1 + NEW_TOKENS):
        # Stock torch cannot trace a token whose stride changes with the prompt.
        token = tokens[:, index - 1].clone(memory_format=torch.contiguous_format)[:, None]
        logits, cache = run(model, token if index else tokens, cache)
        measure.synchronize(tokens.device.type)
        times.append(time.perf_counter())
    return times[1] - times[0], (times[-1] - times[1]) / NEW_TOKENS, logits


@torch.no_grad()
def compare(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    unsharded, n = llama().eval().to(args.device), dist.get_world_size()
    mesh = init_device_mesh(args.device, (n,))
    models = {"stock, padded": baselines.by_sequence_parallelism(copy.deepcopy(unsharded), mesh)}
    prompts = {
        "stock, padded": [-(-length // n) * n for length in PROMPTS],
        "ours": list(PROMPTS),
    }
    rows = {
        name: [torch.randint(VOCABULARY, (1, s)).to(args.device) for s in lengths]
        for name, lengths in prompts.items()
    }
    runs, correct = {}, {}
    for name in rows:
        if name == "ours":
            with mock.patch("torch.compiler.reset"):  # it would drop stock torch's graphs
                models[name] = fused_gather.tensor_parallel(copy.deepcopy(unsharded), mesh)
        # A function of its own, since Dynamo keeps graphs by code object.
        function = types.FunctionType(step.__code__.replace(), globals())
        runs[name] = torch.compile(function, fullgraph=True)
        correct[name] = all(
            torch.allclose(
                generate(runs[name], models[name], x)[2], generate(step, unsharded, x)[2], atol=1e-3
            )
            for x in rows[name]
        )
    times: dict[str, list[Any]] = {name: [] for name in rows}
    for name in list(rows) * ROUNDS:
        each = [generate(runs[name], models[name], x)[:2] for x in rows[name]]
        times[name].append([measure.worst(statistics.mean(x)) for x in zip(*each, strict=True)])
    results = [
        {"variant": name, "correct": correct[name]}
        | {
            f"{phase} ms": round(statistics.median(x) * 1e3, 2)
            for phase, x in zip(("prefill", "decode"), zip(*times[name], strict=True), strict=True)
        }
        for name in rows
    ]
    if dist.get_rank() == 0:
        setup = f"{n} ranks, {hardware(args.device)}, float32"
        print(f"\ngeneration: torch {torch.__version__}, {setup}")
        print_table(list(results[0]), [list(map(str, each.values())) for each in results])
        save_json(args.out / "generation.json", setup, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    add_output_option(parser)
    args = parser.parse_args()
    measure.launch(functools.partial(compare, args), args.ranks, args.device)


if __name__ == "__main__":
    main()
