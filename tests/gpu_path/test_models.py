"""A split model on the stand-in: its waits, its gathers and its crashes, and no values."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import _random

from bench.lengths import counts_of
from bench.measure import join_fake_group
from fused_gather import attention, context_parallel, tensor_parallel
from tests.models.families import Block, each_call, logged_gathers, plan_for, tiny
from tests.support.errors import assert_says, error_of
from tests.support.world import on_ranks, on_the_stand_in

slow, core = pytest.mark.slow, pytest.mark.core


def split(call, model, *plan, num_ranks=8):
    join_fake_group(num_ranks, num_ranks - 1)
    return call(model.cuda(), init_device_mesh("cuda", (num_ranks,)), *plan)


def with_dropout():
    return nn.Sequential(Block(), Block(lambda _, x: nn.functional.dropout(x) + torch.rand_like(x)))


@core
@each_call
@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=slow)])
@on_the_stand_in
def test_a_step_with_dropout_never_waits(world, call, backend):
    model = split(call, with_dropout(), *plan_for(call), num_ranks=2)
    run = torch.compile(model, backend=backend, fullgraph=True, dynamic=True) if backend else model

    def step(length):
        run(torch.empty(3, length, 4, device="cuda")).sum().backward()

    with mock.patch.object(_random, "_rng_tracker", None):
        step(37)
        for length in (37, 50, 30001):
            counts = counts_of(functools.partial(step, length))
            assert counts["waits"] == counts["graphs"] == 0, counts
        for each in model.parameters():
            nn.init.normal_(each)
        assert _random._rng_tracker is None, "it starts with a broadcast over the world"


@slow
@on_ranks(3, paths=("stand-in",))
def test_a_group_that_serves_only_gpus(world):
    """The hosts then meet in the store. The last rank never runs the model."""
    mesh = DeviceMesh("cuda", [0, 1])
    if world.rank < 2:
        model, x = (
            context_parallel(with_dropout().cuda(), mesh),
            torch.empty(3, 7, 4, device="cuda"),
        )
        with mock.patch("fused_gather._models.agreement.inputs.Inputs._read", return_value=""):
            model(x)
            assert_says(error_of(model, x[:, world.rank :]), "ranks [1]", "[3, 6, 4]")
            torch.manual_seed(world.rank + 5)
            model(x)
        assert torch.initial_seed() == torch.cuda.initial_seed() == 5
    dist.barrier()


@each_call
@on_the_stand_in
def test_a_checkpoint_gathers_nothing(world, call):
    model = split(call, tiny("llama", (8, 8)).bfloat16())
    model.gradient_checkpointing_enable()
    tokens = torch.zeros(1, 37, dtype=torch.long, device="cuda")
    with logged_gathers() as log:
        model.train()(input_ids=tokens, labels=tokens).loss.backward()
    assert not log, log


@core
@on_the_stand_in
def test_one_expert_on_a_rank_needs_no_wait(world):
    options = {"experts_implementation": "grouped_mm", "num_local_experts": 8}
    model = tiny("mixtral", (8, 8), num_hidden_layers=1, intermediate_size=64, **options)
    layer = split(tensor_parallel, model.bfloat16()).model.layers[0].mlp
    x = torch.empty(1, 37, 64, dtype=torch.bfloat16, device="cuda")
    with torch.no_grad():
        layer(x)
        assert counts_of(lambda: layer(x))["waits"] == 0
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            layer(x)


@on_the_stand_in
def test_new_documents_cost_one_wait_for_all_layers(world):
    join_fake_group(8, 7)
    query = torch.empty(1, 28, 256, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    for length in (300, 77):
        documents = (torch.arange(2048)[None] // length).cuda()
        run = functools.partial(attention, query, query, query, 2048, documents=documents)
        assert counts_of(lambda x=run: (x() + x(is_causal=True)).sum().backward())["waits"] == 1
