"""What leaves a split model acts as the whole tensor, in the user's code and its backward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.testing import assert_close

from fused_gather import tensor_parallel
from tests.models.families import Block, assert_near, both, each_call, plan_for, text, tiny
from tests.support.models import whole
from tests.support.world import on_ranks

slow, core = pytest.mark.slow, pytest.mark.core
PATHS = "staged", "cuda"


def check_losses(models, loss_of):
    """Any rank may read the loss alone."""
    losses = [loss_of(each) for each in models]
    for loss in losses:
        loss.backward()
    if torch.distributed.get_rank() == 0:
        assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-4)
    pairs = zip(models[0].parameters(), models[1].named_parameters(), strict=True)
    for ours, (name, theirs) in pairs:
        assert ours.grad is None or isinstance(ours.grad, DTensor) == isinstance(ours, DTensor), (
            name
        )
        assert_near(ours.grad, theirs.grad, name)
        ours.grad = theirs.grad = None


@core
@each_call
@pytest.mark.parametrize(
    "compiled", ["", *[pytest.param(x, marks=slow) for x in ("model", "step")]]
)
@on_ranks(2, paths=PATHS)
def test_the_logits(world, call, compiled):
    models = both(world, call, tiny("llama", num_hidden_layers=1, use_cache=False))
    if compiled == "model":
        models[0].compile(backend="aot_eager", fullgraph=True)
    inputs = text(2, 8, world.device)
    labels = inputs["labels"]

    def with_z_loss(model):
        out = model(**inputs)
        picked = out.logits.log_softmax(-1).gather(-1, labels[:, 1:, None])
        return out.loss + out.logits.logsumexp(-1).pow(2).mean() + picked.cumsum(1).mean()

    step = torch.compile(with_z_loss, backend="aot_eager", fullgraph=True)
    check_losses(
        models, lambda x: (step if compiled == "step" and x is models[0] else with_z_loss)(x)
    )
    ours, theirs = (each(**inputs).logits for each in models)
    assert_close(
        (ours.argmax(-1) == labels).sum().full_tensor(), (theirs.argmax(-1) == labels).sum()
    )
    assert_near(ours.full_tensor(), theirs)
    with_nan = ours.detach().masked_fill(F.one_hot(labels, 101).bool(), torch.nan)
    assert whole(with_nan.amax((1, 2))).isnan().all() and whole(with_nan[:1].max()).isnan()


@core
@each_call
@on_ranks(2, paths=PATHS)
def test_losses_that_the_user_makes(world, call):
    models, inputs = both(world, call, tiny("llama")), text(2, 7, world.device)
    tokens = inputs["input_ids"]

    def from_a_hook(model):
        seen = []
        with model.model.layers[0].mlp.register_forward_hook(lambda *x: seen.append(x[2])):
            loss = model(**inputs).loss
        return loss + (seen[0] * world.data(2, 7, 32)).pow(2).mean()

    def from_the_parameters(model):
        return model(**inputs).loss + 0.1 * sum(each.pow(2).sum() for each in model.parameters())

    def with_the_head(model):
        logits = F.linear(model.model(tokens)[0], model.lm_head.weight)
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    def in_chunks(model):
        hidden, options = model.model(tokens)[0].flatten(0, 1), nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(
            hidden, model.lm_head.weight, tokens.flatten(), options=options
        )

    for loss_of in (from_a_hook, from_the_parameters, with_the_head):
        check_losses(models, loss_of)
    if hasattr(F, "linear_cross_entropy"):
        check_losses(models, in_chunks)


@core
@each_call
@on_ranks(2, paths=PATHS)
def test_gradients_of_hidden_states(world, call):
    found = []
    for model in both(world, call, tiny("llama")):
        seen, hooked = [], []
        model.model.layers[0].mlp.register_forward_hook(lambda *x, seen=seen: seen.append(x[2]))
        layer = model.model.layers[1].self_attn.v_proj
        layer.register_forward_hook(lambda *x, seen=seen: seen.append(x[1][0]))
        out = model(**text(2, 7, world.device), output_hidden_states=True)
        first, second, last = out.hidden_states
        assert type(second) is torch.Tensor
        for each in (*out.hidden_states, *seen, out.logits):
            each.retain_grad()
        second.register_hook(lambda grad, hooked=hooked: hooked.append(grad) or grad * 2)
        (out.loss + last.pow(2).mean()).backward(retain_graph=True)
        grads = [
            first.grad,
            second.grad,
            last.grad,
            *[x.grad for x in seen],
            out.logits.grad,
            *hooked,
        ]
        grads = [whole(each).clone() for each in grads]
        found.append(grads + list(torch.autograd.grad(out.loss, [*seen, out.logits])))
    for index, (ours, theirs) in enumerate(zip(*found, strict=True)):
        assert_near(ours, theirs, f"gradient {index}")


class Result:
    def __init__(self, states):
        self.states = states


class WithFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.norm = nn.Parameter(torch.randn(7, 4)), nn.LayerNorm(4)
        self.blocks = nn.Sequential(Block(), Block())

    def forward_features(self, x):
        return self.norm(self.blocks(x + self.places))

    def forward(self, x):
        return Result(self.forward_features(x))


@core
@each_call
@on_ranks(2, paths=PATHS)
def test_the_user_s_own_classes_and_methods(world, call):
    models, x = both(world, call, WithFeatures(), *plan_for(call, "blocks.*")), world.data(2, 7, 4)
    check_losses(models, lambda model: F.mse_loss(model(x).states, x))
    check_losses(models, lambda model: F.mse_loss(model.forward_features(x), x))


@each_call
@on_ranks(2, paths=PATHS)
def test_an_extra_attribute_of_an_output(world, call):
    from transformers.modeling_outputs import BaseModelOutput

    class Tagged(nn.Sequential):
        def forward(self, x):
            result = BaseModelOutput(super().forward(x))
            result.tag, result.more = "kept", result.last_hidden_state.sin()
            return result

    models = both(world, call, Tagged(Block()), *plan_for(call))
    ours, theirs = (each(world.data(2, 7, 4)) for each in models)
    assert ours.tag == "kept" and type(ours[0]) is type(ours.last_hidden_state) is torch.Tensor
    assert_near(ours.more, theirs.more)


@slow
@each_call
@on_ranks(2, paths=("staged",))
def test_whisper_generates(world, call):
    import transformers

    sizes = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 7, "vocab_size": 101}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 20}
    tokens = dict.fromkeys([f"{x}_token_id" for x in ("pad", "bos", "eos", "decoder_start")], 1)
    torch.manual_seed(0)
    config = transformers.WhisperConfig(**sizes, **tokens, begin_suppress_tokens=None)
    base = transformers.WhisperForConditionalGeneration(config).eval()
    plan = {"model.*.layers.*.*.[qkv]_proj": ColwiseParallel()}
    plan["model.*.layers.*.*.out_proj"] = RowwiseParallel()
    options = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 3}
    ours, theirs = (
        each.generate(world.data(2, 8, 14), **options)
        for each in both(world, call, base, *[plan] * (call is tensor_parallel))
    )
    assert_close((ours.sequences, ours.logits), (theirs.sequences, theirs.logits))
