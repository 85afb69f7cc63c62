"""Counts async TP's pipelines in a training step, on one rank of the fake process group.

Stock torch gets a static, even length, or from 2.16 the uneven, dynamic one that we get. Inductor's
graph passes run, and no code is generated.
"""

import argparse
import collections
import copy
import os
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.virtualized import V
from torch.distributed import _symmetric_memory
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import fused_gather
from bench import baselines, measure
from bench.report import print_table
from bench.training import VOCABULARY, llama, loss_of
from examples.llama import next_token_loss
from fused_gather._torch import symmetric_memory

RANKS = 8
KINDS = [
    ("symm_mem.fused_all_gather_matmul", "fused_gather._pipelined_gather_matmul"),
    ("symm_mem.fused_matmul_reduce_scatter", "fused_gather._pipelined_matmul_reduce_scatter"),
]
VARIANTS = ["padded", "unpadded", "ours"] if torch.__version__ >= "2.16" else ["padded", "ours"]


def torchtitan_llama() -> Any:
    from torchtitan.models.llama3 import Transformer, TransformerModelArgs

    return Transformer(TransformerModelArgs(dim=256, n_layers=2, n_heads=8, vocab_size=VOCABULARY))


def torchtitan_plan(model: Any, mesh: DeviceMesh) -> Any:
    from torchtitan.models.llama3.infra.parallelize import apply_tp

    apply_tp(model, mesh, loss_parallel=False, enable_float8_tensorwise_tp=False)
    return model


def transformers_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    tokens = tokens[:, :-1].contiguous()
    torch._dynamo.maybe_mark_dynamic(tokens, 1)
    return loss_of(model, tokens, tokens)


# How to make each, split it for stock torch, and find its loss.
MODELS: dict[str, Any] = {
    "transformers": (lambda: llama(8, 8), baselines.by_sequence_parallelism, transformers_loss),
    "torchtitan": (torchtitan_llama, torchtitan_plan, next_token_loss),
}


def count(name: str, mesh: DeviceMesh, batch: int, variant: str) -> str:
    counts: collections.Counter[str] = collections.Counter()

    def run_passes(module: torch.fx.GraphModule, inputs: Any, **_: Any) -> Any:
        unfused = make_boxed_func(torch.fx.GraphModule(module, copy.deepcopy(module.graph)))
        with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            view_to_reshape(module)
            post_grad_passes(module, is_inference=False)
        counts.update(str(node.target) for node in module.graph.nodes)
        return unfused

    def backend(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        return compile_fx.compile_fx(graph, inputs, inner_compile=run_passes)

    make, parallelize, find_loss = MODELS[name]
    if (name, variant) == ("transformers", "ours"):
        parallelize = fused_gather.tensor_parallel
    with fused_gather.enabled(keep_sharded=name == "torchtitan"):
        model = parallelize(make(), mesh)
    if variant == "ours":
        fused_gather.enable(keep_sharded=name == "torchtitan")
    model.compile(backend=backend, fullgraph=True, dynamic=False if variant == "padded" else None)
    tokens = torch.randint(VOCABULARY, (batch, 1 + (128 if variant == "padded" else 125)))
    find_loss(model, tokens).backward()
    fused_gather.disable()
    return " + ".join(str(sum(counts[f"{op}.default"] for op in kind)) for kind in KINDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # `pip install torchtitan==0.2.2` brings much else.
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["transformers"])
    parser.add_argument("--batches", nargs="+", type=int, default=[4, 1])
    args = parser.parse_args()
    os.environ["FUSED_GATHER_TRANSPORT"] = "staged"
    measure.join_fake_group(RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    with (
        _symmetric_memory._test_mode(),
        mock.patch.object(symmetric_memory, "exists_on", lambda _: True),
        mock.patch.object(symmetric_memory, "connects", lambda *_: False),
        torch._inductor.config.patch(_micro_pipeline_tp=True, force_disable_caches=True),
    ):
        rows = [
            [name, str(batch), *(count(name, mesh, batch, variant) for variant in VARIANTS)]
            for name in args.models
            for batch in args.batches
        ]
    print(f"\npipelined gathers + reduce-scatters: torch {torch.__version__}")
    print_table(["model", "batch", *VARIANTS], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
