import pytest
import torch
from torch import nn

from fused_gather import context_parallel
from tests.models import diffusion
from tests.models.families import (
    assert_near,
    both,
    check_step,
    collectives_of_a_block,
    logged_gathers,
    text,
    tiny,
)
from tests.support.compiling import one_graph_after
from tests.support.errors import assert_says, error_of
from tests.support.world import on_ranks

PATHS = "staged", "cuda"


@on_ranks(4, paths=PATHS)
def test_encoders(world):
    inputs = text(2, 13, world.device)
    inputs["attention_mask"] = (torch.arange(13) < torch.tensor([[13], [6]])).to(world.device)
    check_step(*both(world, context_parallel, tiny("bert", (3, 3), "ForMaskedLM")), inputs)
    images = {"pixel_values": world.data(2, 3, 16, 16), "labels": inputs["labels"][:, 0] % 2}
    for family in ("vit", "dinov2"):  # 17 tokens
        unsharded = tiny(family, (3, 3), "ForImageClassification", image_size=16, patch_size=4)
        with logged_gathers() as log:
            check_step(*both(world, context_parallel, unsharded), images)
        assert not log, log


@pytest.mark.slow
@pytest.mark.parametrize("name", diffusion.NAMES)
@on_ranks(4, paths=("staged",))
def test_diffusers(world, name):
    unsharded, inputs = diffusion.make(name)
    model, _ = both(world, context_parallel, unsharded)
    model.enable_gradient_checkpointing()
    check_step(model, unsharded, inputs)
    with torch.inference_mode():
        assert_near(model.eval()(**inputs)[0], unsharded.eval()(**inputs)[0])


@pytest.mark.slow
@on_ranks(2, paths=("staged",))
def test_compiled_flux(world):
    model, unsharded = both(world, context_parallel, diffusion.make(diffusion.NAMES[0])[0])
    model.compile(backend="aot_eager", fullgraph=True)
    for step, image in enumerate((35, 48)):
        inputs = diffusion.make(diffusion.NAMES[0], image=image)[1]
        torch._dynamo.maybe_mark_dynamic(inputs["hidden_states"], 1)
        torch._dynamo.maybe_mark_dynamic(inputs["img_ids"], 0)
        with one_graph_after(step), torch.no_grad():
            assert_near(model(**inputs)[0], unsharded(**inputs)[0])


@pytest.mark.parametrize("family", ["llama", "mixtral", "bert", "flux", "minicpm3"])
@on_ranks(2, paths=("staged",))
def test_a_block_gathers_nothing(world, family):
    def make(depth):
        if family == "flux":
            return diffusion.make(diffusion.NAMES[0], depth)[0]
        options = {"sliding_window": None} if family == "mixtral" else {}
        return tiny(family, head="", num_hidden_layers=depth, **options)

    inputs = {"input_ids": text(2, 13)["input_ids"]}
    inputs = diffusion.make(diffusion.NAMES[0])[1] if family == "flux" else inputs
    forward, backward = collectives_of_a_block(world, context_parallel, make, inputs)
    assert set(forward) == {"all_to_all"} and set(backward) == {"all_to_all", "all_reduce"}, (
        forward,
        backward,
    )
    assert family not in ("llama", "bert") or forward["all_to_all"] == backward["all_to_all"] == 2


class Mixer(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.linear, self.conv, self.mix = nn.Linear(4, 4), nn.Conv1d(4, 4, 3, padding=1), mix

    def forward(self, x):
        return x + self.mix(self, self.linear(x))


def _shifted_in_place(_, x):
    x = x.clone()
    x[:, 1:][:, 2].mul_(3)
    return x


MIXES = {
    "conv1d": lambda module, x: module.conv(x.mT).mT,
    "cumsum": lambda _, x: x.cumsum(1),
    "roll": lambda _, x: x.roll(1, 1),
    "fft": lambda _, x: torch.fft.fft(x, dim=1).real,
    "softmax": lambda _, x: x.softmax(1),
    "einsum": lambda _, x: torch.einsum("bsd,btd,bte->bse", x, x, x),
    "getitem": _shifted_in_place,
}
# With a width this small, the other rules have nowhere to move the split.
KEEP_THE_SPLIT = "conv1d", "roll"


@pytest.mark.core
@pytest.mark.parametrize("name", MIXES)
@on_ranks(4, paths=PATHS)
def test_a_layer_that_mixes_positions(world, name):
    model, unsharded = both(
        world, context_parallel, nn.Sequential(*[Mixer(MIXES[name]) for _ in "ab"])
    )
    with logged_gathers() as log:
        check_step(model, unsharded, {"input": world.data(2, 5, 4)})
    assert not log if name in KEEP_THE_SPLIT else any(name in line for line in log), log


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, mixes):
        ctx.mixes = mixes
        ctx.save_for_backward(x, weight)
        return (x * weight).flip(1) if mixes else x * weight

    @staticmethod
    def backward(ctx, grad):
        (x, weight), grad = ctx.saved_tensors, grad.flip(1) if ctx.mixes else grad
        return grad * weight, (grad * x).sum((0, 1)), None


@pytest.mark.parametrize("mixes", [False, True])
@on_ranks(2, paths=PATHS)
def test_a_model_s_own_autograd_function(world, mixes):
    block = Mixer(lambda module, x: Scale.apply(x, module.conv.bias, mixes))
    model, unsharded = both(world, context_parallel, nn.Sequential(block))
    for each in (model, unsharded):
        each(world.data(2, 5, 4)).sin().sum().backward()
    for ours, theirs in zip(model.parameters(), unsharded.parameters(), strict=True):
        assert type(ours.grad) is type(theirs.grad)
        assert_near(ours.grad, theirs.grad)


@pytest.mark.slow
@pytest.mark.core
@on_ranks(2, paths=("staged",))
def test_an_op_that_writes_to_a_gathered_copy(world):
    def mix(module, x):
        torch.ops.aten.mul_.Scalar(x, 2)
        return MIXES["conv1d"](module, x)

    block = Mixer(mix)
    model, unsharded = both(world, context_parallel, nn.Sequential(block))
    check_step(model, unsharded, {"input": world.data(2, 7, 4)})
    model.compile(backend="aot_eager", fullgraph=True)
    check_step(model, unsharded, {"input": world.data(2, 7, 4)})


def _base_changes(_, x):
    x = x.clone()
    tail = x[:, 1:]
    x += 1
    return torch.cat([x[:, :1], tail], 1)


def _only_the_slice_is_left(_, x):
    tail = x.clone()[:, 1:]
    tail += 1
    return torch.cat([x[:, :1], tail], 1)


class Joint(nn.Sequential):
    _cp_plan = "a plan"


@pytest.mark.core
@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2, paths=("staged",))
def test_a_write_to_a_slice_that_is_a_copy(world, compiled):
    inputs = {"input": world.data(2, 7, 4)}
    for mix in (_shifted_in_place, _base_changes, _only_the_slice_is_left):
        model, unsharded = both(world, context_parallel, Joint(Mixer(mix)))
        if compiled:
            model.compile(backend="aot_eager", fullgraph=True)
        if mix is _only_the_slice_is_left or not compiled:
            check_step(model, unsharded, inputs)
        else:
            assert_says(error_of(model, **inputs, kind=RuntimeError), "share its memory", "clone()")


@pytest.mark.slow
@pytest.mark.parametrize(
    "heads",
    [pytest.param((9, 3), marks=pytest.mark.core), pytest.param((4, 2), marks=pytest.mark.variant)],
)
@on_ranks(2, paths=PATHS)
def test_values_under_inductor(world, heads):
    model, unsharded = both(world, context_parallel, tiny("llama", heads, num_hidden_layers=1))
    model.compile(fullgraph=True)
    for step, length in enumerate((37, 50)):
        inputs = text(2, length, world.device)
        torch._dynamo.maybe_mark_dynamic(inputs["input_ids"], 1)
        with one_graph_after(step):
            ours, theirs = check_step(model, unsharded, inputs | {"use_cache": False})
        assert_near(ours.logits, theirs.logits)
