"""Inductor's GPU code generation takes our symbolic sizes. It differs from the CPU's, and can be
run without a GPU up to the point where Triton would compile its output."""

import copy
import inspect
from unittest import mock

import pytest
import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, ir, scheduler, tiling_utils
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.graph import GraphLowering
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close
from torch.utils._triton import has_triton_package

import fused_gather
from tests.support.models import check_reference_step, reference_models
from tests.support.world import on_ranks

pytestmark = [
    pytest.mark.core,
    pytest.mark.skipif(not has_triton_package(), reason="needs triton"),
]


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


def forget_earlier_tests():
    tiling_utils.get_pw_red_splits = inspect.unwrap(tiling_utils.get_pw_red_splits)


@pytest.mark.slow
@on_ranks(2, paths=("staged",))
def test_the_reference_model(world):
    forget_earlier_tests()
    fused_gather.enable()
    sharded, unsharded = reference_models(world)
    check_reference_step(world, compile_as_on_a_gpu(sharded), unsharded, batch=2, length=101)


def normalize(x):
    return torch.nn.functional.rms_norm(x, [64])


@on_ranks(2, paths=("staged",))
def test_a_length_that_is_a_difference_or_a_sum_without_the_switch(world):
    full = world.data(3, 11, 64).requires_grad_()
    shard = full.detach().split([4, 7], 1)[world.rank].clone().requires_grad_()
    forget_earlier_tests()
    taken = compile_as_on_a_gpu(lambda x: normalize(fused_gather.take_shard(x, 1)))
    assert_close(taken(full), world.shard(normalize(full), 1))
    forget_earlier_tests()
    gathered = compile_as_on_a_gpu(lambda x, n: normalize(fused_gather.gather_ragged(x, 1, n)))
    assert_close(gathered(shard, [4, 7]), normalize(full))


@on_ranks(2, paths=("staged",))
def test_a_graph_that_only_slices_a_dtensor(world):
    forget_earlier_tests()
    fused_gather.enable()
    full = world.data(3, 11, 64)
    replicated = world.distribute(full, Replicate()).requires_grad_()
    compiled = compile_as_on_a_gpu(
        lambda x: normalize(x.redistribute(placements=[Shard(1)]).to_local())
    )
    assert_close(compiled(replicated), world.shard(normalize(full), 1))
