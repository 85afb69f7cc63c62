"""cuDNN's attention, padded and merged. CPU ranks run the op by its definition."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from bench.measure import join_fake_group
from fused_gather import attention, gather_unpad
from fused_gather._collectives.attention import cudnn
from tests.attention.test_attention import check
from tests.support.compiling import one_graph_after
from tests.support.gpu_kernels import by_definition, cudnn_on_the_cpu, gpu_branches
from tests.support.world import on_ranks, on_the_stand_in

aten = torch.ops.aten


def by_cudnn(query, key, value, bias, is_causal):
    return aten._scaled_dot_product_cudnn_attention(query, key, value, bias, True, 0.0, is_causal)[
        0
    ]


@torch.compiler.allow_in_graph
def in_two_calls(query, key, value):
    """Below Dynamo, as within `attention`."""
    return cudnn.LowerRight.apply(query, key, value, 0.0, None)


def layer(attend, kind, x, memory, bias):
    size = x.size(1)
    query = gather_unpad(x, 1, size).transpose(1, 2)
    key = (query if memory is None else memory).sin()
    if kind == "one key head":
        key = key[:, :1].expand(-1, 2, -1, -1)
    if kind == "key mask":
        bias = bias.expand(-1, 2, size, -1)
    if kind == "late" and attend is by_cudnn:
        return in_two_calls(query[:, :, size // 2 :], key, key * 2).flatten(2)
    if kind == "late":
        return by_definition(query, key, key * 2, None, True)[:, :, size // 2 :].flatten(2)
    arguments = query, key, key * 2, bias, kind == "causal"
    if kind == "checkpoint":
        return checkpoint(attend, *arguments, use_reentrant=False).transpose(1, 2).flatten(2)
    return attend(*arguments).transpose(1, 2).flatten(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "batch"),
    [
        pytest.param("mask", 3, marks=pytest.mark.core),
        pytest.param("late", 3, marks=pytest.mark.core),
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
        assert {length for pair in shapes for length in pair} == (
            {128} if kind == "late" else {128, 256}
        )


@pytest.mark.core
@on_ranks(2, paths=("staged", "cuda"))
def test_late_causal_queries_in_two_calls(world):
    shapes, dtype = [], torch.float32 if world.device == "cpu" else torch.bfloat16
    chosen = mock.patch.object(cudnn, "is_chosen", return_value=True)
    with gpu_branches(world), cudnn_on_the_cpu(shapes), chosen:
        for heads, scale in [((5, 1), None), ((9, 3), 0.3)]:
            check(world, heads, 137, d=64, value_d=64, dtype=dtype, scale=scale, is_causal=True)
    assert shapes or world.device == "cuda"


class Backends(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names |= {x for x in ("cudnn", "flash", "efficient") if x in op.__name__}
        return op(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.core
@on_the_stand_in
def test_each_piece_gets_the_backend_of_the_unsplit_call(world):
    join_fake_group(8, 7)
    options = {"dtype": torch.bfloat16, "device": "cuda", "requires_grad": True}
    whole, own = ([torch.empty(1, x, n, 128, **options) for x in (28, 4, 4)] for n in (4096, 512))
    compiled, found = torch.compile(attention, backend="aot_eager", fullgraph=True), []
    cudnn_first = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    for order, run in [(None, attention), (cudnn_first[1:], attention), (cudnn_first, compiled)]:
        with sdpa_kernel(order, set_priority=True) if order else contextlib.nullcontext():
            with Backends() as theirs:
                F.scaled_dot_product_attention(*whole, is_causal=True, enable_gqa=True)
            result = run(*own, 4096, is_causal=True)
            with Backends() as ours:
                result.sum().backward()
        assert ours.names == theirs.names, order
        found.append(ours.names)
    assert found[1:] == [{"flash"}, {"cudnn"}]
