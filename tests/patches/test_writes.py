"""Writes, views and scalars in programs of several ops, against plain tensors."""

import contextlib
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.testing import assert_close

import fused_gather
from tests.patches.test_ordinary_ops import ONE_PATH, check, check_one_graph
from tests.support.errors import assert_says, error_of
from tests.support.models import whole
from tests.support.world import on_ranks, placed

pytestmark = pytest.mark.core


def base_changes(x):
    view = x.view(-1)
    x.mul_(2)
    return view


def an_alias_of_the_base_changes(x):
    alias, row = x.t(), x[5]
    alias.data.add_(1)
    return row


def through_detach(x):
    x.view(-1).detach().mul_(3)
    return x


def through_out(x):
    view = x.view(-1)
    torch.add(view, 1, out=view)
    return x


def through_one_of_two_views(x):
    first, second = x[1:5], x[3:]
    first[1:].zero_()
    return second


def through_two_views_at_once(x):
    torch._foreach_add_([x[0], x[6]], 1)
    return x


def a_row_into_all(x):
    row = x[6]
    x.add_(row * 1)
    return row


ALIASES = [base_changes, an_alias_of_the_base_changes, through_detach, through_out]
ALIASES += [through_one_of_two_views, through_two_views_at_once, a_row_into_all]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@on_ranks(2, paths=ONE_PATH)
def test_a_gathered_view_stays_a_view(world, mode):
    fused_gather.enable()
    for program in ALIASES:
        with mode():
            x = world.distribute(world.data(7, 4), Shard(0))
            assert_close(whole(program(x)), program(world.data(7, 4)), msg=program.__name__)
            assert x.placements == (Shard(0),)


@on_ranks(2, paths=ONE_PATH)
def test_a_view_that_only_a_graph_gathers(world):
    def function(x):
        h = x * 1
        flat = h.view(-1, 4)
        h += 1
        return flat * 2, flat

    fused_gather.enable()
    for index in range(2):
        functions = 2 * [lambda x, index=index: function(x)[index]]
        check_one_graph(world, *functions, lengths=(10, 11))


@on_ranks(2, paths=("staged",))
def test_views_across_the_border_of_a_graph(world):
    fused_gather.enable()
    double = torch.compile(lambda x: x.mul_(2), backend="aot_eager", dynamic=False, fullgraph=True)
    x = world.distribute(world.data(7, 4), Shard(0))
    rows = x[2:5]
    double(x)
    assert_close(rows.full_tensor(), world.data(7, 4)[2:5] * 2)
    double(world.distribute(world.data(3, 4), Replicate()))  # a graph that would take the view
    assert_says(error_of(double, rows, kind=Exception), "aten.mul_", "gathered view", "clone()")

    flatten = torch.compile(lambda x: x.view(-1, 4), backend="aot_eager", dynamic=True)
    flat = flatten(x := world.distribute(world.data(3, 10, 4), Shard(1)))
    x += 1
    assert_close(flat.full_tensor(), world.data(3, 10, 4).view(-1, 4) + 1)
    out = world.distribute(world.data(2, 4), Shard(0))
    message = error_of(torch.neg, x, out=out, kind=NotImplementedError)
    assert_says(message, "aten.neg.out", "pass one of the shape [3, 10, 4]")


@on_ranks(2, paths=("staged",))
def test_a_gathered_view_as_a_graphs_input_is_right_or_refused(world):
    fused_gather.enable()
    x = world.distribute(world.data(2, 5, 1), Shard(1)).requires_grad_()
    view, expected = (x * 1).narrow(1, 1, 4), world.data(2, 5, 1)[:, 1:]
    compiled = torch.compile(whole, backend="aot_eager", dynamic=True)
    try:
        actual = compiled(view)
    except RuntimeError as error:
        assert_says(str(error), "gathered view", "clone()")
        actual = compiled(view.clone())
    assert_close(actual, expected)


MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]


def local_writes(world):
    """Torch counts only the first, and in inference mode none."""
    writes = [lambda local: local.add_(1), lambda local: local.data.add_(1)]
    return writes + [lambda local: local.numpy().fill(3)] * (world.device == "cpu")


@pytest.mark.parametrize("mode", MODES)
@on_ranks(2, paths=ONE_PATH)
def test_a_gathered_view_after_a_write_to_its_bases_shard(world, mode):
    fused_gather.enable()
    for write in local_writes(world):
        with mode():
            x = world.distribute(torch.ones(7, 4), Shard(0))
            x[0, 0] = torch.nan
            views = x.view(-1)[1:], x[1:6][1:]
            x.to_local().sum()
            x.mul_(2)
            assert all(whole(each).eq(2).all() for each in views)
            write(x.to_local())
            for each in views:
                message = error_of(each.sum, kind=RuntimeError)
                assert_says(message, "to_local()", "make the view again")
            assert whole(x.view(-1))[1:].eq(3).all()


@pytest.mark.parametrize("mode", MODES)
@on_ranks(2, paths=ONE_PATH)
def test_a_base_after_a_write_to_its_gathered_views_shard(world, mode):
    def function(x):
        x[1:6][1:].to_local().zero_()
        return x + 1

    def assert_refused(*call):
        assert_says(error_of(*call, kind=RuntimeError), "to_local()", "write to the view itself")

    fused_gather.enable()
    with mode():
        for write in local_writes(world):
            x = world.distribute(torch.ones(7, 4), Shard(0))
            rows, others = x[2:5], x[:3]
            local = rows.to_local()
            assert local.sum() == others.full_tensor().add_(1).sum() / 2 == whole(others).sum()
            rows += 1
            x *= 2
            assert (rows.full_tensor().sum(), whole(x).sum(), others.sum().item()) == (48, 80, 32)
            write(local)
            assert whole(rows).equal(local)
            assert_refused(others.sum)
            write(x[1:].to_local())
            assert_refused(x.sum)
        assert_refused(function, x)
        assert_refused(torch.compile(function, backend="aot_eager", fullgraph=True), x)


@on_ranks(2, paths=ONE_PATH)
def test_a_lent_view_is_freed_while_its_base_lives(world):
    fused_gather.enable()
    x, y = (world.distribute(torch.ones(7, 4), Shard(0)) for _ in range(2))
    for next_use in (x.sum, lambda: y[1:].to_local()):
        memory = weakref.ref(x[1:].to_local().untyped_storage())
        next_use()
        assert memory() is None


def a_tensor_and_its_view(x):
    h = x * 2
    row = h[x.size(0) - 2]
    h += 1
    return h, row


def two_views(x):
    h = (x * 2).t()
    return h[:, 1:].add_(1), torch.split(h, 3, 1)[1].detach()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@on_ranks(2, paths=("staged",))
def test_views_that_a_graph_returns(world, mode):
    fused_gather.enable()
    for function in (a_tensor_and_its_view, two_views):
        compiled = torch.compile(function, backend="aot_eager", dynamic=True, fullgraph=True)
        for index in range(2):
            with mode():
                ours = compiled(world.distribute(world.data(7, 4), Shard(0)))
                expected = function(world.data(7, 4))
                ours[index].mul_(3), expected[index].mul_(3)
                assert_close([whole(each) for each in ours], list(expected))
    turned = torch.compile(lambda x: ((h := x[:, :1] * 2)[1:3], h.squeeze_(1)), backend="aot_eager")
    message = error_of(turned, world.distribute(world.data(7, 4), Shard(0)), kind=RuntimeError)
    assert_says(message, "squeeze_()", "use squeeze()")


def into_a_slice(x, rows, mask, index):
    x[:, 3:6] = rows
    x[1:] = x[1:] * 2
    x[0, 1:3] = 5


def by_a_mask(x, rows, mask, index):
    x[mask] = rows.flatten(0, 1)


def scattered(x, rows, mask, index):
    x.masked_scatter_(mask.unsqueeze(-1), rows)


def added(x, rows, mask, index):
    x.index_add_(1, index, rows)


@pytest.mark.slow
@pytest.mark.parametrize("write", [into_a_slice, by_a_mask, scattered, added])
@on_ranks(2, paths=ONE_PATH)
def test_features_put_into_a_sequence(world, write):
    def function(x, *rest):
        write(x := x * 1, *rest)
        return x.sin()

    def run(function, x, rows, *rest):
        result = whole(function(x.requires_grad_(), rows.requires_grad_(), *rest))
        return result, *map(whole, torch.autograd.grad(result.square().sum(), [x, rows]))

    fused_gather.enable()
    index = torch.tensor([6, 0, 3], device=world.device)
    mask = torch.zeros(2, 7, dtype=torch.bool, device=world.device).index_fill(1, index, True)
    inputs = world.data(2, 7, 4), world.data(2, 3, 4, seed=1), mask, index
    expected = run(function, *(each.clone() for each in inputs))
    compiled = torch.compile(function, backend="aot_eager", dynamic=True)
    for each, first, rest in [
        (function, Shard(1), Replicate()),
        (function, Shard(1), Shard(0)),
        (function, Partial(), Replicate()),
        (compiled, Shard(1), Replicate()),
    ]:
        ours = [placed(world, x, rest if i else first).detach() for i, x in enumerate(inputs)]
        assert_close(run(each, *ours), expected)


@on_ranks(2, 3, paths=ONE_PATH)
def test_flattening_twice(world):
    fused_gather.enable()
    for length in (13, 12, 2):
        functions = 2 * [lambda x: x.view(-1, 4).reshape(-1)]
        check(world, *functions, (2, length, 4), Shard(1))


@on_ranks(2, paths=ONE_PATH)
def test_a_reshape_of_a_redistributed_transpose(world):
    def heads(x):
        return x.transpose(1, 2)

    def function(x):
        by_position = heads(x).redistribute(placements=[Shard(2)]).sin()
        return heads(by_position).reshape(2, 7, -1), by_position.reshape(2, -1, 7, 4)

    fused_gather.enable()
    for count in (3, 4):
        check(
            world,
            lambda x: function(x)[0],
            lambda x: x.sin().flatten(2),
            (2, 7, count, 4),
            Shard(2),
        )
        check(world, lambda x: function(x)[1], lambda x: heads(x).sin(), (2, 7, count, 4), Shard(2))
    x = heads(
        heads(world.distribute(world.data(2, 7, 3, 4), Shard(2))).redistribute(
            placements=[Shard(2)]
        )
    )
    x.view(2, 7, 12).add_(1)
    assert_close(x.full_tensor(), world.data(2, 7, 3, 4) + 1)


@on_ranks(2, paths=ONE_PATH)
def test_a_scalar_never_waits_and_is_never_one_ranks_term(world):
    fused_gather.enable()
    x = world.distribute(torch.arange(8.0, device=world.device), Shard(0))
    fresh, stale = x[7], (y := x.clone())[7]
    y += 1
    if world.rank == 0:
        assert fresh.item() == 7
        for scalar in (x.mean(), x.max(), x.sum(), stale):
            for read in (lambda each: each.item(), float, int, bool):
                assert_says(error_of(read, scalar, kind=RuntimeError), "item()", "full_tensor()")
    dist.barrier()
    assert_close(F.one_hot(x.long()).full_tensor(), F.one_hot(x.long().full_tensor()))
    assert (x > 6).any() and not (x > 1).all()
    scaled = torch.compile(lambda x: x * x.max().item(), backend="aot_eager", fullgraph=True)
    assert_close(scaled(x).full_tensor(), x.full_tensor() * 7)
    assert (x.mean().full_tensor().item(), stale.full_tensor().item()) == (3.5, 8)
    one = world.distribute(torch.ones(1, device=world.device), Shard(0))
    assert_says(error_of(one.item, kind=RuntimeError), "item()", "full_tensor()")


@on_ranks(2, paths=("staged",))
def test_enable_reaches_the_plans_of_other_threads(world):
    def gradient():
        x, y = (world.distribute(world.data(7, 2, seed=seed), Shard(0)) for seed in (0, 1))
        found.append(torch.autograd.grad(F.mse_loss(x.requires_grad_(), y), x)[0].full_tensor())

    def worker():
        for _ in range(2):
            turn.wait()
            gradient()
            turn.wait()

    found, turn = [], threading.Barrier(2, timeout=60)
    thread = threading.Thread(target=worker)
    thread.start()
    gradient()
    for switch in (fused_gather.disable, fused_gather.enable):
        switch()
        turn.wait()
        turn.wait()
    thread.join()
    assert_close(found[-1], (world.data(7, 2) - world.data(7, 2, seed=1)) / 7)
