"""Sinks, soft caps, and models that were loaded with flash or flex attention."""

import collections
import contextlib
import copy
import functools
import itertools
import sys
from unittest import mock

import pytest
import torch

from fused_gather import context_parallel, tensor_parallel
from tests.models.families import (
    assert_near,
    both,
    check_step,
    each_call,
    logged_gathers,
    text,
    tiny,
)
from tests.models.test_masks import at_any_length, batches, check
from tests.models.test_two_dims import split
from tests.support.gpu_kernels import gpu_branches
from tests.support.world import on_ranks

PATHS = "staged", "cuda"


def special(family, heads=(4, 2), **options):
    """With sinks or a cap that change the result."""
    options |= {"attn_logit_softcapping": 0.3} if family == "gemma2" else {}
    model = tiny(family, heads, use_cache=False, **options)
    for name, each in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(each, 1, 2)
    return model


@each_call
@pytest.mark.parametrize(("family", "heads"), [("gpt_oss", (9, 3)), ("gemma2", (4, 2))])
@on_ranks(2, paths=PATHS)
def test_sinks_and_soft_caps(world, call, family, heads):
    models = both(world, call, special(family, heads))
    for name, inputs in [*batches(world), ("plain", text(1, 37, world.device))]:
        check(models, inputs, name)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
@on_ranks(2, paths=PATHS)
def test_on_the_branches_of_a_gpu(world, family):
    models = both(world, context_parallel, special(family, (3, 1)))
    with gpu_branches(world):
        for name, inputs in batches(world):
            check(models, inputs, name)


@pytest.mark.core
@on_ranks(4, paths=PATHS)
def test_sinks_under_both_calls(world):
    for heads in [(9, 3), (8, 4)]:
        check(split(world, special("gpt_oss", heads)), dict(batches(world))["left"], heads)


@pytest.mark.slow
@on_ranks(2, paths=("staged",))
def test_a_compiled_soft_cap(world):
    models = both(world, context_parallel, special("gemma2", num_hidden_layers=1))
    models[0].compile(backend="aot_eager", fullgraph=True)
    check(models, dict(batches(world))["left"], "left")


@on_ranks(2, paths=PATHS)
def test_weights_that_are_read_and_a_changed_function_take_the_models_own_code(world):
    models = both(world, context_parallel, special("gpt_oss"))
    inputs, source = text(1, 37, world.device), sys.modules[type(models[1]).__module__]
    stock = source.eager_attention_forward

    def changed(module, query, *args, **kwargs):
        return stock(module, query * 2, *args, **kwargs)

    with at_any_length() as attend:
        ours, theirs = check_step(*models, inputs | {"output_attentions": True})
        assert_near(ours.attentions[1], theirs.attentions[1])
        with mock.patch.object(source, "eager_attention_forward", changed), logged_gathers() as log:
            check_step(*models, inputs)
    assert not attend.called and "length by length" in " ".join(log)


def flash(query, key, value, causal, softmax_scale, window_size=(-1, -1), softcap=0.0, **rest):
    """By its manual, on [batch, positions, heads, d]. The last query stands at the last key."""
    key, value = (x.repeat_interleave(query.size(2) // key.size(2), 2) for x in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * softmax_scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    keys, rows = (torch.arange(x.size(1), device=x.device) for x in (key, query))
    ahead = keys - rows[:, None] - (len(keys) - len(rows))
    left, right = (len(keys) if x < 0 else x for x in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    total = scores.exp().sum(-1, keepdim=True)
    total = total + rest["s_aux"].exp()[:, None, None] if "s_aux" in rest else total
    return torch.einsum("bhqk,bkhd->bqhd", scores.exp() / total, value)


def flash_varlen(query, key, value, cu_seqlens_q, cu_seqlens_k, **options):
    rows, keys = (x.diff().tolist() for x in (cu_seqlens_q, cu_seqlens_k))
    sequences = zip(query.split(rows), key.split(keys), value.split(keys), strict=True)
    return torch.cat([flash(q[None], k[None], v[None], **options)[0] for q, k, v in sequences])


@contextlib.contextmanager
def flash_by_its_manual(*models):
    """All of transformers' own code around the kernel runs."""
    from transformers import modeling_flash_attention_utils as theirs

    takes = collections.defaultdict(lambda: True)
    convert = functools.partial(theirs._process_flash_attention_kwargs, supports_mapping=takes)
    found = (flash, flash_varlen, None, theirs._pad_input, theirs._unpad_input), (convert, None)
    for each in models:
        each.config._attn_implementation_internal = "flash_attention_2"
    with mock.patch.object(theirs, "lazy_import_flash_attention", return_value=found):
        yield


def flash_models(world, call, base):
    with flash_by_its_manual(base):
        return both(world, call, base)


def packed(world, size=37):
    inputs, ends = text(1, size, world.device), torch.tensor([0, 5, 6, 30, size]).to(world.device)
    positions = torch.cat([torch.arange(x) for x in ends.diff().tolist()])[None].to(world.device)
    yield "positions", inputs | {"position_ids": positions, "use_cache": True}
    named = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 24, "max_length_k": 24}
    yield "cu_seq_lens", inputs | named


@pytest.mark.parametrize(
    ("call", "family", "heads"),
    [
        pytest.param(context_parallel, "mistral", (9, 3), marks=pytest.mark.core),
        (tensor_parallel, "llama", (9, 3)),
        (context_parallel, "gpt_oss", (4, 2)),
        (tensor_parallel, "gemma2", (4, 2)),
    ],
)
@on_ranks(2, paths=PATHS)
def test_flash_attention(world, call, family, heads):
    models = flash_models(world, call, special(family, heads))
    with flash_by_its_manual():
        for name, inputs in [*itertools.islice(batches(world), 3), *packed(world)]:
            check(models, inputs, name)
            check_step(*models, inputs)  # as a short sequence
        check_step(*models, text(2, 9, world.device))
        prompt = {x: y for x, y in dict(batches(world))["left"].items() if x != "labels"}
        options = {"max_new_tokens": 3, "do_sample": False, "use_cache": True}
        for given in (prompt, {"input_ids": prompt["input_ids"]}):
            assert torch.equal(*[each.eval().generate(**given, **options) for each in models])


@pytest.mark.slow
@on_ranks(2, paths=("staged",))
def test_compiled_flash_attention(world):
    models = flash_models(world, context_parallel, special("llama", num_hidden_layers=1))
    models[0].compile(backend="aot_eager", fullgraph=True)
    with flash_by_its_manual():
        check(models, dict(packed(world))["cu_seq_lens"], "cu_seq_lens")


@pytest.mark.parametrize(
    ("call", "family"),
    [(context_parallel, "gemma2"), (tensor_parallel, "mistral"), (tensor_parallel, "gpt_oss")],
)
@on_ranks(2, paths=PATHS)
def test_flex_attention(world, call, family):
    """Beside the model's default, since torch's has no backward pass on the CPU."""
    unsharded = special(family, (9, 3)).to(world.device)
    model = copy.deepcopy(unsharded)
    model.set_attn_implementation("flex_attention")
    models, found = (call(model, world.mesh), unsharded), dict(batches(world))
    check(models, found["packed"], "packed")
    check_step(*models, found["packed"])
    options = {"max_new_tokens": 3, "do_sample": False, "use_cache": True}
    prompt = {x: y for x, y in found["left"].items() if x != "labels"}
    assert torch.equal(*[each.eval().generate(**prompt, **options) for each in models])
