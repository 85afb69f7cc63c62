"""How `context_parallel` adds up the gradients of its weights."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from fused_gather import context_parallel, tensor_parallel
from tests.models.families import Block, assert_near, both, check_step, text, tiny
from tests.support.world import on_ranks

PATHS = "staged", "cuda"


class Sent(TorchDispatchMode):
    """The elements of each all-reduce and broadcast."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(each is not torch.Tensor for each in types):
            return NotImplemented
        name = op.__name__.replace("_", "")
        if op.namespace != "aten" and name.startswith(("allreduce", "broadcast")):
            self.sizes.append((args[0][0] if isinstance(args[0], list) else args[0]).numel())
        return op(*args, **kwargs or {})


def size_of(module):
    return sum(each.numel() for each in module.parameters())


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
@pytest.mark.parametrize("is_reentrant", [None, False, True])
@on_ranks(2, paths=PATHS)
def test_a_block_takes_one_sum(world, family, is_reentrant):
    model, unsharded = both(world, context_parallel, tiny(family, use_cache=False))
    if is_reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    check_step(model, unsharded, inputs := text(2, 13, world.device))
    loss = model(**inputs).loss
    with Sent() as sent:
        loss.backward()
    blocks = [size_of(each) for each in model.model.layers]
    others = [size_of(x) for x in (model.lm_head, model.model.norm, model.model.embed_tokens)]
    assert sorted(sent.sizes) == sorted(blocks + others)


@pytest.mark.core
@on_ranks(2, paths=PATHS)
def test_a_sum_is_awaited_a_block_later_and_before_the_hooks(world):
    events = []

    def note(layer, _, output):
        output.register_hook(lambda _: events.append(f"block {layer.index}"))

    base = nn.Sequential(*[Block() for _ in range(4)])
    for index, block in enumerate(base):
        block.up.index, block.unused = index, nn.Parameter(torch.ones(2))
        block.up.register_forward_hook(note)
    model, unsharded = both(world, context_parallel, base)
    x, start, seen = world.data(2, 7, 4), dist.all_reduce, {}

    def all_reduce(*args, async_op, **kwargs):
        work, number = start(*args, async_op=async_op, **kwargs), 3 - events.count("start")
        events.append("start")
        return mock.Mock(wait=lambda: (events.append(f"wait {number}"), work.wait()))

    for name, each in model.named_parameters():
        each.register_hook(lambda grad, name=name: seen.update({name: grad.clone()}))
    loss = model(x).sum()
    with mock.patch.object(dist, "all_reduce", all_reduce):
        loss.backward()
    assert events.count("start") == 4
    assert all(events.index(f"block {at - 1}") < events.index(f"wait {at}") for at in (1, 2, 3))
    assert events.index("wait 3") < events.index("block 1")  # so few buffers are alive at once
    unsharded(x).sum().backward()
    for name, each in unsharded.named_parameters():
        assert_near(seen.get(name), each.grad, name)


@on_ranks(2, paths=PATHS)
def test_a_weight_that_gets_other_data_within_its_block(world):
    def change(block, x):
        x = x + block.down.bias
        block.up.weight.data = block.up.weight.data * 2
        return x

    check_step(
        *both(world, context_parallel, nn.Sequential(Block(change))), {"input": world.data(2, 7, 4)}
    )


@on_ranks(2, paths=PATHS)
def test_what_a_block_derives_from_a_weight(world):
    def derive(block, x):
        scale, written = 1 + block.down.bias, 2 + block.down.bias
        written.mul_(3)
        return x * scale * written + scale.square().sum() + x @ block.up.weight.T[:, :4]

    base = nn.Sequential(Block(derive), Block(derive))
    check_step(*both(world, context_parallel, base), {"input": world.data(2, 7, 4)})


def sharded(model, mesh):
    for each in (*model.model.layers, model):
        fully_shard(each, mesh=mesh)
    return model


@pytest.mark.core
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@on_ranks(2, paths=PATHS)
def test_fsdp_over_the_same_ranks_is_the_only_one_to_send(world, compiled):
    base = tiny("llama", (9, 3), tie_word_embeddings=True, use_cache=False)
    model, unsharded = both(world, context_parallel, base)
    for each in model.model.layers if compiled else ():
        each.compile(backend="aot_eager")
    sharded(model, world.mesh)
    for length in (13, 2):
        check_step(model, unsharded, text(2, length, world.device))
    loss = model(**text(2, 13, world.device)).loss
    with Sent() as sent:
        loss.backward()
    # In a graph, DTensor still sums the gradients of the norms.
    assert set(sent.sizes) == ({72} if compiled else set())


@pytest.mark.parametrize("layout", ["replicas", "all", "hybrid", "inner unit", "both calls"])
@on_ranks(4, paths=PATHS)
def test_fsdp_over_any_ranks_while_it_accumulates(world, layout):
    mesh, unsharded = world.mesh_2d, tiny("llama", (9, 3), use_cache=False).to(world.device)
    model = context_parallel(copy.deepcopy(unsharded), mesh["tp"])
    replica, num_replicas = mesh["dp"].get_local_rank(), 2
    if layout == "both calls":
        tensor_parallel(model, mesh["dp"])
        replica, num_replicas = 0, 1
    if layout == "inner unit":
        fully_shard(model.model.layers[0].mlp, mesh=mesh["dp"], reshard_after_forward=False)
    meshes = {"all": world.mesh, "hybrid": mesh, "both calls": mesh["tp"]}
    sharded(model, meshes.get(layout, mesh["dp"]))
    for step in range(2):
        model.set_requires_gradient_sync(step == 1)
        loss = model(**text(2, 9 + 2 * step + replica, world.device)).loss
        with Sent() if step == 0 else contextlib.nullcontext() as sent:
            loss.backward()
        assert step == 1 or layout == "both calls" or sent.sizes == []
        for other in range(num_replicas):
            (
                unsharded(**text(2, 9 + 2 * step + other, world.device)).loss / num_replicas
            ).backward()
    for ours, (name, theirs) in zip(model.parameters(), unsharded.named_parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, name)
