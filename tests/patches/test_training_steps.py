"""What surrounds a model in a training step: dropout, attention, the loss, clipping, optimizers."""

import functools
import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import context_parallel, register_sharding
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing import assert_close

import fused_gather
from tests.patches.test_ordinary_ops import ONE_PATH, check, check_one_graph
from tests.support.errors import assert_says, error_of
from tests.support.models import whole
from tests.support.ranks import Ranks
from tests.support.world import World, on_ranks, placed

pytestmark = pytest.mark.core
aten = torch.ops.aten

DRAWS = [
    lambda x: F.dropout(x, 0.5),
    lambda x: F.dropout(x.clone(), 0.5, inplace=True),
    lambda x: torch.native_dropout(x, 0.5, True)[0],
    lambda x: torch.randn_like(x) + x,
    lambda x: x.clone().uniform_(),
    lambda x: x.clone().exponential_(),
    lambda x: torch.bernoulli(x.sigmoid()),
]


@pytest.mark.slow
@on_ranks(3, paths=("staged",))
def test_random_ops_draw_what_the_unsharded_op_does(world):
    fused_gather.enable()
    compiled = [torch.compile(DRAWS[0], backend="aot_eager", dynamic=True)]
    cases = (13, Shard(1)), (12, Shard(1)), (2, Shard(1)), (5, Partial())
    for draw, (length, placement) in itertools.product(DRAWS + compiled, cases):
        x, found = world.data(3, length, 4), []
        for given in (placed(world, x, placement), x):
            torch.manual_seed(0)
            found.append((whole(draw(given)), torch.rand(3)))
        assert_close(*found)


@on_ranks(2, paths=("staged",))
def test_bert_with_its_dropout(world):
    from tests.support.released_plan import sharded_copy, tiny

    rates = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    model = sharded_copy(world, tiny(world, "bert", **rates)).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=True)
    for _ in range(2):
        loss = model(input_ids=torch.randint(1, 101, (2, 13)), labels=torch.tensor([0, 1])).loss
        loss.backward()
        optimizer.step()
    replicated = [
        p for p in model.parameters() if Shard not in map(type, getattr(p, "placements", ()))
    ]
    own = [p.to_local() if isinstance(p, DTensor) else p for p in (loss, *replicated)]
    own = torch.cat([each.detach().flatten() for each in own])[None]
    assert_close(*fused_gather.gather_unpad(own, 0, 2))


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@on_ranks(3, paths=ONE_PATH)
def test_loss_parallel(world, smoothing):
    fused_gather.enable()
    reductions = "mean", "sum", "none"
    for reduction, is_weighted, extra in itertools.product(reductions, (False, True), ([], [2, 3])):
        target = world.data(5, *extra, dtype=torch.int64) % 7
        target[1] = -100
        weight = world.data(7).abs() if is_weighted else None
        options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}
        loss = functools.partial(F.cross_entropy, target=target, **options)
        with loss_parallel():
            check(world, loss, loss, (5, 7, *extra), Shard(1))
    with loss_parallel():
        check(world, *2 * [lambda x: x.log_softmax(1).square()], (5, 7), Shard(1))


@on_ranks(2, paths=("staged",))
def test_torchs_context_parallel_has_no_ring_on_the_cpu(world):
    fused_gather.enable()
    for length in (8, 7):
        x = world.shard(world.data(1, 2, length, 4), 2)
        with context_parallel(world.mesh, buffers=[world.data(8)], buffer_seq_dims=[0]):
            message = error_of(F.scaled_dot_product_attention, x, x, x, kind=NotImplementedError)
        assert_says(message, "context_parallel()", "flash_attention", "pass DTensors")


def attend_by_the_gpus_rule():
    """Torch has a rule only for the GPU's kernels. Registering one cannot be undone."""
    by_heads, forward = Shard(1), aten._scaled_dot_product_flash_attention_for_cpu.default

    @register_sharding(forward)
    def _(*args, **kwargs):
        return [([p] * 2, [p] * 3 + [None] * (len(args) - 3)) for p in (Replicate(), by_heads)]

    @register_sharding(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
    def _(*args, **kwargs):
        return [([p] * 3, [p] * 6 + [None] * (len(args) - 6)) for p in (Replicate(), by_heads)]

    def run(*inputs):
        result = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
        if isinstance(result, DTensor) and inputs[1].size(1) > 1:  # torch splits no single head
            assert result.placements == (by_heads,)
        return list(map(whole, (result, *torch.autograd.grad(whole(result).sin().sum(), inputs))))

    fused_gather.enable()
    world = World(2, "staged")
    for heads, groups in (12, 3), (6, 3), (8, 2), (4, 1), (3, 3):
        inputs = [
            world.data(2, n, 5, 4, seed=seed) for seed, n in enumerate((heads, groups, groups))
        ]
        ours = [world.distribute(each, by_heads).requires_grad_() for each in inputs]
        assert_close(run(*ours), run(*(each.clone().requires_grad_() for each in inputs)))


def test_grouped_heads_that_the_ranks_do_not_divide():
    with Ranks(2) as ranks:
        ranks.run(attend_by_the_gpus_rule, environment={"FUSED_GATHER_TRANSPORT": "staged"})


def parameters(world, is_mixed=True):
    """On 3 ranks the last holds no row of the first two. The last is plain."""
    shapes = [(2, 5), (4, 3), (7, 4), (3, 2), (4, 2)]
    placements = [Shard(0), Shard(0), Shard(1), Replicate(), None if is_mixed else Shard(0)]
    both = [], []
    for seed, (shape, placement) in enumerate(zip(shapes, placements, strict=True)):
        for found, where in zip(both, (placement, None), strict=True):
            value, grad = (world.data(*shape, seed=seed + step) for step in (0, 9))
            if where is not None:
                value, grad = (world.distribute(each, where) for each in (value, grad))
            found.append(nn.Parameter(value))
            found[-1].grad = grad
    return both


@on_ranks(3, paths=ONE_PATH)
def test_clipping(world):
    fused_gather.enable()
    for order, foreach, is_mixed in itertools.product((2, 1, torch.inf), (None, False), (0, 1)):
        both = parameters(world, is_mixed)
        norms = [nn.utils.clip_grad_norm_(each, 0.5, order, True, foreach) for each in both]
        if world.rank == 0:
            assert_close(*(each.item() for each in norms), atol=1e-5, rtol=1e-5)
        for each in both:
            nn.utils.clip_grad_value_(each, 0.1, foreach)
        assert_close(*([whole(p.grad) for p in each] for each in both))


@on_ranks(3, paths=ONE_PATH)
def test_torchs_optimizers(world):
    fused_gather.enable()
    names = "SGD Adam AdamW Adadelta Adafactor Adagrad Adamax ASGD NAdam RAdam RMSprop Rprop Muon"
    for name, kind in itertools.product(names.split(), (None, "foreach", "fused")):
        optimizer = getattr(torch.optim, name)
        if kind and kind not in inspect.signature(optimizer).parameters:
            continue
        both = parameters(world)
        for each in both:
            stepper = optimizer(each, lr=0.1, **{kind: True} if kind else {})
            for _ in range(2):
                stepper.step()
        tolerance = 3e-2 if name == "Muon" else 1e-4  # which computes in bfloat16
        found = ([whole(p).detach() for p in each] for each in both)
        assert_close(*found, atol=tolerance, rtol=tolerance, msg=lambda x: f"{name} {kind}: {x}")  # noqa: B023


@on_ranks(3, paths=ONE_PATH)
def test_lbfgs(world):
    fused_gather.enable()
    both = [each[1:3] for each in parameters(world)]
    for each in both:

        def closure(each=each):
            loss = sum(whole(p).cos().sum() for p in each)
            for p, grad in zip(each, torch.autograd.grad(loss, each), strict=True):
                p.grad = grad
            return loss

        torch.optim.LBFGS(each, lr=0.1, max_iter=3).step(closure)
    assert_close(*([whole(p).detach() for p in each] for each in both))


@pytest.mark.slow
@on_ranks(3, paths=("staged",))
def test_foreach_ops_with_an_empty_shard(world):
    fused_gather.enable()
    checked = 0
    for name in (each for each in dir(torch) if each.startswith("_foreach_")):
        for count in (1, 2, 3):
            ours, plain = (
                [[p.detach().abs() / 9 + i / 9 for p in each[1:3]] for i in range(count)]
                for each in parameters(world)
            )
            try:
                expected = getattr(torch, name)(*plain) or plain[0]
            except (TypeError, RuntimeError):
                continue
            actual = getattr(torch, name)(*ours) or ours[0]
            assert_close(list(map(whole, actual)), list(expected), equal_nan=True, msg=name)
            checked += 1
    assert checked > 70


COMPILED = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x[:, None], size=(9, 6), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x[:, None], size=(5, 6), mode="bicubic"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED)
@on_ranks(2, paths=ONE_PATH)
def test_compiled_interpolation(world, name):
    fused_gather.enable()
    check_one_graph(world, COMPILED[name], COMPILED[name], Shard(0), lengths=(23,))


@pytest.mark.parametrize("fullgraph", [False, True])
@on_ranks(2, paths=ONE_PATH)
def test_compiled_ops_whose_shapes_depend_on_data(world, fullgraph):
    fused_gather.enable()
    for function in (lambda x: (x > 0).nonzero()), (lambda x: torch.unique(x.detach().round())):
        compiled = torch.compile(function, backend="aot_eager", dynamic=True, fullgraph=fullgraph)
        for length in (7, 10):
            check(world, compiled, function, (3, length, 4), Shard(1))
