"""Splits two small models over real ranks, with stock torch and with fused_gather."""

import copy
import functools
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fused_gather
from fused_gather._cli.reference_model import VOCABULARY, OddHeads, ReferenceModel
from fused_gather._torch import names

CASES = [(2, length) for length in (100, 200, 101)]


def _say(line: str = "") -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def _output_shape(graph: torch.fx.GraphModule) -> str:
    """The traced output's shape, with the symbols of the tokens' shape named."""
    inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    tokens = next(x for x in inputs if isinstance(x, torch.Tensor) and x.dtype == torch.int64)
    shape = str(list(graph.graph.output_node().args[0][0].meta["example_value"].shape))  # type: ignore[index, union-attr]
    for symbol, name in zip(tokens.shape, ("batch", "s"), strict=True):
        if isinstance(symbol, torch.SymInt):
            shape = re.sub(rf"\b{symbol}\b", name, shape)
    return shape


def _run(name: str, mesh: DeviceMesh) -> tuple[str, list[str]]:
    """The symbolic output shape, and a verdict for each case."""
    torch.manual_seed(0)
    unsharded = ReferenceModel().to(mesh.device_type)
    shapes = []

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        shapes.append(_output_shape(graph))
        return names.lookup_backend("inductor")(graph, list(inputs))

    sharded = copy.deepcopy(unsharded).parallelize(mesh)
    compiled = torch.compile(sharded, backend=backend, dynamic=True, fullgraph=True)
    verdicts = []
    for batch, length in CASES:
        _say(f"  {name}: batch {batch}, length {length}")
        tokens = torch.randint(VOCABULARY, (batch, length)).to(mesh.device_type)
        expected = unsharded(tokens).chunk(mesh.size(), dim=1)[mesh.get_local_rank()]
        verdicts.append(_verdict(functools.partial(compiled, tokens), expected, mesh))
    return shapes[0], verdicts


def _run_odd_heads(split: Callable[..., Any], mesh: DeviceMesh) -> str:
    torch.manual_seed(0)
    unsharded, x = OddHeads().to(mesh.device_type), torch.randn(2, 101, 72).to(mesh.device_type)
    plan = {"[qkv]*": ColwiseParallel(), "out": RowwiseParallel()}
    model = split(copy.deepcopy(unsharded), mesh, plan)
    return _verdict(lambda: model(x), unsharded(x), mesh)


def _verdict(run: Callable[[], torch.Tensor], expected: torch.Tensor, mesh: DeviceMesh) -> str:
    try:
        actual = run()
        right = actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-4)
        verdict = "ok" if right else "WRONG"
    except Exception as error:
        if fused_gather.is_enabled():
            raise
        verdict = f"FAILS ({type(error).__name__})"
    everyone: list[Any] = [None] * mesh.size()
    dist.all_gather_object(everyone, verdict)
    return next((other for other in everyone if other != "ok"), "ok")


def _rank_main(rank: int, num_ranks: int, init_method: str) -> None:
    if 8 % num_ranks != 0:
        sys.exit(f"the demo splits 8 heads over its ranks, but has {num_ranks}; use 1, 2, 4 or 8")
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", num_ranks))
    cuda = torch.cuda.device_count() >= ranks_here
    if cuda:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)))
    backend = "nccl" if cuda else "gloo"
    dist.init_process_group(backend, init_method, rank=rank, world_size=num_ranks)
    mesh = init_device_mesh("cuda" if cuda else "cpu", (num_ranks,))
    _say(f"torch {torch.__version__}, {num_ranks} ranks on {backend}; compiling with Inductor")

    with torch.no_grad():
        # The table reports stock's failure; its logged traceback would only bury that.
        logging.disable(logging.ERROR)
        # Stock torch can load another rank's graph from this cache, and then abort.
        with names.functorch_config.patch(enable_autograd_cache=False):
            stock_shape, stock = _run("stock", mesh)
        stock.append(_run_odd_heads(parallelize_module, mesh))
        logging.disable(logging.NOTSET)
        with fused_gather.enabled():
            fused_shape, fused = _run("fused_gather", mesh)
            fused.append(_run_odd_heads(fused_gather.tensor_parallel, mesh))

    rows: list[tuple[str, ...]] = [
        ("", "stock torch", "fused_gather"),
        ("output shape", stock_shape, fused_shape),
    ]
    labels = [*(f"batch {b}, length {s}" for b, s in CASES), "9 and 3 heads, eager"]
    rows += zip(labels, stock, fused, strict=True)
    width = max(len(row[1]) for row in rows)
    _say()
    for label, left, right in rows:
        _say(f"{label:<24}{left:<{width + 3}}{right}")
    dist.barrier()  # gloo can abort if Python exits while it still holds a tensor
    dist.destroy_process_group()
    if set(fused) != {"ok"}:
        sys.exit(1)


def main() -> None:
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:  # under torchrun
        _rank_main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://")
        return
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank_main, (2, f"file://{folder}/store"), nprocs=2)
