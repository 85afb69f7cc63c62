"""Sharded models beside their unsharded selves."""

import copy

import torch
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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


class Tensors(TorchDispatchMode):
    """The bytes of each new plain tensor."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(each is not torch.Tensor for each in types):
            return NotImplemented
        result = op(*args, **kwargs or {})
        is_view = op is torch.ops.aten._unsafe_view.default
        if not is_view and not any(each.alias_info for each in op._schema.returns):
            found = [x for x in tree_leaves(result) if type(x) is torch.Tensor and not x.is_meta]
            self.sizes += [each.untyped_storage().nbytes() for each in found]
        return result
