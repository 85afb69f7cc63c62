"""What users write between two layers, on a sharded sequence: eager, and on one graph."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.testing import assert_close

import fused_gather
from fused_gather._dtensor.keep_sharded.replicating import Scope
from tests.patches.test_ordinary_ops import ONE_PATH, check, check_one_graph
from tests.support.errors import assert_says, error_of
from tests.support.world import World, on_ranks

pytestmark = pytest.mark.core


def plain_ones(like):
    return torch.ones(like.shape, device=like.device)


# Each takes the sequence, a replicated weight, and one that is sharded by columns.
PROGRAMS = {
    "a head on rows": lambda x, weight, _: F.linear(x.reshape(-1, 4), weight),
    "flatten": lambda x, *_: x.flatten(0, 1).log_softmax(-1).view(x.shape),
    "a router": lambda x, weight, _: F.linear(x, weight).softmax(-1),
    "sharded columns": lambda x, _, weight: F.linear(x, weight),
    "a plain mask": lambda x, *_: x * (torch.arange(x.size(1), device=x.device) % 3)[:, None],
    "a plain mask first": lambda x, *_: torch.where(plain_ones(x).cumsum(1) > 2, x, 0),
    "plain rows and a weight": lambda x, weight, _: weight[0] * plain_ones(x) + x,
    "the largest two": lambda x, *_: x.sort(-1).values[..., 2:] * x.max(-1, True).values,
    "a bias for each row": lambda x, weight, _: F.linear(x, weight, x.detach().sum(0) @ weight.T),
    "a row that is broadcast": lambda x, *_: x * x.mean(1, keepdim=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks(2, paths=ONE_PATH)
def test_at_any_length(world, name):
    fused_gather.enable()
    weight, scope = world.data(6, 4), Scope(world.mesh)
    weights = [torch.nn.Parameter(world.distribute(weight, p)) for p in (Replicate(), Shard(0))]
    functions = (
        (lambda x: scope.run(PROGRAMS[name], x, *weights)),
        (lambda x: PROGRAMS[name](x, weight, weight)),
    )
    for length in (1, 5, 6):
        check(world, *functions, (3, length, 4), Shard(1))
    check_one_graph(world, *functions, lengths=(23, 22))


@on_ranks(4, paths=ONE_PATH)
def test_a_sequence_over_two_mesh_dims(world):
    fused_gather.enable()
    weight = world.data(6, 4)
    ours = torch.nn.Parameter(world.distribute(weight, Replicate(), Replicate()))
    for length in (3, 7, 8):
        functions = (lambda x: F.linear(x, ours)), (lambda x: F.linear(x, weight))
        check(world, *functions, (3, length, 4), Shard(1), Shard(1))


@on_ranks(2, paths=ONE_PATH)
def test_a_sharded_operand_of_one_row_is_broadcast(world):
    fused_gather.enable()
    full = world.data(7, 3, 4)
    for placement in (Shard(0), Shard(1), Replicate()):
        other = world.distribute(full, placement)
        check(world, other.mul, full.mul, (1, 3, 4), Shard(0))


@pytest.mark.slow
@pytest.mark.parametrize("world", [World(6, "staged")])
def test_the_emptiest_rank_need_not_be_the_last(world):
    """7 rows lie as 2, 2, 0 and 1, 1, 1."""
    fused_gather.enable()
    x = distribute_tensor(world.data(7), init_device_mesh("cpu", (2, 3)), [Shard(0), Shard(0)])
    for function in (torch.amax, torch.argmin):
        assert_close(function(x).full_tensor(), function(world.data(7)))


@on_ranks(2, paths=ONE_PATH)
def test_a_slice_of_all_rows_moves_none(world):
    """transformers takes one before its head."""
    fused_gather.enable()
    functions = 2 * [lambda x: x[:, 0:] * 2]
    check_one_graph(world, *functions)
    x = world.distribute(world.data(3, 7, 4), Shard(1)).requires_grad_()
    result = torch.compile(functions[0], dynamic=True, backend="aot_eager")(x)
    result.backward(result.detach())
    assert result.placements == x.grad.placements == x.placements


@on_ranks(2, paths=("staged",))
def test_a_gather_is_logged_once_with_its_line(world):
    fused_gather.enable()
    handler, records = logging.Handler(), []
    handler.emit = records.append
    logging.getLogger("fused_gather").addHandler(handler)
    try:
        for rows in (5, 15):
            world.distribute(world.data(rows, 4), Shard(0)).view(2, -1)
    finally:
        logging.getLogger("fused_gather").removeHandler(handler)
    (record,) = records
    assert_says(record.getMessage(), "test_tensor_code.py:", "[5, 4]", "aten.view")


@on_ranks(2, paths=ONE_PATH)
def test_context_parallel_unshard(world):
    fused_gather.enable()
    # Older versions refuse to shard a length that they cannot balance.
    for length in (7, 3):
        full = world.data(2, length, 4)
        assert_close(context_parallel_unshard(world.mesh, [world.shard(full, 1)], [1]), [full])
    full = world.data(2, 8, 4)
    with context_parallel(world.mesh, buffers=[shard := full.clone()], buffer_seq_dims=[1]):
        assert_close(context_parallel_unshard(world.mesh, [shard], [1]), [full])
    uneven = [world.shard(world.data(2, 7), 1)]
    message = error_of(context_parallel_unshard, world.mesh, uneven, [1], object())
    assert_says(message, "[[4, 3]]", "gather_ragged")
