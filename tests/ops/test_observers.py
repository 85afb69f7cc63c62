"""Checkpointing, CommDebugMode and the profiler treat our collectives as torch's own."""

import contextlib
import functools

import pytest
import torch
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fused_gather
from fused_gather import all_to_all_unpad, gather_ragged, gather_unpad, reduce_scatter_unpad
from tests.support.compiling import Recorder, calls
from tests.support.transports import profiled_names
from tests.support.world import on_ranks

ALL_GATHER = torch.ops.c10d_functional.all_gather_into_tensor
ALL_TO_ALL = torch.ops.c10d_functional.all_to_all_single
REDUCE_SCATTER = torch.ops.c10d_functional.reduce_scatter_tensor


@pytest.mark.core
@on_ranks(2)
def test_comm_debug_mode_counts_each_collective_once(world):
    fused_gather.enable()
    full = world.data(2, 7)
    shard = world.shard(full, 1).clone().requires_grad_()
    sharded = world.distribute(full, Shard(1))
    partial = DTensor.from_local(full, world.mesh, [Partial()])
    for call, expected in [
        (lambda: gather_unpad(shard, 1, 7), {ALL_GATHER: 1}),
        (lambda: gather_unpad(shard, 1, 7, async_op=True) + 0, {ALL_GATHER: 1}),
        (lambda: gather_unpad(shard, 1, 7).sum().backward(), {ALL_GATHER: 1, REDUCE_SCATTER: 1}),
        (lambda: gather_unpad(shard, 1, 7, grad="slice").sum().backward(), {ALL_GATHER: 1}),
        (lambda: gather_ragged(shard, 1, [4, 3]), {ALL_GATHER: 1}),
        (lambda: reduce_scatter_unpad(full, 1), {REDUCE_SCATTER: 1}),
        (lambda: all_to_all_unpad(shard, 1, 7, 0).sum().backward(), {ALL_TO_ALL: 2}),
        (lambda: sharded.redistribute(placements=[Shard(0)]), {ALL_TO_ALL: 1}),
        (sharded.full_tensor, {ALL_GATHER: 1}),
        (lambda: partial.redistribute(placements=[Shard(1)]), {REDUCE_SCATTER: 1}),
    ]:
        # On one rank only: watching must not change what is sent.
        with CommDebugMode() if world.rank == 0 else contextlib.nullcontext() as mode:
            call()
        assert mode is None or mode.get_comm_counts() == expected, mode.get_comm_counts()


@on_ranks(2)
def test_the_profiler_shows_named_ranges(world):
    shard = world.shard(world.data(2, 7), 1).clone().requires_grad_()
    names = profiled_names(lambda: gather_unpad(shard, 1, 7).sum().backward())
    steps = ["direct"] if world.path == "direct" else ["staged", "unpack", "pack"]
    for name in ["gather_unpad", "_reduce_scatter", *steps]:
        assert f"fused_gather::{name}" in names, names


def saving(*ops):
    return functools.partial(create_selective_checkpoint_contexts, list(ops))


STYLES = {
    "none": (None, 0),
    "full": ({}, 1),
    "selective, saved": (
        {"context_fn": saving(torch.ops._c10d_functional.all_gather_into_tensor.default)},
        0,
    ),
    "selective, recomputed": ({"context_fn": saving(torch.ops.aten.mm.default)}, 1),
}


def model_with(gather, options):
    def region(shard, weight):
        return (gather(shard.sin()).cos() @ weight).sin()

    if options is None:
        return region
    return lambda *inputs: checkpoint(region, *inputs, use_reentrant=False, **options)


def checked_gradients(world, loss, shard, weight, full):
    expected = torch.autograd.grad((full.sin().cos() @ weight).sin().sum(), (full, weight))
    actual = torch.autograd.grad(loss, (shard, weight))
    assert_close(actual, (world.shard(expected[0], 0) * world.size, expected[1]))


def leaves(world, size):
    full, weight = world.data(size, 4).requires_grad_(), world.data(4, 4).requires_grad_()
    return world.shard(full, 0).detach().clone().requires_grad_(), weight, full


@pytest.mark.core
@pytest.mark.parametrize("style", STYLES)
@on_ranks(2)
def test_eager_checkpointing(world, style):
    options, regathers = STYLES[style]
    shard, weight, full = leaves(world, 7)
    loss = model_with(lambda x: gather_unpad(x, 0, 7), options)(shard, weight).sum()
    names = profiled_names(lambda: checked_gradients(world, loss, shard, weight, full))
    runs = names.count("fused_gather::direct") + names.count("fused_gather::staged")
    assert runs == 1 + regathers, names  # the reduce-scatter is one


def gathers_in_backward(world, gather, size, options):
    torch.compiler.reset()
    recorder = Recorder()
    shard, weight, full = leaves(world, size)
    compiled = torch.compile(model_with(gather, options), backend=recorder, fullgraph=True)
    checked_gradients(world, compiled(shard, weight).sum(), shard, weight, full)
    return len(calls(recorder.backward[0], "all_gather"))


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize(
    ("style", "budget"),
    [*((style, 1.0) for style in STYLES), ("none", 0.01), ("none", 0.5), ("none", 0.0)],
)
@on_ranks(2)
def test_compiled_checkpointing_does_what_it_does_with_torchs_gather(world, style, budget):
    options, _ = STYLES[style]
    name = world.name
    with torch._functorch.config.patch(activation_memory_budget=budget):
        theirs = gathers_in_backward(
            world, lambda x: funcol.all_gather_tensor(x, 0, name), 8, options
        )
        ours = gathers_in_backward(world, lambda x: gather_unpad(x, 0, 7, name), 7, options)
    assert ours == theirs, (ours, theirs)


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2)
def test_a_policy_that_saves_torchs_all_to_all_saves_ours(world, compiled):
    shard = world.shard(world.data(7, 4), 0).clone().requires_grad_()
    for op, runs in [(torch.ops._c10d_functional.all_to_all_single, 1), (torch.ops.aten.mm, 2)]:
        model = model_with(
            lambda x: all_to_all_unpad(x, 0, 7, 1), {"context_fn": saving(op.default)}
        )
        torch.compiler.reset()
        run = torch.compile(model, backend=Recorder(), fullgraph=True) if compiled else model
        names = profiled_names(run(shard, world.data(2, 3)).sum().backward)
        assert names.count("fused_gather::direct") + names.count("fused_gather::staged") == runs
