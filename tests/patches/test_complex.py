"""Complex DTensors, whose conjugate views are only a flag."""

import itertools

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import fused_gather
from tests.support.models import whole
from tests.support.world import on_ranks

FUNCTIONS = [
    torch.linalg.pinv,
    lambda x: x @ x,
    lambda x: x.mH @ x,
    lambda x: x @ x.conj(),
    lambda x: torch.linalg.matrix_power(x, 3),
    lambda x: torch.fft.fft(x.conj()),
]


def check(world, function, reference, placement, length):
    full = world.data(length, length, dtype=torch.complex64).requires_grad_()
    sharded = world.distribute(full.detach(), placement).requires_grad_()
    actual, expected = whole(function(sharded)), reference(full)
    assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    grad = world.data(*expected.shape, dtype=expected.dtype, seed=1)
    actual.backward(grad)
    expected.backward(grad)
    assert_close(whole(sharded.grad), full.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.core
@on_ranks(2)
def test_conjugates_survive(world):
    fused_gather.enable()
    placements = Replicate(), Shard(0), Shard(1)
    for function, placement, length in itertools.product(FUNCTIONS, placements, (1, 2, 5)):
        check(world, function, function, placement, length)


@pytest.mark.core
@on_ranks(2, paths=("staged",))
def test_compiled_and_then_eager(world):
    fused_gather.enable()
    for function in FUNCTIONS[:4]:
        compiled = torch.compile(function, backend="aot_eager", dynamic=False, fullgraph=True)
        for each in (compiled, function):
            check(world, each, function, Shard(1), 5)


@pytest.mark.core
@on_ranks(2, paths=("staged",))
def test_writes_and_comparisons(world):
    fused_gather.enable()
    full = world.data(5, 5, dtype=torch.complex64)
    rows, columns = (world.distribute(full, Shard(dim)) for dim in (0, 1))
    out = torch.zeros_like(rows)
    assert torch.where(rows.abs() > 1, rows, rows.conj(), out=out) is out
    assert_close(whole(out), torch.where(full.abs() > 1, full, full.conj()))
    assert out.copy_(columns.conj()) is out
    assert_close(whole(out), full.conj())
    assert torch.equal(out, rows.conj()) and not torch.equal(out, rows)
