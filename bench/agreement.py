"""What the comparison of the ranks' inputs, generators and weights adds to a split model's step.

The model has Llama 3 8B's 32 blocks at a tiny width, so a step is only its host time and its
collectives. A real one takes longer, and the comparison does not.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import fused_gather
from bench import measure
from bench.report import add_output_option, print_table, save_json
from fused_gather._models.agreement import Agreement

SIZES: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8}


def timed(step: Callable[[], object], device: str) -> tuple[float, float]:
    """The medians of the comparison and of the whole step, on the slowest rank."""
    check, checks = Agreement.check, []

    def timed_check(*args: Any) -> None:
        start = time.perf_counter()
        check(*args)
        checks.append(time.perf_counter() - start)

    step()
    with mock.patch.object(Agreement, "check", timed_check):
        steps = [measure.seconds(step, device) for _ in range(7)]
    return measure.worst(statistics.median(checks)), statistics.median(steps)


def steps_of(call: Any, length: int, device: str) -> dict[str, Callable[[], object]]:
    config = LlamaConfig(vocab_size=128, num_hidden_layers=32, use_cache=False, **SIZES)
    model: Any = LlamaForCausalLM(config)
    call(model.to(device, torch.bfloat16), init_device_mesh(device, (dist.get_world_size(),)))
    tokens = torch.arange(length, device=device)[None] % 128
    return {
        "training": lambda: model(input_ids=tokens, labels=tokens).loss.backward(),
        "one token": torch.no_grad()(lambda: model(input_ids=tokens[:, :1])),
    }


def run(args: argparse.Namespace) -> None:
    rows: list[dict[str, Any]] = []
    with measure.staged():
        for call in (fused_gather.context_parallel, fused_gather.tensor_parallel):
            for name, step in steps_of(call, args.length, args.device).items():
                check, whole = timed(step, args.device)
                rows.append(
                    {"call": call.__name__, "step": name, "step ms": f"{whole * 1e3:.0f}"}
                    | {"comparison ms": f"{check * 1e3:.2f}", "share": f"{check / whole:.2%}"}
                )
    if dist.get_rank() == 0:
        save_json(args.out / "agreement.json", measure.describe_ranks(args.device), rows)
        print(f"\nagreement: torch {torch.__version__}, {measure.describe_ranks(args.device)}")
        print_table(list(rows[0]), [list(row.values()) for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--length", type=int, default=255)
    add_output_option(parser)
    args = parser.parse_args()
    measure.launch(functools.partial(run, args), 2, args.device)


if __name__ == "__main__":
    main()
