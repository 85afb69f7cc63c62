"""The padding of cuDNN's attention changes no value. CPU ranks run the op by its definition."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_gather import gather_unpad
from tests.support.compiling import one_graph_after
from tests.support.gpu_kernels import by_definition, cudnn_on_the_cpu
from tests.support.world import on_ranks

aten = torch.ops.aten


def by_cudnn(query, key, value, bias, is_causal):
    return aten._scaled_dot_product_cudnn_attention(query, key, value, bias, True, 0.0, is_causal)[
        0
    ]


def layer(attend, kind, x, memory, bias):
    size = x.size(1)
    query = gather_unpad(x, 1, size).transpose(1, 2)
    key = (query if memory is None else memory).sin()
    if kind == "one key head":
        key = key[:, :1].expand(-1, 2, -1, -1)
    if kind == "key mask":
        bias = bias.expand(-1, 2, size, -1)
    arguments = query, key, key * 2, bias, kind == "causal"
    if kind == "checkpoint":
        return checkpoint(attend, *arguments, use_reentrant=False).transpose(1, 2).flatten(2)
    return attend(*arguments).transpose(1, 2).flatten(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "batch"),
    [
        pytest.param("mask", 3, marks=pytest.mark.core),
        *(("causal", 1), ("cross", 3), ("key mask", 3), ("one key head", 1), ("checkpoint", 3)),
    ],
)
@on_ranks(1, paths=("staged", "cuda"))
def test_values_and_gradients(world, kind, batch):
    compiled, shapes = torch.compile(layer, fullgraph=True), []
    dtype, tolerance = (torch.float32, 1e-4) if world.device == "cpu" else (torch.bfloat16, 0.1)
    with cudnn_on_the_cpu(shapes):
        for step, size in enumerate((21, 128, 131)):
            x = world.data(batch, size, 2, 16, dtype=dtype).requires_grad_()
            memory = world.data(batch, 2, size + 5, 16, dtype=dtype) if kind == "cross" else None
            rows = {"mask": size, "checkpoint": size, "key mask": 1}.get(kind)
            bias = rows and world.data(batch, 1, rows, size, dtype=dtype, seed=1)
            for tensor, dims in [(x, [1]), (memory, [2]), (bias, [2, 3] if rows != 1 else [3])]:
                if tensor is not None:
                    torch._dynamo.maybe_mark_dynamic(tensor, dims)
            outcomes = []
            for run, attend in [(compiled, by_cudnn), (layer, by_definition)]:
                with one_graph_after(step):
                    result = run(attend, kind, x, memory, bias)
                grad = world.data(*result.shape, dtype=dtype, seed=2)
                outcomes.append((result, *torch.autograd.grad(result, x, grad)))
            assert_close(*outcomes, atol=tolerance, rtol=tolerance)
    if world.device == "cpu":
        assert {length for pair in shapes for length in pair} == {128, 256}
