"""Inductor's GPU code generation, without a GPU, up to where Triton would compile its output."""

import copy
from unittest import mock

import pytest
import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, ir, scheduler
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.graph import GraphLowering


class Generated(BaseException):
    pass


def generate_only(lowering):
    assert "@triton.jit" in lowering.codegen()[0].value
    raise Generated


def generate_and_interpret(module, inputs, **options):
    interpreted = make_boxed_func(torch.fx.GraphModule(module, copy.deepcopy(module.graph)))
    with (
        torch._inductor.config.patch(cpu_backend="triton", fx_graph_cache=False),
        # Loops are merged and fused in another order on a GPU.
        mock.patch.object(ir, "is_gpu", lambda _: True),
        mock.patch.object(scheduler, "is_gpu", lambda _: True),
        mock.patch.object(scheduler.Scheduler, "create_backend", lambda s, _: TritonScheduling(s)),
        mock.patch("torch.utils._triton.triton_hash_with_backend", str),
        mock.patch.object(GraphLowering, "compile_to_module", generate_only),
        pytest.raises(Generated),
    ):
        compile_fx.compile_fx_inner(module, inputs, **options)
    return interpreted


def compile_as_on_a_gpu(function):
    def backend(graph, inputs):
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx.compile_fx(graph, inputs, inner_compile=generate_and_interpret)

    return torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
