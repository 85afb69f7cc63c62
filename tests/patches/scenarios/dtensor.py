import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication, local_map
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.testing import assert_close

import fused_gather
from tests.models.families import collectives_of
from tests.support.compiling import Recorder, calls, one_graph_after
from tests.support.models import check_reference_step, reference_models
from tests.support.world import placed

SEQUENCES = [(3, 20, 4), (3, 21, 4)]


def real_ranks(size):
    def mark(scenario):
        scenario.num_ranks = size
        return scenario

    return mark


def _one_graph(world, function, placement, shapes=SEQUENCES, backend="aot_eager", dynamic=True):
    compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
    for step, shape in enumerate(shapes):
        x = placed(world, world.data(*shape), placement).requires_grad_()
        torch._dynamo.maybe_mark_dynamic(x, 0)
        with one_graph_after(step):
            compiled(x)


def _redistribute(source, target, world):
    _one_graph(world, lambda x: x.redistribute(placements=[target]) * 2, source)


gather = functools.partial(_redistribute, Shard(1), Replicate())
reduce_scatter = functools.partial(_redistribute, Partial(), Shard(1))
all_to_all = functools.partial(_redistribute, Shard(1), Shard(0))


def replicate_to_shard(world):
    """The last rank is empty at both lengths."""
    _one_graph(
        world, lambda x: x.redistribute(placements=[Shard(1)]), Replicate(), [(7, 2), (7, 3)]
    )


replicate_to_shard.fake_ranks = 4


def shard_size(world):
    _one_graph(world, lambda x: x[None].expand(2, *x.shape) * 2, Shard(1))


def local_gradient(world):
    def function(x):
        return x.redistribute(placements=[Shard(1)]).unflatten(2, (2, 2)).to_local() * 2

    _one_graph(world, function, Partial())


def sequence_attention(world):
    x = placed(world, world.data(1, 3, 5, 8), Shard(2))
    F.scaled_dot_product_attention(x, x, x)  # planning is slow while calls are counted
    sent = collectives_of(lambda: F.scaled_dot_product_attention(x, x, x))
    assert +sent == {"all_to_all": 1}


def growing_batch(world):
    weight = world.distribute(world.data(4, 16), Shard(1))
    _one_graph(world, lambda x: x @ weight, Replicate(), [(2, 4), (9, 4)], dynamic=None)


growing_batch.fake_ranks = 8


def cheapest_plan(world):
    _one_graph(world, lambda x: x.detach().sort(1), Shard(1), [(3, 20, 4), (3, 9001, 4)])


def _replicated(function, world):
    weight, recorder = nn.Parameter(world.distribute(world.data(4, 4), Replicate())), Recorder()
    _one_graph(world, lambda x: function(x, weight), Shard(1), backend=recorder)
    assert not calls(recorder.forward[0], "all_gather")


replicated_linear = functools.partial(_replicated, lambda x, w: F.linear(x, w, w[0]))
replicated_matmul = functools.partial(_replicated, torch.matmul)


def flattened_mesh(world):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    mesh._flatten()
    x = distribute_tensor(torch.arange(10.0), mesh, [Shard(0), Shard(0)], src_data_rank=None)
    assert_close(x.full_tensor()[8:], x.to_local())


flattened_mesh.fake_ranks = 4


@real_ranks(2)
def uneven_loss(world):
    x, y = world.data(5, 3).requires_grad_(), world.data(5, 3, seed=1)
    ours = [world.distribute(each.detach(), Shard(0)).requires_grad_() for each in (x, y)]
    gradient = torch.autograd.grad(F.mse_loss(*ours).full_tensor(), ours[0])[0].full_tensor()
    assert_close(gradient, torch.autograd.grad(F.mse_loss(x, y), x)[0])


def handled_ops(world):
    assert world.distribute(world.data(3, 1), Shard(1)).argmax(1).shape == (3,)
    with implicit_replication():
        _one_graph(world, lambda x: torch.ones(x.shape) * x, Shard(1))


@real_ranks(2)
def stale_view(world):
    x = world.distribute(torch.ones(7, 4), Shard(0))
    view = x.view(-1)
    fused_gather.enable()
    x.mul_(2)
    assert_close(view.full_tensor(), torch.full([28], 2.0))


def lone_reader(world):
    with pytest.raises(RuntimeError, match="full_tensor"):
        world.distribute(world.data(8), Shard(0)).max().item()


def stale_length(world):
    """The last rank holds 3 rows of both."""
    compiled = torch.compile(lambda x: torch.arange(x.size(0)), backend="aot_eager")
    assert [len(compiled(world.distribute(world.data(n, 3), Shard(0)))) for n in (6, 7)] == [6, 7]


def shard_as_input(world):
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")
    for step, length in enumerate((6, 7, 10)):
        with one_graph_after(step == 2):
            compiled(world.distribute(world.data(length, 4), Shard(0)))


def cached_mesh(world):
    def is_hit(mesh):
        torch.compiler.reset()
        before = counters["aot_autograd"]["autograd_cache_hit"]
        with mesh:
            total = torch.compile(lambda x: DTensor.from_local(x, None, [Partial()]).full_tensor())
            total(world.data(4))
        return counters["aot_autograd"]["autograd_cache_hit"] > before

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    assert [is_hit(mesh[name]) for name in "aab"] == [False, True, False]


cached_mesh.fake_ranks = 4


@real_ranks(2)
def local_map_length(world):
    sin = local_map(torch.sin, [Shard(0)], ([Shard(0)],))
    assert sin(world.distribute(world.data(5), Shard(0))).shape == (5,)


def unshard(world):
    """The fake group moves nothing, so the exchange of lengths is all that shows."""
    with torch.profiler.profile() as profile:
        context_parallel_unshard(world.mesh, [world.data(2, 4)], [1])
    assert any("lengths" in event.name for event in profile.events())


@real_ranks(2)
def size_equals_a_symbol(world):
    sharded, unsharded = reference_models(world)
    compiled = torch.compile(sharded, backend="aot_eager", dynamic=True, fullgraph=True)
    check_reference_step(world, compiled, unsharded, 1, 101)


def last_token(world):
    weight, x = (
        world.distribute(world.data(6, 4), Shard(0)),
        world.distribute(world.data(1, 9, 4), Replicate()),
    )
    torch._dynamo.mark_dynamic(x, 1)
    torch.compile(lambda x: F.linear(x[:, -1:], weight), backend="aot_eager", fullgraph=True)(x)


def last_token_after_eager(world):
    """So many plans are cached, and looked up, that some share a bucket."""

    def function(x):
        return sum(x[:, -1:].detach() for _ in range(60))

    shapes = [(3, length, 4) for length in range(300, 4, -1)]
    for shape in shapes:
        placed(world, world.data(*shape), Replicate())[:, -1:].detach()
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    for step, shape in enumerate(shapes):
        x = placed(world, world.data(*shape), Replicate())
        torch._dynamo.maybe_mark_dynamic(x, 1)
        with one_graph_after(step):
            compiled(x)


def size_from_its_formula(world):
    def three_factors(x):
        with disable_proxy_modes_tracing():  # as in DTensor's planner
            size = x.size(0) * x.size(1) * x.size(3)
        return x.new_ones(size)

    _one_graph(world, lambda x: (x @ x.mT).unsqueeze(0).sum(0), Replicate())
    graph = make_fx(three_factors, tracing_mode="symbolic")(world.data(2, 3, 4, 5))
    assert graph(world.data(3, 4, 5, 6)).shape == (72,)


def stray_lookup(world):
    mesh = world.mesh

    def look_up(table, ids):
        table = DTensor.from_local(table, mesh, [Shard(0)])
        return F.embedding(DTensor.from_local(ids, mesh), table).full_tensor()

    traced = make_fx(look_up, tracing_mode="symbolic")(world.data(12, 4), torch.arange(5))
    assert len(calls(traced.graph, "aten.embedding.default")) == 1


def output_strides(world):
    x = world.distribute(world.data(2, 6, 4), Shard(1))
    torch._dynamo.maybe_mark_dynamic(x, 1)
    assert torch.compile(lambda x: x.sin(), backend="aot_eager")(x).stride() == (24, 4, 1)


def default_plan(world):
    linear = parallelize_module(
        nn.Linear(4, 4), world.mesh, ColwiseParallel(output_layouts=Shard(0))
    )
    assert linear(world.data(7, 4)).shape == (7, 4)


@real_ranks(2)
def guessed_shape(world):
    assert DTensor.from_local(world.shard(world.data(7), 0), world.mesh, [Shard(0)]).shape == (7,)
