"""The ranks of a split model start each call from the same inputs, generators and weights."""

import collections
import copy
import dataclasses
import random
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_gather import context_parallel, gather_unpad
from tests.models.families import (
    Block,
    assert_equal_on_all_ranks,
    assert_near,
    both,
    check_step,
    each_call,
    plan_for,
    text,
    tiny,
)
from tests.support.compiling import no_recompiles
from tests.support.errors import assert_says, common_error
from tests.support.models import whole
from tests.support.world import on_ranks

slow, core = pytest.mark.slow, pytest.mark.core
PATHS = "staged", "cuda"


def refusal(world, run, good, bad):
    """A GPU's values are compared up to two calls later."""

    def calls():
        for inputs in [bad] + [good, good] * (world.device == "cuda"):
            run(inputs)

    run(good)
    message = common_error(calls)
    assert_says(message, "ranks [1]", "DistributedSampler")
    run(good)
    return message


@each_call
@on_ranks(2)
def test_inputs_are_compared_wherever_a_later_call_enters(world, call):
    model, unsharded = both(world, call, tiny("llama"))
    tokens = text(2, 7, world.device)["input_ids"]
    for entry in (model, model.forward, model.model):
        message = refusal(world, entry, tokens, tokens[:, world.rank :])
        assert_says(message, "argument 0 is torch.int64 [2, 7]", "[2, 6]")
        refusal(world, entry, tokens, tokens.roll(world.rank, 1))
    hidden = world.data(2, 7, 32)
    options = {"position_embeddings": model.model.rotary_emb(hidden, tokens)}
    refusal(world, lambda x: model.model.layers[1](x, **options), hidden, hidden + world.rank)
    message = common_error(model.train(world.rank == 0), tokens)
    assert_says(message, "in training mode on rank 0, and in eval mode on rank 1")
    check_step(model.train(), unsharded, text(2, 7, world.device))


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    name: str = ""


@dataclasses.dataclass(slots=True)
class Slots:
    x: torch.Tensor


class Opaque:
    def __init__(self, x):
        self.x, self.owner, self.rank = x, self, dist.get_rank()


class Unpacking(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block())

    def forward(self, batch, *unused):
        return self.blocks(
            batch["x"] if isinstance(batch, dict | collections.UserDict) else batch.x
        )


HOLDERS = [
    *(Record, Slots, Opaque, lambda x: {"x": x}, lambda x: collections.UserDict(x=x)),
    lambda x: types.SimpleNamespace(x=x),
]


@on_ranks(2, paths=PATHS)
def test_whatever_holds_the_inputs(world):
    model, _ = both(world, context_parallel, Unpacking())
    x, rank = world.data(2, 7, 4), world.rank
    for hold in HOLDERS:
        refusal(world, model, hold(x), hold(x + rank))
    ones = torch.ones(512, 1030, device=world.device)  # summed up, and not copied
    last, swapped = ones.clone(), ones.cumsum(1)
    last[-1, -1] += rank
    for good, bad in [
        *((0, rank), (0.5, 0.5 + rank), ("a", "ab"[rank]), ([1, 2], [1, 2 + rank])),
        *(
            (np.ones(3), np.ones(3) + rank),
            (torch.Generator(), torch.Generator().manual_seed(rank)),
        ),
        *((ones, ones * rank), (ones, last), (ones.double(), ones.double() * rank)),
        *((ones, swapped.roll(rank, 1)), (ones.bool(), ones.bool().tril(256 * rank))),
        (x[:0], x[:rank]),
        (x[0, 0, 0], x[0, 0, rank]),
        (gather_unpad(world.shard(x, 1), 1, 7, async_op=True), x + rank),
        (x.to_sparse(), (x + rank).to_sparse()),
        (x.cfloat().conj(), x.cfloat() + rank),
    ]:
        refusal(world, lambda extra: model(Record(x), Record([extra])), good, bad)
    for equal in (swapped.T.contiguous().T, ones[:1].expand(512, -1).cumsum(1), swapped):
        for _ in range(3):  # in another layout on each rank
            model(Record(x), equal if rank else swapped)


@core
@each_call
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=slow)])
@on_ranks(2, paths=PATHS)
def test_inputs_of_a_model_that_is_only_called_compiled(world, call, backend):
    model, _ = both(world, call, Unpacking(), *plan_for(call, "blocks.*"))
    x, longer = world.data(2, 7, 4), world.data(2, 7 + 2 * world.rank, 4)
    for run in (model, lambda batch: model(Record(batch.x * 2))):  # given, and computed
        run = torch.compile(run, backend=backend, fullgraph=True, dynamic=True)
        assert_says(common_error(run, Record(longer)), "ranks [1]", "[2, 9, 4]")
        with no_recompiles():
            refusal(world, run, Record(x, "unused"), Record(x + world.rank, "by the model"))
            run(Record(x)).sum().backward()


@slow
@core
@on_ranks(2, paths=("staged",))
def test_inputs_that_compiled_code_puts_together(world):
    model, _ = both(world, context_parallel, Unpacking())
    x = world.data(2, 7, 4)

    def changed(x, batch):
        batch["x"] = x + 1
        return model(batch)

    def broken(x):
        torch._dynamo.graph_break()
        return model({"x": x + 1})

    for run in [
        *(lambda x, hold=hold: model(hold(x + 1)) for hold in HOLDERS),
        lambda x: checkpoint(lambda x: model({"x": x + 1}), x, use_reentrant=False),
        broken,
    ]:
        torch.compiler.reset()
        refusal(world, torch.compile(run, backend="aot_eager"), x, x + world.rank)
    compiled = torch.compile(changed, backend="aot_eager", fullgraph=True)
    refusal(world, lambda x: compiled(x, {}), x, x + world.rank)


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def _draw(_, x):
    noise = torch.from_numpy(np.random.rand(*x.shape)).to(x) + torch.rand(x.shape, device=x.device)
    return x * noise * random.random()


class LayerDrop(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = block(x) if random.random() < 0.6 else x
        return x


@each_call
@on_ranks(2, paths=PATHS)
def test_each_call_draws_what_the_first_rank_would(world, call):
    blocks = LayerDrop(*[Block(_draw) for _ in range(4)])
    model, unsharded = both(world, call, blocks, *plan_for(call))
    for step in range(4):
        outputs = []
        for each, seed in [(model, step + 10 * world.rank), (unsharded, step)]:
            seed_all(seed)
            outputs.append((each(world.data(2, 7, 4)), random.random(), np.random.rand()))
            outputs[-1][0].sin().sum().backward()
        assert_close(*outputs)
    for ours, theirs in zip(model.parameters(), unsharded.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)


class Noisy(nn.Sequential):
    def forward(self, x):
        hidden = F.dropout((super().forward(x) * random.randint(1, 99)).cumsum(1))
        return hidden, hidden * random.uniform(1, 2)


@core
@each_call
@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=slow)])
@on_ranks(2, paths=PATHS)
def test_a_rank_that_draws_alone(world, call, backend):
    blocks = Noisy(*[Block(lambda _, x: F.dropout(x) - F.dropout(x)) for _ in range(2)])
    model, _ = both(world, call, blocks, *plan_for(call))
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    for _ in range(3):
        if world.rank == 0:
            next(iter(torch.utils.data.DataLoader([0]))), random.random()
            torch.rand(1, device=world.device)
        hidden, result = run(world.data(2, 7, 4))
        result.sum().backward()
        assert_equal_on_all_ranks(result, *[each.grad for each in model.parameters()])
        assert 1 <= result.norm() / hidden.norm() <= 2
    assert whole(model[1].up.weight.grad).any(), "two dropouts of one tensor were merged"


@slow
@on_ranks(2, paths=PATHS)
def test_wav2vec2_masks_by_numpy(world):
    sizes = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3)}
    options = {"mask_time_prob": 0.4, "mask_time_length": 2, "num_conv_pos_embeddings": 4}
    base = tiny("wav2vec2", head="ForCTC", num_conv_pos_embedding_groups=2, **sizes, **options)
    # The gradient of the keys' bias is only rounding.
    model, unsharded = both(world, context_parallel, base.train().double())
    inputs = {
        "input_values": world.data(2, 90).double(),
        "labels": text(2, 3, world.device)["labels"],
    }
    for each, seed in [(model, world.rank), (unsharded, 0)]:
        each.register_forward_pre_hook(lambda *_, seed=seed: np.random.seed(seed))
    check_step(model, unsharded, inputs)


def _project(block, x):
    drawn = block.own[0].random() + torch.rand((), generator=block.own[1]).item()
    return x @ block.matrix * block.held["rows"][0] * float(block.array[0] + drawn)


def seeded_apart(world, seed):
    seed_all(seed)
    model = nn.Sequential(Block(_project), Block()).to(world.device)
    model[0].matrix = torch.randn(4, 4, device=world.device)
    model[0].held = {"rows": [torch.randn((), device=world.device).expand(4)]}
    model[0].array = np.random.rand(2)
    model[0].own = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    if seed:
        model.logged = torch.zeros(3)
    return model


@each_call
@on_ranks(2, paths=PATHS)
def test_plain_attributes_are_shared(world, call):
    model = call(seeded_apart(world, world.rank), world.mesh, *plan_for(call))
    check_step(model, seeded_apart(world, 0), {"input": world.data(2, 7, 4)})


@each_call
@on_ranks(2, paths=PATHS)
def test_weights_that_are_drawn_after_the_split(world, call):
    model, _ = both(world, call, nn.Sequential(Block(), nn.LayerNorm(4)), *plan_for(call, "0"))
    x = world.data(2, 7, 4)
    for change in [
        lambda: nn.init.normal_(model[1].weight),
        lambda: model.append(nn.Linear(4, 4, device=world.device)),
        lambda: setattr(model, "2", nn.Linear(4, 4, device=world.device)),
    ]:
        torch.manual_seed(world.rank + 1)
        change()
        assert_equal_on_all_ranks(model(x), *model.parameters())


@each_call
@on_ranks(2, paths=("staged",))
def test_models_that_differ(world, call):
    model = nn.Sequential(Block(), nn.Linear(4, 2 + world.rank))
    message = common_error(call, model, world.mesh, *plan_for(call, "0"))
    assert_says(message, "1.weight is torch.float32 [2, 4] on rank 0", "[3, 4] on rank 1")
    assert not any("forward" in vars(each) for each in model.modules())


@core
@pytest.mark.parametrize("layout", ["other ranks", "the same ranks", "replicas"])
@on_ranks(4, paths=PATHS)
def test_fully_shard_before_context_parallel(world, layout):
    grid = world.mesh_2d
    shards, positions = {
        "other ranks": (grid["dp"], grid["tp"]),
        "the same ranks": (world.mesh, world.mesh),
        "replicas": (grid, world.mesh),
    }[layout]
    torch.manual_seed(world.rank)
    model = nn.Sequential(Block(), Block()).to(world.device)
    unsharded = copy.deepcopy(model)
    for module in (model[0], model):
        fully_shard(module, mesh=shards)
    with torch.no_grad():
        model(world.data(2, 7, 4))  # the root now holds gathered weights
    context_parallel(model, positions).reshard()
    assert_equal_on_all_ranks(*model.parameters())
    unsharded.load_state_dict({name: whole(x) for name, x in model.state_dict().items()})
    check_step(model, unsharded, {"input": world.data(2, 7, 4)})
