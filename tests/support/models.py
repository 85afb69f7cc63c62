"""Sharded models beside their unsharded selves."""

import copy

import torch
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from fused_gather._cli.reference_model import VOCABULARY, ReferenceModel


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_gradients(sharded, unsharded):
    for ours, theirs in zip(sharded.parameters(), unsharded.parameters(), strict=True):
        assert_close(whole(ours.grad), theirs.grad, atol=2e-4, rtol=2e-4)
    sharded.zero_grad()
    unsharded.zero_grad()


def reference_models(world):
    unsharded = ReferenceModel().to(world.device)
    return copy.deepcopy(unsharded).parallelize(world.mesh), unsharded


def check_reference_step(world, compiled, unsharded, batch, length):
    tokens = torch.randint(VOCABULARY, (batch, length)).to(world.device)
    grad = world.data(batch, 8, length, 8, seed=length)
    expected, actual = unsharded(tokens), compiled(tokens)
    assert_close(actual, world.shard(expected, 1))
    expected.backward(grad)
    actual.backward(world.shard(grad, 1))
    assert_same_gradients(compiled, unsharded)
