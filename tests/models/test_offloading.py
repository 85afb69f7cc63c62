"""Checkpoints whose inputs go to the host."""

import weakref
from unittest import mock

import pytest
import torch
from torch.autograd.graph import save_on_cpu

from tests.models.families import both, check_step, each_call, logged_gathers, text, tiny
from tests.support.world import on_ranks


@pytest.mark.core
@each_call
@pytest.mark.parametrize("is_reentrant", [False, True])
@on_ranks(2, paths=("staged", "cuda"))
def test_each_rank_offloads_only_its_shard(world, call, is_reentrant):
    model, unsharded = both(world, call, tiny("llama", use_cache=False))
    inputs, options = text(2, 13, world.device), {"use_reentrant": is_reentrant}
    model.activation_checkpointing_enable(options, offload=True)
    with logged_gathers() as log, mock.patch.object(torch, "empty", wraps=torch.empty) as empty:
        check_step(model, unsharded, inputs)
        shapes = [each.args[0] for each in empty.call_args_list if "pin_memory" in each.kwargs]
        assert [each for each in shapes if each.numel()] == [(2, 7 - world.rank, 32)] * 2
        model.activation_checkpointing_enable(options)
        with save_on_cpu(pin_memory=True):
            check_step(model, unsharded, inputs)
    assert not log, log


@each_call
@on_ranks(2, paths=("staged",))
def test_a_checkpoint_lets_go_of_its_input_after_its_backward_pass(world, call):
    model, _ = both(world, call, tiny("llama", use_cache=False))
    model.activation_checkpointing_enable()
    first, last = model.model.layers
    states, are_freed = [], []
    last.register_forward_pre_hook(lambda _, x: states.append(weakref.ref(x[0])))
    loss = model(**text(1, 13)).loss
    # It runs when the first block computes again.
    first.mlp.up_proj.register_forward_hook(lambda *_: are_freed.append(states[0]() is None))
    loss.backward()
    assert are_freed == [True]
