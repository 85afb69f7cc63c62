"""A training step of transformers' Llama under `tensor_parallel`, beside what users do without it.

All run on the staged transport and take turns, each with its loss checked against the unsharded
model's. The others run with fused_gather disabled.
"""

import argparse
import contextlib
import copy
import functools
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import fused_gather
from bench import baselines, measure
from bench.report import print_table

VOCABULARY = 4096
LENGTHS = 301, 454, 517


def llama(heads: int = 8, key_heads: int = 4, width: int = 512) -> Any:
    torch.manual_seed(0)
    sizes: dict[str, Any] = {
        **{"vocab_size": VOCABULARY, "hidden_size": width, "intermediate_size": 1536},
        **{"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": 64},
    }
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes))


def with_padded_heads(model: Any) -> Any:
    """12 and 4 heads in place of 9 and 3. The new ones have zeros as their weights."""
    padded, state = llama(12, 4, model.config.hidden_size), model.state_dict()
    for name, value in padded.state_dict().items():
        more = [a - b for a, b in zip(value.shape, state[name].shape, strict=True)]
        value.copy_(F.pad(state[name], [x for each in reversed(more) for x in (0, each)]))
    return padded


def loss_of(model: Any, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, labels=labels).loss


class Contender:
    def __init__(self, model: Any, split: Any, is_compiled: bool, multiple: int = 1) -> None:
        self.is_ours, self.multiple = split is fused_gather.tensor_parallel, multiple
        device = next(model.parameters()).device.type
        self.model = split(copy.deepcopy(model), init_device_mesh(device, (dist.get_world_size(),)))
        # A function of its own, since Dynamo keeps graphs by code object.
        code = loss_of.__code__.replace(co_name=f"loss_{id(self)}")
        self.loss: Callable[..., Any] = types.FunctionType(code, globals())
        self.loss = torch.compile(self.loss, fullgraph=True) if is_compiled else self.loss

    def setting(self) -> Any:
        fused_gather.disable()
        return fused_gather.enabled() if self.is_ours else contextlib.nullcontext()

    def epoch(self, batches: list[torch.Tensor]) -> list[float]:
        losses = []
        for tokens in batches:
            more = 0, -tokens.size(1) % self.multiple
            inputs = F.pad(tokens, more), F.pad(tokens, more, value=-100)
            for each in inputs:
                torch._dynamo.maybe_mark_dynamic(each, 1)
            self.model.zero_grad()
            losses.append(self.loss(self.model, *inputs))
            losses[-1].backward()
        return [each.item() for each in losses]


def compare(
    case: str, model: Any, contenders: dict[str, Contender], shapes: Any, args: argparse.Namespace
) -> list[list[str]]:
    batches = [torch.randint(VOCABULARY, shape).to(args.device) for shape in shapes]
    expected = [loss_of(model, tokens, tokens).item() for tokens in batches]
    graphs, stats = {}, torch._dynamo.utils.counters["stats"]
    for name, each in contenders.items():
        before = stats["unique_graphs"]
        with each.setting():
            torch.testing.assert_close(each.epoch(batches), expected, atol=1e-4, rtol=1e-4)
        graphs[name] = int(measure.worst(stats["unique_graphs"] - before))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name, each in list(contenders.items()) * args.rounds:
        with each.setting():
            each.epoch(batches)  # a switch empties DTensor's cache of plans
            times[name].append(measure.seconds(functools.partial(each.epoch, batches), args.device))
    return [
        [case, name, str(graphs[name]), *measure.beside(times[name], times["ours"])]
        for name in contenders
    ]


def packed(args: argparse.Namespace) -> list[list[str]]:
    """16 documents in 8,191 tokens under `context_parallel`, beside their whole mask."""
    model = llama().to(args.device)  # seeds all ranks alike
    tokens, places = torch.randint(VOCABULARY, (1, 8191)), torch.arange(8191)
    inputs = {"input_ids": tokens, "labels": tokens, "position_ids": places[None] % 512}
    mask = (places[:, None] // 512 == places // 512).tril()[None, None]
    fused_gather.context_parallel(model, init_device_mesh(args.device, (args.ranks,)))

    def step(**more: torch.Tensor) -> float:
        model.zero_grad()
        loss = model(**{x: y.to(args.device) for x, y in (inputs | more).items()}).loss
        loss.backward()
        return loss.item()

    steps: dict[str, Any] = {
        "ours": step,
        "whole mask": functools.partial(step, attention_mask=mask),
    }
    torch.testing.assert_close(steps["ours"](), steps["whole mask"](), atol=1e-4, rtol=1e-4)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for name, each in list(steps.items()) * args.rounds:
        times[name].append(measure.seconds(each, args.device))
    return [["packed", name, "0", *measure.beside(times[name], times["ours"])] for name in steps]


def run(args: argparse.Namespace) -> None:
    ours, theirs, rows = fused_gather.tensor_parallel, baselines.by_transformers, []
    # A switch would drop the graphs.
    with measure.staged(), mock.patch("torch.compiler.reset"):
        for case in args.cases:
            if case == "packed":
                rows += packed(args)
                continue
            model = (llama(9, 3, 576) if case == "odd heads" else llama()).to(args.device)
            is_compiled = case == "compiled"
            contenders = {"ours": Contender(model, ours, is_compiled)}
            if case == "odd heads":
                padded = with_padded_heads(model).to(args.device)
                contenders["tp_plan, heads padded"] = Contender(padded, theirs, False)
                contenders["ours, heads padded"] = Contender(padded, ours, False)
            else:
                contenders["tp_plan"] = Contender(model, theirs, is_compiled)
            if is_compiled:
                stock = baselines.by_sequence_parallelism
                contenders["stock, padded"] = Contender(model, stock, True, dist.get_world_size())
            shapes = [(1, 2048)] if case == "odd heads" else [(2, each) for each in LENGTHS]
            rows += compare(case, model, contenders, shapes, args)
    if dist.get_rank() == 0:
        print(f"\ntraining: torch {torch.__version__}, {measure.describe_ranks(args.device)}")
        print_table(["case", "variant", "graphs", "time", "beside ours, and its quartiles"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = ["compiled", "eager", "odd heads", "packed"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    measure.launch(functools.partial(run, args), args.ranks, args.device)


if __name__ == "__main__":
    main()
