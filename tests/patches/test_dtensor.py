"""DTensor under enable(): every redistribution, and what must keep working beside them."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._local_tensor import LocalTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor

import fused_gather
from examples import llama
from tests.support.models import assert_same_gradients
from tests.support.transports import profiled_names
from tests.support.world import assert_same_bytes, on_ranks, placed, terms


def check_redistribution(world, full, source, target):
    x = placed(world, full, *source).requires_grad_()
    moved = x.redistribute(placements=target)
    assert_close(moved.to_local(), world.distribute(full, *target).to_local())
    grad = world.data(*full.shape, seed=1)
    moved.backward(world.distribute(grad, *target))
    assert_close(x.grad.full_tensor(), grad)


@pytest.mark.core
@on_ranks(3)
def test_every_redistribution(world):
    fused_gather.enable()
    targets = [Replicate(), Shard(0), Shard(1), Shard(2)]
    for shape in [(7, 5, 2), (6, 3, 9), (1, 4, 10)]:
        for source, target in itertools.product([*targets, Partial()], targets):
            check_redistribution(world, world.data(*shape), [source], [target])
    for source, target, op in [
        (Shard(0), Replicate(), "_all_gather"),
        (Partial(), Shard(1), "_reduce_scatter"),
        (Shard(0), Shard(1), "_all_to_all"),
    ]:
        x = placed(world, world.data(7, 5), source)
        names = profiled_names(functools.partial(x.redistribute, placements=[target]))
        assert f"fused_gather::{op}" in names, names
    inputs = torch.stack(terms(world, 7, 5))
    for op, reduced in [("avg", inputs.mean(0)), ("min", inputs.amin(0)), ("max", inputs.amax(0))]:
        partial = DTensor.from_local(inputs[world.rank], world.mesh, [Partial(op)])
        assert_close(
            partial.redistribute(placements=[Shard(0)]).to_local(), world.shard(reduced, 0)
        )
    for dtype in (torch.bool, torch.int64, torch.complex64):
        full = world.data(7, 5, dtype=dtype)
        moved = world.distribute(full, Shard(0)).redistribute(placements=[Shard(1)])
        assert_same_bytes(moved.full_tensor(), full)


@pytest.mark.slow
@pytest.mark.core
@on_ranks(4)
def test_two_dimensional_meshes(world):
    fused_gather.enable()
    kinds = [Replicate(), Shard(0), Shard(1)]
    targets = list(itertools.product(kinds, repeat=2))
    sources = [*targets, (Partial(), Shard(0)), (Shard(1), Partial()), (Partial(), Partial())]
    for shape, source, target in itertools.product([(7, 5), (1, 8)], sources, targets):
        check_redistribution(world, world.data(*shape), source, target)


@on_ranks(4)
def test_strided_shard(world):
    fused_gather.enable()
    for rows in (8, 12, 10):
        full = world.data(rows, 3)
        x = world.distribute(full, _StridedShard(0, split_factor=2), Shard(0))
        assert_close(x.full_tensor(), full)


@pytest.mark.core
@on_ranks(3)
def test_async_redistribute(world):
    fused_gather.enable()
    full = world.data(2, 7, 3).requires_grad_()
    x = world.distribute(full.detach(), Shard(1)).requires_grad_()
    gathered = x.redistribute(placements=[Replicate()], async_op=True).to_local()
    assert isinstance(gathered, AsyncCollectiveTensor) == (world.path != "direct")
    gathered.sin().sum().backward()
    assert_close(x.grad.full_tensor(), full.cos())
    scattered = placed(world, full.detach(), Partial()).redistribute(
        placements=[Shard(1)], async_op=True
    )
    assert isinstance(scattered.to_local(), AsyncCollectiveTensor) == (world.path != "direct")
    assert_close(scattered.full_tensor(), full)


@pytest.mark.core
@on_ranks(3)
def test_double_backward(world):
    fused_gather.enable()
    full = world.data(2, 7, 3)
    x = world.distribute(full, Shard(1)).requires_grad_()
    # Before the gather, since torch 2.11 cannot differentiate a redistribution's backward.
    inner = x.pow(3)
    (outer,) = torch.autograd.grad(inner.redistribute(placements=[Replicate()]).sum(), inner)
    (first,) = torch.autograd.grad(inner, x, outer, create_graph=True)
    assert_close(torch.autograd.grad(first.full_tensor().sum(), x)[0].full_tensor(), 6 * full)
    if torch.__version__ >= "2.12":
        loss = x.redistribute(placements=[Replicate()]).pow(3).sum()
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        assert_close(torch.autograd.grad(first.sum(), x)[0].full_tensor(), 6 * full)


@on_ranks(2)
def test_an_async_call_returns_before_its_peer_has_joined(world):
    fused_gather.enable()
    full = world.data(2, 7, 3)
    x = world.distribute(full, Shard(1))
    x.full_tensor()
    store = dist.distributed_c10d._get_default_store()
    # The direct transport finishes at once instead.
    if world.rank == 1 and world.path != "direct":
        store.wait([f"returned {world.path}"])
    results = (
        x.redistribute(placements=[Replicate()], async_op=True).to_local(),
        fused_gather.gather_unpad(x.to_local(), 1, 7, async_op=True),
    )
    store.set(f"returned {world.path}", "")
    assert_close([result * 1 for result in results], [full, full])


@on_ranks(4)
def test_fsdp_with_tensor_parallelism(world):
    fused_gather.enable()
    unsharded = llama.Llama().to(world.device)
    sharded = llama.parallelize(copy.deepcopy(unsharded), world.mesh_2d["tp"])
    fully_shard(sharded, mesh=world.mesh_2d["dp"])
    tokens = torch.randint(256, (4, 14)).to(world.device)
    llama.next_token_loss(unsharded, tokens).backward()
    llama.next_token_loss(sharded, tokens.chunk(2)[world.mesh_2d.get_local_rank("dp")]).backward()
    assert_same_gradients(sharded, unsharded)


@on_ranks(2)
def test_autocast_and_inference_mode(world):
    fused_gather.enable()
    unsharded = llama.Llama().to(world.device)
    sharded = llama.parallelize(copy.deepcopy(unsharded), world.mesh)
    tokens = torch.randint(256, (2, 13)).to(world.device)
    with torch.autocast(world.device, torch.bfloat16):
        assert_close(sharded(tokens), unsharded(tokens), atol=0.05, rtol=0.05)
    with torch.inference_mode():
        full = world.data(2, 7)
        assert_close(world.distribute(full, Shard(1)).full_tensor(), full)
        assert_close(
            placed(world, full, Partial()).redistribute(placements=[Shard(1)]).to_local(),
            world.shard(full, 1),
        )


@on_ranks(3)
def test_loss_parallel(world):
    fused_gather.enable()
    logits, labels = world.data(5, 11).requires_grad_(), torch.arange(5, device=world.device) * 2
    sharded = world.distribute(logits.detach(), Shard(1)).requires_grad_()
    expected = F.cross_entropy(logits, labels)
    expected.backward()
    with loss_parallel():
        actual = F.cross_entropy(sharded, labels)
        actual.backward()
    assert_close((actual.full_tensor(), sharded.grad.full_tensor()), (expected, logits.grad))


@on_ranks(3)
def test_distributed_checkpoints(world, tmp_path):
    fused_gather.enable()
    full = world.data(7, 5)
    saved = placed(world, full, Partial()).redistribute(placements=[Shard(0)])
    dcp.save({"x": saved}, checkpoint_id=tmp_path)
    loaded = {"x": world.distribute(torch.zeros_like(full), Shard(1))}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert_close(loaded["x"].full_tensor(), full)


@on_ranks(2, paths=("direct",))
def test_meta_tensors_and_subclasses_go_to_torch(world):
    fused_gather.enable()
    meta = world.distribute(torch.empty(7, 3, device="meta"), Shard(0)).full_tensor()
    assert meta.is_meta and meta.shape == (7, 3)
    full = world.data(8, 3)
    local = TwoTensor(world.shard(full, 0) * 1, world.shard(full, 0) * 2)
    with torch.profiler.profile() as profile:
        result = DTensor.from_local(local, world.mesh, [Shard(0)]).full_tensor() + 0
    assert_close((result.a, result.b), (full, full * 2))
    assert not [event for event in profile.events() if "fused_gather" in event.name]


@pytest.fixture
def fake_mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    with fused_gather.enabled():
        yield init_device_mesh("cpu", (4,))
    dist.destroy_process_group()


@pytest.mark.core
@pytest.mark.parametrize("check", ["0", "1"])
def test_the_fake_process_group(fake_mesh, monkeypatch, check):
    monkeypatch.setenv("FUSED_GATHER_CHECK", check)
    x = distribute_tensor(torch.ones(2, 7), fake_mesh, [Shard(1)], src_data_rank=None)
    assert x.full_tensor().shape == (2, 7)
    assert torch.compile(lambda x: x.full_tensor(), backend="aot_eager")(x).shape == (2, 7)
    partial = DTensor.from_local(torch.ones(2, 7), fake_mesh, [Partial()])
    assert partial.redistribute(placements=[Shard(1)]).to_local().shape == (2, 2)


@pytest.mark.core
def test_local_tensor_mode(fake_mesh):
    full = torch.arange(35.0).view(7, 5)
    with LocalTensorMode(4):
        mesh = init_device_mesh("cpu", (4,))
        moved = distribute_tensor(full, mesh, [Shard(0)]).redistribute(placements=[Shard(1)])
        result = moved.full_tensor()
    assert_close(result.reconcile(), full)
