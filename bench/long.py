"""The peak memory of a training step of Llama 3 8B at long lengths, under `context_parallel`.

It runs as one of 8 ranks on the fake process group, in bfloat16 with FSDP2 and checkpointing, and
without an optimizer. The figure is the peak of CUDA's allocator, with the weights and gradients.
Masks depend on values, so the inputs stay on the host, where the stand-in's kernels do not spoil
them. `accelerate` is torch's context parallelism as Accelerate sets it up, with TRL's chunked loss.
"""

import argparse
import contextlib
import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM, masking_utils

import fused_gather
from bench import measure
from bench.lengths import LLAMA_3_8B, RANKS
from bench.report import add_output_option, hardware, print_table, progress, save_json

DOCUMENT = 32749
# Whose split it is, the tokens, the batch, and whether checkpoints go to the host.
CASES = [
    ("ours", 131_071, "plain", False),
    ("ours", 131_071, "padded", False),
    ("ours", 1_048_573, "packed", False),
    ("ours", 1_048_573, "packed", True),
    ("ours", 1_048_576, "plain", False),
    ("accelerate", 1_048_576, "plain", False),
    ("ours", 1_048_576, "plain", True),
    ("accelerate", 1_048_576, "plain", True),
]
# Each line of the chart: whose split it is, whether checkpoints go to the host, and its lengths.
LINES = {
    "FSDP2 alone": ("none", False, (8_191, 65_535, 131_071)),
    "context_parallel": ("ours", False, (8_191, 262_143, 524_287, 1_048_573)),
    "context_parallel, offloading": ("ours", True, (8_191, 262_143, 524_287, 1_048_573)),
}


@contextlib.contextmanager
def masks_from_the_host(positions: Any, padding: Any) -> Iterator[None]:
    """Transformers' own code makes the mask, from a copy of the inputs that has real values."""
    source = sys.modules[LlamaForCausalLM.__module__]

    def create(config: Any, inputs_embeds: Any, **_: Any) -> Any:
        like = torch.empty(1, inputs_embeds.size(1), 0, device="cpu")
        return masking_utils.create_causal_mask(config, like, padding, None, positions)

    with mock.patch.object(source, "create_causal_mask", create):
        yield


def with_chunked_loss(model: Any) -> Any:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

    def loss(input_ids: Any, position_ids: Any = None) -> Any:
        hidden = model.model(input_ids, position_ids=position_ids)[0][0]
        operands = hidden, model.lm_head.weight, None, input_ids[0]
        return ChunkedLogProbFunction.apply(*operands, 1.0, _CHUNKED_LOGPROB_CHUNK_SIZE)[0]

    model.forward = loss
    return model


def by_accelerate(model: Any, mesh: Any, tokens: torch.Tensor) -> None:
    from accelerate.big_modeling import _attach_context_parallel_hooks
    from torch.distributed.tensor.experimental import context_parallel

    _attach_context_parallel_hooks(with_chunked_loss(model))
    buffers = [tokens.clone(), torch.arange(tokens.size(1), device="cuda")[None]]
    with context_parallel(
        mesh, buffers=buffers, buffer_seq_dims=[1, 1], no_restore_buffers=set(buffers)
    ):
        model(*buffers).sum().backward()


def peak(whose: str, length: int, batch: str, offload: bool, depth: int) -> float:
    gc.collect()
    before = torch.cuda.memory_allocated()  # what earlier cases have left
    config = LlamaConfig(vocab_size=128256, num_hidden_layers=depth, use_cache=False, **LLAMA_3_8B)
    with torch.device("meta"):
        model: Any = LlamaForCausalLM(config).bfloat16()
    model, mesh = model.to_empty(device="cuda"), init_device_mesh("cuda", (RANKS,))
    if whose == "ours":
        fused_gather.context_parallel(model, mesh)
    model.activation_checkpointing_enable(offload=offload)
    for each in (*model.model.layers, model):
        fully_shard(each, mesh=mesh)
    tokens, places = torch.zeros(1, length, dtype=torch.long, device="cuda"), torch.arange(length)
    positions = places[None] % DOCUMENT if batch == "packed" else None
    padding = places[None] < length - 1000 if batch == "padded" else None
    torch.cuda.reset_peak_memory_stats()
    with masks_from_the_host(positions, padding):
        if whose == "ours":
            model(input_ids=tokens, labels=tokens, skip_logits=True).loss.backward()
        elif whose == "accelerate":
            by_accelerate(model, mesh, tokens)
        else:
            with_chunked_loss(model)(tokens).sum().backward()
    fused_gather.disable()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def draw_chart(path: Path, depth: int) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.subplots()
    for label, (whose, offload, lengths) in LINES.items():
        peaks = [peak(whose, length, "plain", offload, depth) for length in lengths]
        progress(f"{label}: {dict(zip(lengths, peaks, strict=True))}")
        axes.plot([length / 1000 for length in lengths], peaks, marker="o", label=label)
    axes.set(xlabel="Thousands of tokens in one sequence", ylabel="Peak GiB on a rank", ylim=0)
    axes.set_title(f"A training step of Llama 3 8B, {depth} blocks, on {RANKS} ranks", fontsize=10)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--cases", type=int, nargs="*", help="by their numbers, from 0")
    parser.add_argument("--chart", type=Path, help="draws memory against length there instead")
    add_output_option(parser)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("there is no CUDA device; put `python -m tests.stand_in` in front")
    measure.join_fake_group(RANKS)
    if args.chart:
        return draw_chart(args.chart, args.blocks)
    rows: list[dict[str, Any]] = []
    for whose, length, batch, offload in [CASES[x] for x in args.cases] if args.cases else CASES:
        found = peak(whose, length, batch, offload, args.blocks)
        row = {"split": whose, "tokens": str(length), "batch": batch, "offload": str(offload)}
        rows.append(row | {"GiB": f"{found:.2f}"})
        progress(str(rows[-1]))
    save_json(args.out / "long.json", hardware("cuda"), rows)
    print(f"\nlong: torch {torch.__version__}, {hardware('cuda')}")
    print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
