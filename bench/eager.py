"""The host's time for a split model's eager step: 8 blocks of Llama 3 8B, as one rank of 8.

Run it on the stand-in, whose kernels take no time. Contenders take turns, and a ratio is to the
unsplit model in the same round.
"""

import argparse
import gc
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import fused_gather
from bench import baselines, measure
from bench.lengths import LLAMA_3_8B, RANKS, fresh_lengths
from bench.report import add_output_option, hardware, print_table, save_json

KNOWN = 2047
CONTENDERS: dict[str, Any] = {
    "unsplit": lambda model, _: model,
    "tp_plan": baselines.by_transformers,
    "context_parallel": fused_gather.context_parallel,
    "tensor_parallel": fused_gather.tensor_parallel,
}


def build(split: Any, num_blocks: int = 8) -> Any:
    config = LlamaConfig(vocab_size=128256, num_hidden_layers=num_blocks, **LLAMA_3_8B)
    with torch.device("cuda"):
        model: Any = LlamaForCausalLM(config)
    return split(model.bfloat16(), init_device_mesh("cuda", (RANKS,)))


def train(model: Any, length: int) -> Callable[[], object]:
    tokens = torch.zeros(1, length, dtype=torch.long, device="cuda")
    model.train().zero_grad()
    return lambda: model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()


def decode(model: Any, length: int = 64) -> Callable[[], object]:
    tokens = torch.zeros(1, length, dtype=torch.long, device="cuda")
    with torch.no_grad():
        cache = model.eval()(input_ids=tokens).past_key_values
    step = torch.no_grad()(lambda: model(input_ids=tokens[:, :1], past_key_values=cache))
    step()
    return step


def seconds(name: str, prepare: Callable[[], Callable[[], object]]) -> float:
    """Transformers' own split runs on stock torch."""
    is_ours = hasattr(fused_gather, name)
    if is_ours != fused_gather.is_enabled():
        (fused_gather.enable if is_ours else fused_gather.disable)()
    step = prepare()
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def kept_bytes(name: str, count: int) -> int:
    """What Python holds after that many new lengths, beyond what it held after 200 earlier ones."""
    model, lengths = build(CONTENDERS[name], 1), fresh_lengths(count + 200)
    tracemalloc.start()
    for index, length in enumerate(lengths):
        if index == 200:
            gc.collect()
            before = tracemalloc.get_traced_memory()[0]
        train(model, length)()
    gc.collect()
    after = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return after - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--lengths", type=int, default=2000, help="for the memory that they keep")
    add_output_option(parser)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("there is no CUDA device; put `python -m tests.stand_in` in front")
    measure.join_fake_group(RANKS)
    baselines.assume_one_document()
    models = {name: build(split) for name, split in CONTENDERS.items()}
    gc.freeze()
    times: dict[str, dict[str, list[float]]] = {name: {} for name in models}
    for length in fresh_lengths(args.rounds):
        for name, model in models.items():
            cases: dict[str, Any] = {
                "warm-up": lambda x=model: train(x, KNOWN),
                "known": lambda x=model: train(x, KNOWN),
                "new": lambda x=model, s=length: train(x, s),
                "decode": lambda x=model, s=length: decode(x, s // 16),
            }
            for case, prepare in cases.items():
                times[name].setdefault(case, []).append(seconds(name, prepare))

    rows: list[dict[str, Any]] = []
    for name, own in times.items():
        row = {"model": name}
        for case, other, label in [
            ("known", times["unsplit"]["known"], "to unsplit"),
            ("new", own["known"], "to known"),
            ("decode", times["tp_plan"]["decode"], "to tp_plan"),
        ]:
            row[case], row[label] = measure.beside(own[case], other)
        is_measured = hasattr(fused_gather, name) and args.lengths > 0
        row["KiB kept"] = f"{kept_bytes(name, args.lengths) / 1024:.0f}" if is_measured else ""
        rows.append(row)
    save_json(args.out / "eager.json", hardware("cuda"), rows)
    print(f"\neager: torch {torch.__version__}, {hardware('cuda')}")
    print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
