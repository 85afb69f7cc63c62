"""Transformers' masks as descriptions, beside the unsplit model with the whole mask."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fused_gather import context_parallel, tensor_parallel
from fused_gather._collectives.attention import exchange, tiles
from fused_gather._models.engine import grid
from tests.models.families import (
    assert_near,
    both,
    check_step,
    each_call,
    logged_gathers,
    text,
    tiny,
)
from tests.models.test_two_dims import split
from tests.support.compiling import Recorder, calls, one_graph_after
from tests.support.models import Tensors
from tests.support.world import on_ranks

PATHS = "staged", "cuda"


@contextlib.contextmanager
def at_any_length():
    """Yields the plans of tiles, which a compiled graph makes too."""
    with (
        mock.patch.object(grid, "_SHORTEST_LONG", 2),
        mock.patch.multiple(tiles, _ROWS_ON_CPU=16, _ROWS_ON_GPU=16),
        mock.patch.object(tiles, "plan", wraps=tiles.plan) as attend,
    ):
        yield attend


def batches(world, size=37):
    inputs, places = text(2, size, world.device), torch.arange(size, device=world.device)
    for name, kept in [
        ("right", torch.stack([places < size - 9, places >= 0])),
        ("left", torch.stack([places >= 11, places >= 1])),
        ("holes", torch.stack([places % 5 != 3, places < 20])),
    ]:
        yield name, inputs | {"attention_mask": kept.long()}
    yield "packed", inputs | {"position_ids": torch.stack([places % 14, (places + 3) % 20])}


def check(models, inputs, name):
    with at_any_length() as attend, logged_gathers() as log:
        ours, theirs = check_step(*models, inputs)
    assert_near(ours.logits, theirs.logits, name)
    assert attend.called and not [each for each in log if "mask" in each], (name, log)


@pytest.mark.core
@each_call
@pytest.mark.parametrize(
    ("family", "heads", "options"),
    [
        ("llama", (9, 3), {}),
        ("mistral", (4, 2), {}),
        ("llama4_text", (4, 2), {"no_rope_layers": [1, 0], "layer_types": None}),
    ],
    ids=["causal", "window", "chunks"],
)
@on_ranks(2, paths=PATHS)
def test_padding_and_packing(world, call, family, heads, options):
    models = both(world, call, tiny(family, heads, use_cache=False, **options))
    for name, inputs in batches(world):
        check(models, inputs, name)


@pytest.mark.slow
@pytest.mark.parametrize("is_reentrant", [False, True])
@on_ranks(4, paths=PATHS)
def test_under_both_calls_with_checkpoints(world, is_reentrant):
    for heads in [(9, 3), (8, 4)]:
        models = split(world, tiny("llama", heads, use_cache=False))
        models[0].gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        for name, inputs in batches(world):
            check(models, inputs, name)


@on_ranks(2, paths=PATHS)
def test_an_encoder_and_a_prompt(world):
    inputs = dict(batches(world))
    check(both(world, context_parallel, tiny("bert", head="ForMaskedLM")), inputs["right"], "bert")
    check(both(world, context_parallel, tiny("gpt2")), inputs["left"], "whole queries")
    models = [each.eval() for each in both(world, context_parallel, tiny("llama"))]
    prompt = {key: inputs["left"][key] for key in ("input_ids", "attention_mask")}
    with at_any_length() as attend:
        found = [each.generate(**prompt, max_new_tokens=3, do_sample=False) for each in models]
    assert attend.called and torch.equal(*found)


class Masked(torch.nn.Module):
    """One block that attends under the mask that `make` asks transformers for."""

    def __init__(self, make, use=lambda mask: mask):
        super().__init__()
        self.make, self.use, self.config = make, use, tiny("llama").config
        self.blocks = torch.nn.ModuleList([Attends()])

    def forward(self, x):
        return (self.blocks[0](x, self.use(self.make(self.config, x))),)


class Attends(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, x, mask):
        heads = self.layer(x).unflatten(2, (2, 4)).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, mask).tanh()


@on_ranks(2, paths=PATHS)
def test_images_that_attend_both_ways_and_masks_that_cannot_be_described(world):
    from transformers.masking_utils import create_causal_mask

    def lines(use=lambda mask: mask, **options):
        def make(config, x):
            return create_causal_mask(config, x, None, None, **options)

        models = both(world, context_parallel, Masked(make, use))
        with at_any_length() as attend, logged_gathers() as log:
            check_step(*models, {"x": world.data(1, 37, 8)})
        assert attend.called != bool(log)
        return " ".join(log)

    images = torch.tensor([[-1] * 3 + [0] * 9 + [-1] * 5 + [1] * 20], device=world.device)
    assert lines(block_sequence_ids=images) == ""
    assert lines(block_sequence_ids=images.clamp(max=0)) == ""
    assert "test_images" in lines(or_mask_function=lambda b, h, q, k: k % 7 == 0)
    assert "own code" in lines(lambda mask: mask.flip(2), block_sequence_ids=images)
    assert "own code" in lines(lambda mask: mask.fill_(True), block_sequence_ids=images)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "part", "backend"),
    [
        pytest.param(context_parallel, "model", "aot_eager", marks=pytest.mark.core),
        (tensor_parallel, "block", "aot_eager"),
        pytest.param(context_parallel, "checkpoint", "inductor", marks=pytest.mark.variant),
    ],
)
@on_ranks(2, paths=PATHS)
def test_compiled_code_takes_new_documents_and_lengths_in_one_graph(world, call, part, backend):
    base = tiny("mistral", (3, 1), use_cache=False, num_hidden_layers=1)
    model, unsharded = both(world, call, base)
    if part == "checkpoint":
        model.gradient_checkpointing_enable()
    compiled = model.model.layers[0] if part == "block" else model
    compiled.compile(backend=backend, fullgraph=True, dynamic=True)
    names = {"model": ["packed"], "block": ["left", "holes"], "checkpoint": ["holes", "left"]}
    for step, (size, name) in enumerate(itertools.product((37, 50), names[part])):
        # The `kernels` package notes each call of attention in a global.
        notes = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
        with at_any_length() as attend, logged_gathers() as log, one_graph_after(step), notes:
            check_step(model, unsharded, dict(batches(world, size))[name])
        assert attend.called and not log, log


@pytest.mark.slow
@on_ranks(2, paths=("staged",))
def test_compiled_code_that_reads_or_writes_the_mask(world):
    from transformers.masking_utils import create_causal_mask

    def write(mask):
        mask[:, :, 3:][..., :9] = True
        return mask

    images = torch.tensor([[-1] * 3 + [0] * 9 + [-1] * 5 + [0] * 20])
    for use in (lambda x: x, lambda x: x[:, :, :37].flip(2), write):
        torch.compiler.reset()
        model, unsharded = both(
            world,
            context_parallel,
            Masked(
                lambda c, x: create_causal_mask(c, x, None, None, block_sequence_ids=images), use
            ),
        )
        model.compile(backend="aot_eager", fullgraph=use is not write)
        with at_any_length():
            check_step(model, unsharded, {"x": world.data(1, 37, 8)})


@each_call
@pytest.mark.parametrize("heads", [2, 3])
@on_ranks(2, paths=("staged",))
def test_twice_the_length_at_most_doubles_the_largest_tensor(world, call, heads):
    model, _ = both(world, call, tiny("llama", (heads, 1), use_cache=False, num_hidden_layers=1))
    largest = []
    for size in (4096, 8192):
        with Tensors() as made:
            model(**text(1, size), position_ids=torch.arange(size)[None] % 500).loss.backward()
        largest.append(max(made.sizes))
    assert largest[1] <= 2 * largest[0], largest


@on_ranks(2, paths=("staged",))
def test_no_rank_holds_the_whole_embeddings_or_the_whole_last_state(world):
    base = tiny("llama", (8, 2), use_cache=False, intermediate_size=8, vocab_size=101)
    model, _ = both(world, context_parallel, base)
    with at_any_length(), Shapes() as made:
        model(**text(1, 300), skip_logits=True).loss.backward()
    assert (1, 150, 64) in made.shapes and (1, 300, 64) not in made.shapes


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.shapes.add(tuple(result.shape) if type(result) is torch.Tensor else None)
        return result


@pytest.mark.slow
@on_ranks(2, paths=("staged",))
def test_a_graph_builds_no_mask_for_positions_that_only_count(world):
    model, unsharded = both(
        world, context_parallel, tiny("llama", use_cache=False, num_hidden_layers=1)
    )
    model.compile(backend=(graphs := Recorder()), fullgraph=True, dynamic=True)
    for step, size in enumerate((13, 4100)):
        with one_graph_after(step):
            check_step(model, unsharded, text(1, size))
    (kernel,) = calls(graphs.forward[0], "scaled_dot_product")
    assert kernel.kwargs.get("attn_mask") is None and kernel.args[4] is True


@on_ranks(2, paths=("staged",))
def test_key_heads_are_not_repeated_before_they_are_sent(world):
    model, _ = both(world, context_parallel, tiny("llama", (8, 2), use_cache=False))
    with mock.patch.object(exchange, "collect", wraps=exchange.collect) as collect:
        model(**dict(batches(world))["left"])
    assert collect.call_args.args[1].size(1) == 2
