"""`skip_logits`, and what a loss keeps of the logits."""

from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from fused_gather import context_parallel, tensor_parallel
from fused_gather._models import head
from tests.models.families import assert_near, both, each_call, logged_gathers, text, tiny
from tests.models.test_two_dims import split
from tests.support.compiling import Recorder, one_graph_after
from tests.support.models import Tensors
from tests.support.world import on_ranks

PATHS = "staged", "cuda"


def in_chunks_of(count):
    return mock.patch.object(head, "_MOST_LOGITS", count)


def check(model, unsharded, inputs, tolerance=1e-3):
    with in_chunks_of(300), logged_gathers() as log:
        ours, theirs = model(**inputs, skip_logits=True), unsharded(**inputs)
    assert ours.logits is None and "logits" not in ours
    if theirs.loss.isnan():
        assert ours.loss.isnan()
    else:
        assert_near(ours.loss, theirs.loss, "the loss", tolerance / 10)
    if torch.is_grad_enabled():
        for each in (ours, theirs):
            each.loss.backward()
    for own, (name, other) in zip(model.parameters(), unsharded.named_parameters(), strict=True):
        assert_near(own.grad, other.grad, name, tolerance)
        own.grad = other.grad = None
    return [each for each in log if "skip_logits" in each]


@each_call
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 0.5, "attn_logit_softcapping": None}),
        ("granite", {"logits_scaling": 0.3}),
        ("phi", {}),
    ],
    ids=["tied", "soft cap", "scale", "bias"],
)
@on_ranks(3, paths=PATHS)
def test_the_loss_and_its_gradients(world, call, family, options):
    models = both(world, call, tiny(family, use_cache=False, **options))
    inputs = text(2, 13, world.device)
    some = inputs["labels"].masked_fill(inputs["labels"] % 3 == 0, -100)
    for changes in [{}, {"labels": some, "num_items_in_batch": 7}, {"labels": some * 0 - 100}]:
        assert check(*models, inputs | changes) == []
    assert check(*models, text(1, 4, world.device)) == []
    with torch.no_grad():
        assert check(*[each.eval() for each in models], inputs) == []


@pytest.mark.core
@on_ranks(4, paths=PATHS)
def test_under_both_calls_with_fsdp_and_autocast(world):
    model, unsharded = split(world, tiny("llama", (9, 3), use_cache=False))
    fully_shard(model, mesh=world.mesh_2d["dp"])
    assert check(model, unsharded, text(2, 13, world.device)) == []
    with torch.autocast(world.device, torch.bfloat16, cache_enabled=False):
        assert check(model, unsharded, text(2, 13, world.device), 0.1) == []


@each_call
@on_ranks(2, paths=PATHS)
def test_any_other_use_computes_them_and_is_logged(world, call):
    models = both(world, call, tiny("llama", use_cache=False))
    for each in models:
        each.lm_head.register_forward_hook(lambda _, __, x: (x * 2).cumsum(-1) / 9)
    assert len(check(*models, text(2, 13, world.device))) == 1
    loss, none = models[0](**text(2, 5, world.device), skip_logits=True, return_dict=False)
    assert loss.dim() == 0 and none is None
    with pytest.raises(ValueError, match="pass labels="):
        models[0](input_ids=text(2, 5, world.device)["labels"], skip_logits=True)


@each_call
@on_ranks(2, paths=PATHS)
def test_a_metric_that_reads_them_without_a_gradient_leaves_the_loss_its_own(world, call):
    models, seen = both(world, call, tiny("llama", use_cache=False)), []
    for each in models:
        each.lm_head.register_forward_hook(torch.no_grad()(lambda _, __, x: seen.append(x * 2)))
    check(*models, text(2, 13, world.device))
    assert_near(*seen)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call", [pytest.param(context_parallel, marks=pytest.mark.variant), tensor_parallel]
)
@on_ranks(2, paths=("staged",))
def test_a_graph_holds_no_logits(world, call):
    options = {"final_logit_softcapping": 0.5, "attn_logit_softcapping": None, "vocab_size": 4000}
    base = tiny("gemma2", use_cache=False, num_hidden_layers=1, **options)
    model, unsharded = both(world, call, base)
    model.compile(backend=(graphs := Recorder()), fullgraph=True, dynamic=True)
    for step, size in enumerate((13, 22)):
        with one_graph_after(step):
            check(model, unsharded, text(2, size, world.device))
    values = [x.meta.get("val") for each in graphs.forward + graphs.backward for x in each.nodes]
    shapes = [each.shape for each in values if isinstance(each, torch.Tensor)]
    assert shapes and not [x for x in shapes if x[-1:] in ((2000,), (4000,)) and x[0] != 32]


@each_call
@on_ranks(2, paths=("staged",))
def test_no_tensor_grows_with_length_times_vocabulary(world, call):
    model, _ = both(world, call, tiny("llama", vocab_size=4000, use_cache=False))
    largest = []
    for skips in (False, True):
        with in_chunks_of(4000 * 8), Tensors() as made:
            model(**text(1, 512), skip_logits=skips).loss.backward()
        largest.append(max(made.sizes))
    assert largest[0] >= 256 * 4000 * 4 and largest[1] <= 4000 * 32 * 4  # the head's own gradient


@on_ranks(2, paths=("staged",))
def test_a_loss_over_a_split_vocabulary_makes_one_temporary(world):
    model, _ = both(world, tensor_parallel, tiny("llama", vocab_size=4000, use_cache=False))
    with Tensors() as made:
        model(**text(1, 100)).loss.backward()
    # The logits, and their gradient. `logsumexp` makes one more within its kernel.
    assert made.sizes.count(100 * 2000 * 4) == 2
