"""The sequence is found wherever a model keeps it, and the user hears of what stays whole."""

import logging
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fused_gather import context_parallel, tensor_parallel
from fused_gather._models.engine import shards
from tests.census import cases
from tests.models.families import both, check_step, each_call, logged_gathers, text, tiny
from tests.models.test_masks import at_any_length
from tests.support import inside
from tests.support.counting import Arithmetic, Sent
from tests.support.programs import seed_of_the_commit
from tests.support.world import on_ranks

PATHS = "staged", "cuda"

KEEP_THE_SPLIT = {
    "flatten": lambda x: x.flatten(0, 1),
    "merge": lambda x: x.flatten(1, 2),
    "windows": lambda x: x.view(2, 6, 5, 3, 4).transpose(2, 3).reshape(-1, 5, 4),
    "there and back": lambda x: x.reshape(-1, 4).sin().view(2, 30, 12),
    "slice": lambda x: x[:, 3:-2, ..., 1:],
    "narrow": lambda x: x.narrow(1, -20, 11),
    "every other": lambda x: x[:, ::2],
    "split": lambda x: torch.cat(x.split([1, 20, 9], 1)[::-1], 1),
    "chunk": lambda x: torch.mul(*x.chunk(2, 1)),
    "cumsum": lambda x: x.cumsum(1),
    "flip": lambda x: x.flip(1),
    "einsum": lambda x: torch.einsum("bsd,bde->bse", x, torch.einsum("bsd,bse->bde", x, x)),
    "baddbmm": lambda x: torch.baddbmm(x, x, x.mT @ x, beta=0.5, alpha=2),
    "a copy of a slice": lambda x: x[:, 2:].contiguous().mul_(2).sum() + x,
    "a write to a slice": lambda x: (x[:, 2:].mul_(2), x)[1],
    "a write to a reshape": lambda x: (x.view(-1, 4)[7:99].add_(1), x)[1],
}


@pytest.mark.core
@on_ranks(3, 4, paths=PATHS)
def test_what_changes_the_split_dim_gathers_nothing(world):
    model, x = inside.model_of(world), world.data(2, 30, 12, dtype=torch.float64).requires_grad_()

    def on_shards(function):
        result = function(inside.split_along(x, (1, None)[: world.size - 2]))
        return result, shards.is_split(result)

    for name, function in KEEP_THE_SPLIT.items():
        with logged_gathers() as log:
            result, is_split = model(on_shards, function)
        assert is_split and not log, (name, log)
        ours, theirs = (
            [y, *torch.autograd.grad(y.sin().sum(), x)] for y in (result, function(x.clone()))
        )
        assert_close(ours, theirs, msg=lambda m, name=name: f"{name}: {m}")


@on_ranks(2, paths=("staged",))
def test_outside_the_model_a_result_that_was_whole_stays_whole(world):
    logits = both(world, context_parallel, tiny("llama"))[0].train()(**text(2, 41)).logits
    for each in (
        logits[:, 1:],
        logits.cumsum(1),
        logits.flatten(0, 1),
        F.pad(logits, (0, 0, 1, 0)),
    ):
        assert not shards.is_split(each)


class Layers(nn.Sequential):
    def forward(self, x):
        return (super().forward(x),)


def _torchs_own():
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0)
    return Layers(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)), (131, 2, 16)


def _flat_tokens():
    return Layers(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)), (131, 16)


@each_call
@pytest.mark.parametrize("make", [_torchs_own, _flat_tokens])
@on_ranks(2, paths=PATHS)
def test_other_layouts(world, call, make):
    base, shape = make()
    models, totals = both(world, call, base), []
    check_step(*models, {"x": world.data(*shape)})
    for each in models:
        with Arithmetic() as count:
            each(world.data(*shape))
        totals.append(count.total)
    assert totals[0] <= 0.55 * totals[1]


@pytest.mark.slow
@pytest.mark.parametrize("call", cases.CALLS)
@on_ranks(2, paths=("staged",))
def test_a_model_of_each_kind_is_split(world, call):
    for name in ("opt", "swin", "qwen3_vl", "whisper+", "SD3Transformer2DModel", "AutoencoderKL"):
        found = cases.verdict_on(name, call)
        assert found["verdict"] == "split", (name, found)


@pytest.mark.slow
@on_ranks(2, paths=("staged",))
def test_a_slice_of_the_census(world):
    """It moves with the commit, and raises for a model that is wrong."""
    names = [x for x in cases.kinds() if not x.startswith("seamless")]  # 8 GB on each rank
    random.Random(seed_of_the_commit()).shuffle(names)
    verdicts = []
    while len(verdicts) < 24:
        name = names.pop()
        found = [cases.verdict_on(name, call, (9, 3))["verdict"] for call in cases.CALLS]
        verdicts += [each for each in found if each != "does not build"]
    assert verdicts.count("split") >= 12, verdicts


@on_ranks(2, paths=("staged",))
def test_a_fused_projection_is_not_gathered(world):
    models = both(world, tensor_parallel, tiny("gpt2"))
    with logged_gathers() as log:
        check_step(*models, text(2, 13))
    assert not log, log


@pytest.mark.parametrize(("family", "count"), [("mixtral", 6), ("gpt_oss", 2), ("nemotron_h", 3)])
@on_ranks(4, paths=PATHS)
def test_experts_at_any_count(world, family, count):
    options = {"n_routed_experts" if family == "nemotron_h" else "num_local_experts": count}
    options |= {"layers_block_type": ["full_attention", "moe"]} if family == "nemotron_h" else {}
    models = both(world, tensor_parallel, tiny(family, **options))
    check_step(*models, text(2, 13, world.device))
    with at_any_length():
        check_step(*both(world, tensor_parallel, tiny("mixtral")), text(1, 3, world.device))
    held = [x for name, x in models[0].named_parameters() if ".experts." in name]
    assert sum(x.to_local().numel() for x in held) <= 1.1 * sum(x.numel() for x in held) / 4


@on_ranks(3, paths=PATHS)
def test_a_decoder_leaves_its_encoder_s_keys_split(world):
    models = both(world, context_parallel, tiny("t5", head="ForSeq2SeqLM").eval())
    tokens = text(2, 31, world.device)["labels"]
    options = {"attention_mask": tokens % 5 > 0, "max_new_tokens": 3, "eos_token_id": None}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    with logged_gathers() as log:
        ours, theirs = (each.generate(tokens, **options).logits for each in models)
    assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert not log, log


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lstm = nn.Linear(8, 8), nn.LSTM(8, 8, batch_first=True)

    def forward(self, x):
        return self.lstm(self.first(x))[0]


@on_ranks(2, paths=("staged",))
def test_arithmetic_that_stays_whole_is_named_once(world):
    with mock.patch.object(logging.getLogger("fused_gather"), "warning") as warning:
        for call in (context_parallel, tensor_parallel):
            for inputs in (text(2, 13), {"input_ids": text(16, 1)["labels"]}):
                call(tiny("llama"), world.mesh)(**inputs)
        assert not warning.called, warning.call_args
        model = context_parallel(Recurrent(), world.mesh)
        for _ in range(2):
            model(world.data(2, 20, 8))
    found = [x.args[0] % x.args[1:] for x in warning.call_args_list if "keeps" in x.args[0]]
    assert len(found) == 1 and "89% of the arithmetic of Recurrent" in found[0], found
    assert f"{__file__}:{Recurrent.forward.__code__.co_firstlineno + 1}" in found[0]


# In elements, under each call. A rule that buys arithmetic with traffic would raise them.
MOST_SENT = {"llama": (34_609, 43_308), "bert": (54_943, 54_428), "flux": (238_936, 443_840)}


@each_call
@on_ranks(2, paths=("staged",))
def test_the_usual_models_send_no_more_than_they_need(world, call):
    from tests.models import diffusion

    usual = {
        "llama": (tiny("llama"), text(2, 67)),
        "flux": diffusion.make(diffusion.NAMES[0], 2, 135),
    }
    usual["bert"] = tiny("bert", head="ForMaskedLM"), text(2, 67)
    for name, (base, inputs) in usual.items():
        model = call(base, world.mesh)
        with Sent(world.rank, world.size) as sent:
            model(**inputs)[0].sum().backward()
        assert sent.total <= MOST_SENT[name][call is tensor_parallel], (name, sent.total)
