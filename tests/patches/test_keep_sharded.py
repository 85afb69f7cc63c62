"""Default plans under `enable(keep_sharded=True)`."""

import concurrent.futures
import copy
import functools
import inspect
import re
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fused_gather
from fused_gather._dtensor.keep_sharded.replicating import Scope
from tests.support.compiling import one_graph_after
from tests.support.errors import assert_says, error_of
from tests.support.models import assert_same_gradients, whole
from tests.support.world import on_ranks

slow = pytest.mark.slow


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 51), nn.Linear(51, 32)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(23, 32), nn.Linear(32, 23)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


PLAN = {
    "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
    "blocks.*.norm": SequenceParallel(use_local_output=True),
    "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
    "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
    "head": ColwiseParallel(input_layouts=Shard(1)),
}


def train(world, mesh, compiled, checkpointed=False, fsdp_mesh=None):
    fused_gather.enable(keep_sharded=True)
    unsharded = Model().to(world.device)
    model = parallelize_module(copy.deepcopy(unsharded), mesh, PLAN)
    options = {"backend": "aot_eager", "dynamic": True, "fullgraph": True}
    for index, block in enumerate(model.blocks):
        block = checkpoint_wrapper(block) if checkpointed else block
        block = torch.compile(block, **options) if compiled == "blocks" else block
        model.blocks[index] = fully_shard(block, mesh=fsdp_mesh) if fsdp_mesh else block
    model = fully_shard(model, mesh=fsdp_mesh) if fsdp_mesh else model
    run = torch.compile(model, **options) if compiled == "whole" else model
    for step, length in enumerate((13, 18, 27)):
        tokens = torch.randint(23, (3, length)).to(world.device)
        expected = cross_entropy(unsharded(tokens).flatten(0, 1), tokens.flatten())
        with one_graph_after(step):
            logits = run(tokens)
            with loss_parallel():
                loss = cross_entropy(logits.flatten(0, 1), tokens.flatten())
                loss.backward()
        expected.backward()
        assert_close(whole(loss), expected)
        assert_same_gradients(model, unsharded)


@pytest.mark.parametrize(
    ("compiled", "checkpointed"),
    [
        pytest.param("no", False, marks=pytest.mark.core),
        pytest.param("whole", False, marks=slow),
        pytest.param("whole", True, marks=slow),
        pytest.param("blocks", True, marks=[pytest.mark.core, slow]),
    ],
)
@on_ranks(2, paths=("staged", "cuda"))
def test_an_odd_length_width_and_vocabulary(world, compiled, checkpointed):
    train(world, world.mesh, compiled, checkpointed)


@pytest.mark.parametrize("compiled", ["no", pytest.param("blocks", marks=slow)])
@on_ranks(4, paths=("staged", "cuda"))
def test_with_fsdp2(world, compiled):
    train(world, world.mesh_2d["tp"], compiled, True, world.mesh_2d["dp"])


class Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask):
        ctx.save_for_backward(mask)
        return x * mask

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class PlainParts(nn.Module):
    """Plain tensors meet the sequence shard in each way that they can."""

    def __init__(self, is_reentrant=None):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(4, 6), nn.Linear(6, 4), nn.LayerNorm(4)
        self.scale, self.is_reentrant = nn.Parameter(torch.tensor(2.0)), is_reentrant

    def middle(self, h):
        mask = (torch.arange(h.size(1), device=h.device) % 3)[:, None]
        total = torch.zeros(h.shape, device=h.device)
        total += self.norm(h) * self.scale
        return Masked.apply(h.sin() + total, mask)

    def forward(self, x, factor=1):
        h = self.down(self.up(x))
        if self.is_reentrant is None:
            return self.middle(h) * factor
        return checkpoint(self.middle, h, use_reentrant=self.is_reentrant) * factor


def plain_parts(world, mesh, *arguments):
    fused_gather.enable(keep_sharded=True)
    unsharded = PlainParts(*arguments).to(world.device)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel(output_layouts=Shard(1))}
    return parallelize_module(copy.deepcopy(unsharded), mesh, plan), unsharded


def on_a_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@slow
@pytest.mark.parametrize("is_reentrant", [None, pytest.param(False, marks=pytest.mark.core), True])
@on_ranks(2, paths=("staged", "cuda"))
def test_plain_tensors_in_the_forward_pass(world, is_reentrant):
    model, unsharded = plain_parts(world, world.mesh, is_reentrant)
    assert inspect.signature(model.forward) == inspect.signature(unsharded.forward)
    with implicit_replication():
        fused_gather.enable()
    compiled = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (model, unsharded)]
    for run, length in [(model, 7), (model, 1), (compiled, 9)]:
        x = world.data(2, length, 4)
        losses = [whole(on_a_thread(functools.partial(f, x))).sin().sum() for f in (run, unsharded)]
        assert_close(*losses)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            on_a_thread(loss.backward)
            optimizer.step()
        assert type(model.norm.weight.grad) is type(model.scale.grad) is torch.Tensor
        assert_same_gradients(model, unsharded)


@pytest.mark.core
@on_ranks(2, paths=("staged",))
def test_a_compiled_checkpoint_around_the_parallelized_module(world):
    model, unsharded = plain_parts(world, world.mesh)
    compiled = torch.compile(checkpoint_wrapper(model), backend="aot_eager", fullgraph=True)
    for run in (compiled, unsharded):
        whole(run(world.data(2, 7, 4))).sin().sum().backward()
    assert_same_gradients(model, unsharded)


@pytest.mark.core
@on_ranks(4, paths=("staged",))
def test_plain_tensors_elsewhere_raise(world):
    model, _ = plain_parts(world, world.mesh_2d["tp"])
    head = fully_shard(nn.Linear(4, 6), mesh=world.mesh_2d["dp"])
    own_batch = world.data(2, 7, 4, seed=world.mesh_2d["dp"].get_local_rank())
    result = model(own_batch)
    hooked = world.distribute(own_batch, Shard(1)).requires_grad_()
    hooked.register_hook(own_batch.mul)
    for mistake in (
        lambda: own_batch @ head.weight.T,
        lambda: result * own_batch,
        lambda: hooked.sum().backward(),
        lambda: Scope(world.mesh_2d["tp"]).run(torch.matmul, own_batch, head.weight.T),
    ):
        assert_says(
            error_of(mistake, kind=RuntimeError), "mixed torch.Tensor and DTensor", "convert"
        )


@pytest.mark.parametrize("experts", ["eager", "batched_mm"])
@on_ranks(2, paths=("staged",))
def test_mixtrals_experts_on_a_sequence_shard(world, experts):
    from tests.support.released_plan import tiny

    fused_gather.enable(keep_sharded=True)
    unsharded = tiny(world, "mixtral", experts_implementation=experts).model.layers[0].mlp
    split = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
    model = parallelize_module(copy.deepcopy(unsharded), world.mesh, split)
    results = [whole(each(world.data(2, 13, 32))) for each in (model, unsharded)]
    assert_close(*results, atol=1e-4, rtol=1e-4)
    for each in results:
        each.sin().sum().backward()
    assert_same_gradients(model, unsharded)


@pytest.mark.parametrize("is_reentrant", [False, True])
@on_ranks(2, paths=("staged",))
def test_transformers_own_checkpointing(world, is_reentrant):
    from tests.support.released_plan import sharded_copy, tiny

    unsharded = tiny(world, "llama").train()
    model = sharded_copy(world, unsharded)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    tokens = torch.randint(1, 101, (2, 13))
    for each in (model, unsharded):
        each(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    assert_same_gradients(model, unsharded)


class OwnStyle(ParallelStyle):
    """Shares no code with torch's."""

    use_local_output = True

    def _apply(self, module, mesh):
        def hook(module, inputs, output):
            output = output.redistribute(placements=[Shard(1)])
            return output.to_local() if self.use_local_output else output

        module.register_forward_hook(hook)
        return module


@pytest.mark.core
@on_ranks(2, paths=("staged",))
def test_every_style_keeps_just_what_it_must(world):
    fused_gather.enable(keep_sharded=True)
    x = world.distribute(world.data(2, 7, 4), Replicate())
    for placement, kind in [
        (Shard(1), DTensor),
        (Shard(2), torch.Tensor),
        (Replicate(), torch.Tensor),
    ]:
        inputs = {"input_layouts": Replicate(), "desired_input_layouts": placement}
        outputs = {"output_layouts": Replicate(), "desired_output_layouts": placement}
        both = {**inputs, **outputs, "output_layouts": placement, "use_local_input": True}
        styles = [
            PrepareModuleInput(**inputs, use_local_output=True),
            PrepareModuleOutput(**outputs),
            PrepareModuleInputOutput(**both),
            *([OwnStyle()] if placement == Shard(1) else []),
        ]
        for style in styles:
            module = parallelize_module(nn.Identity(), world.mesh, style)
            with CommDebugMode() as mode:
                result = module(x)
            assert type(result) is kind and mode.get_total_counts() == 0
            assert result.size(1) == 7
            assert getattr(style, "use_local_output", True)  # the user's object is unchanged


@on_ranks(2, paths=("staged",))
def test_heads_that_the_ranks_do_not_divide(world):
    fused_gather.enable(keep_sharded=True)
    attention = nn.ModuleDict({"query": nn.Linear(24, 24)})
    attention.head_dim = 8
    message = error_of(parallelize_module, attention, world.mesh, {"query": ColwiseParallel()})
    assert_says(message, "3 heads of 8", "2 ranks do not divide")


def modules_too_late():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with fused_gather.enabled(keep_sharded=True):
            text = " ".join(str(warning.message) for warning in caught)
    return sum(map(int, re.findall(r"too late for (\d+) modules.*before parallelize_mod", text)))


@pytest.mark.core
@pytest.mark.parametrize("early", [False, True])
@on_ranks(2, paths=("staged",))
def test_switching_it_on_too_late(world, early):
    before = modules_too_late()  # torch's caches can keep an earlier test's model alive
    with fused_gather.enabled(keep_sharded=early):
        model = parallelize_module(Model(), world.mesh, PLAN)
        assert isinstance(model.embedding(torch.zeros(1, 7).long()), DTensor) == early
    assert modules_too_late() == before + (0 if early else 8)
