"""A split model's gradients at their edges, beside the unsharded model's."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.testing import assert_close

from fused_gather import context_parallel, tensor_parallel
from tests.models.families import (
    Block,
    assert_equal_on_all_ranks,
    assert_near,
    both,
    each_call,
    plan_for,
    text,
    tiny,
)
from tests.support.errors import assert_says, error_of
from tests.support.models import whole
from tests.support.world import on_ranks

slow, core = pytest.mark.slow, pytest.mark.core
PATHS = "staged", "cuda"


@each_call
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
@on_ranks(2, paths=PATHS)
def test_a_batch_with_no_label(world, call, compiled):
    model, unsharded = both(world, call, tiny("llama", num_hidden_layers=1))
    inputs = text(2, 7, world.device)
    inputs["labels"] = torch.full_like(inputs["labels"], -100)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    for each, parameters in [(run, model.parameters()), (unsharded, unsharded.parameters())]:
        loss = each(**inputs, use_cache=False).loss
        loss.backward()
        assert loss.isnan() and not any(whole(x.grad).any() for x in parameters)


class Head(nn.Linear):
    def forward(self, x, target, **options):
        is_banned = torch.arange(7, device=x.device) % 4 == 0
        logits = super().forward(x).masked_fill(is_banned, -torch.inf)
        return F.cross_entropy(logits, target, **options)


@on_ranks(2, paths=PATHS)
def test_an_ignored_class_that_is_masked_out(world):
    model, unsharded = both(world, tensor_parallel, Head(3, 7), ColwiseParallel())
    for ignored in (0, 4, -100):
        inputs = world.data(3, 3), torch.tensor([1, ignored, 5], device=world.device)
        losses = [each(*inputs, ignore_index=ignored) for each in (model, unsharded)]
        assert losses[1].isfinite()
        assert_close(*losses)
        assert_near(
            *map(lambda x, m: torch.autograd.grad(x, m.weight)[0], losses, (model, unsharded))
        )


class Picking(nn.Sequential):
    def forward(self, x, labels):
        return super().forward(x).log_softmax(-1).gather(-1, labels[..., None])


@each_call
@on_ranks(2, paths=("staged",))
def test_a_label_outside_the_vocabulary_stops_all_ranks(world, call):
    model, _ = both(world, call, tiny("llama", num_hidden_layers=1))
    picking, _ = both(world, call, Picking(Block()), *plan_for(call))
    for wrong in (101, -1):
        labels = torch.tensor([[1, 2, 3, 1, 2, wrong]])
        message = error_of(model, labels.clamp(0, 9), labels=labels, kind=RuntimeError)
        assert_says(message, "outside the vocabulary")
        assert_says(error_of(picking, world.data(1, 6, 4), labels, kind=RuntimeError), "outside")


def second_derivatives(model, inputs):
    """A Hessian-vector product, and the gradients of a penalty on the input's gradient."""
    embedded = model.get_input_embeddings()(inputs["input_ids"])
    loss, parameters = (
        model(inputs_embeds=embedded, labels=inputs["labels"]).loss,
        [*model.parameters()],
    )
    of_input, *grads = torch.autograd.grad(loss, [embedded, *parameters], create_graph=True)
    product = sum(
        (whole(x) * whole(p).detach().cos()).sum() for x, p in zip(grads, parameters, strict=True)
    )
    options = {"retain_graph": True, "materialize_grads": True}
    return [
        *torch.autograd.grad(product, parameters, **options),
        *torch.autograd.grad(of_input.pow(2).sum(), parameters, **options),
    ]


@core
@each_call
@pytest.mark.parametrize(
    ("family", "heads", "attention"),
    [
        ("llama", (4, 2), "sdpa"),
        pytest.param("llama", (3, 1), "sdpa", marks=slow),
        pytest.param("qwen2", (3, 1), "eager", marks=slow),
        pytest.param("mixtral", (4, 2), "eager", marks=slow),
    ],
)
@on_ranks(2, slow=(4,), paths=PATHS)
def test_second_derivatives(world, call, family, heads, attention):
    options = {"experts_implementation": "eager"} if family == "mixtral" else {}
    base = tiny(family, heads, attn_implementation=attention, **options)
    models = both(world, call, base)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        found = [second_derivatives(each, text(2, 5, world.device)) for each in models]
    names = [name for name, _ in base.named_parameters()] * 2
    for name, ours, theirs in zip(names, *found, strict=True):
        assert_near(ours, theirs, name)


@each_call
@on_ranks(2, paths=("staged",))
def test_a_kernel_with_no_second_derivative_raises(world, call):
    for each in both(world, call, tiny("llama", num_hidden_layers=1)):
        message = error_of(second_derivatives, each, text(2, 5), kind=RuntimeError)
        assert_says(message, "derivative for aten::_scaled_dot_product", "not implemented")


@core
@each_call
@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2, 4, paths=PATHS)
def test_all_ranks_skip_a_step_that_overflows_on_one(world, call, fused):
    model = nn.Sequential(nn.LayerNorm(4), Block()).to(world.device)
    call(model, world.mesh if world.size == 2 else world.mesh_2d["tp"], *plan_for(call, "1"))
    if world.size == 4:
        fully_shard(model, mesh=world.mesh_2d["dp"])
    optimizer, scaler = (
        torch.optim.AdamW(model.parameters(), fused=fused),
        torch.GradScaler(world.device),
    )
    for overflows in (True, False):
        before = [whole(each).detach().clone() for each in model.parameters()]
        optimizer.zero_grad()
        scaler.scale(model(world.data(2, 7, 4)).sin().mean()).backward()
        grad = model[1].up.weight.grad
        is_first = not isinstance(grad, DTensor) or not any(grad.device_mesh.get_coordinate())
        if overflows and is_first:
            (grad.to_local() if isinstance(grad, DTensor) else grad)[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        after = map(whole, model.parameters())
        assert [*map(torch.equal, before, after)] == [overflows] * len(before)
        assert scaler.get_scale() == 2**15


@torch.library.custom_op("fused_gather_tests::rounded_apart", mutates_args=())
def rounded_apart(x: torch.Tensor) -> torch.Tensor:
    """What a kernel that adds with atomics does."""
    return x * (1 + 2**-20 * dist.get_rank())


rounded_apart.register_fake(torch.empty_like)


class Atomics(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return rounded_apart(grad)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum((0, 1))


class WithWholeLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(9, 4, max_norm=1.5), nn.Conv1d(4, 4, 3, padding=1)
        self.places, self.turn = nn.Parameter(torch.randn(9, 4)), nn.Parameter(torch.randn(4, 4))
        self.gains, self.shift = nn.Parameter(torch.randn(2, 1, 4)), nn.Parameter(torch.randn(4))
        self.scale, self.blocks = nn.Parameter(torch.randn(4)), nn.Sequential(Block())

    def forward(self, ids):
        x = (self.embed(ids) + self.places[: ids.size(1)]) @ self.turn.T * (1 + self.gains.float())
        x += self.shift
        x = self.blocks(Atomics.apply(Scale.apply(x, self.scale)))
        return Atomics.apply(self.conv(x.mT))


@core
@each_call
@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=slow)])
@on_ranks(2, paths=PATHS)
def test_replicas_get_the_same_gradient_bit_for_bit(world, call, backend):
    model, unsharded = both(world, call, WithWholeLayers(), *plan_for(call, "blocks.*"))
    for each in (model, unsharded) if backend else ():
        each.embed.max_norm = None  # which writes to its weight
        each.scale.requires_grad_(False)  # no graph shows us the call of a model's own function
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    for each in (run, unsharded):
        each(torch.arange(14, device=world.device).view(2, 7) % 9).sin().sum().backward()
    for (name, ours), theirs in zip(model.named_parameters(), unsharded.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, name)
    assert_equal_on_all_ranks(*[each.grad for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize("family", ["gemma2", "falcon", "mixtral"])
@on_ranks(2, paths=("staged",))
def test_a_gradient_that_is_summed_is_not_sent_again(world, family):
    model, _ = both(world, context_parallel, tiny(family))
    loss = model(**text(2, 13), use_cache=False).loss
    with torch.profiler.profile(record_shapes=True) as profile:
        loss.backward()
    sent = [x.input_shapes[0] for x in profile.events() if "functional::broadcast" in x.name]
    assert sent == [[101, 32]]
