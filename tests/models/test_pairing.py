"""`tensor_parallel` with no plan, and models within a wrapper."""

import copy
import logging
from unittest import mock

import pytest
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from fused_gather import context_parallel, tensor_parallel
from tests.census import cases
from tests.models.families import both, check_step, text, tiny
from tests.support.counting import Arithmetic, Sent
from tests.support.world import on_ranks

# The head, the layers that are split by columns, and those that are split by rows.
USUAL = {
    "bert": (
        "ForMaskedLM",
        "bert.encoder.layer.*.",
        "attention.self.query attention.self.key attention.self.value intermediate.dense",
        "attention.output.dense output.dense",
    ),
    "t5": ("ForSeq2SeqLM", "*coder.block.*.layer.*.", "*.[qkv] *.wi", "*.o *.wo"),
    "vit": ("", "layers.*.", "attention.[qkv]_proj mlp.fc1", "attention.o_proj mlp.fc2"),
    "gpt2": ("ForCausalLM", "transformer.h.*.", "attn.c_attn mlp.c_fc", "*.c_proj"),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", USUAL)
@on_ranks(2, paths=("staged",))
def test_a_block_sends_no_more_than_under_the_usual_plan(world, family):
    head, prefix, columns, rows = USUAL[family]
    plan = {prefix + each: ColwiseParallel() for each in columns.split()}
    plan |= {prefix + each: RowwiseParallel() for each in rows.split()}
    totals = {}
    for depth in (1, 2):
        depths = {"num_layers": depth, "num_decoder_layers": depth} if family == "t5" else {}
        base = tiny(family, head=head, **depths or {"num_hidden_layers": depth})
        inputs = {"pixel_values": world.data(1, 3, 224, 224)} if family == "vit" else text(2, 13)
        for name, given in [("guessed", None), ("usual", plan)]:
            model = tensor_parallel(copy.deepcopy(base), world.mesh, given)
            check_step(model, base, inputs)
            with Sent(world.rank, world.size) as sent:
                model(**inputs)[0].sum().backward()
            totals[name] = sent.total - totals.get(name, 0)
    assert 0 < totals["guessed"] <= totals["usual"], totals


@pytest.mark.core
@pytest.mark.parametrize("call", ["context_parallel", "tensor_parallel"])
@on_ranks(2, paths=("staged",))
def test_families_that_ship_no_plan_are_split(world, call):
    for family in ("gpt2", "bart", "falcon", "big_bird"):  # the last makes layers as it runs
        found = cases.verdict_on(family, call)
        assert found["verdict"] == "split", (family, found)


@on_ranks(2, paths=("staged",))
def test_a_model_within_a_wrapper(world):
    totals = []
    for each in both(world, context_parallel, nn.Sequential(tiny("llama").model)):
        with Arithmetic() as count:
            each(text(2, 14)["labels"])[0].sum().backward()
        totals.append(count.total)
    assert totals[0] <= 0.55 * totals[1]


@on_ranks(2, paths=("staged",))
def test_weights_that_stay_whole_are_named(world):
    layers = nn.Linear(8, 8), nn.Conv1d(2, 2, 31), nn.Conv1d(2, 2, 1)
    with mock.patch.object(logging.getLogger("fused_gather"), "warning") as warning:
        tensor_parallel(tiny("llama"), world.mesh)
        assert not warning.called
        tensor_parallel(nn.Sequential(*layers), world.mesh, {"0": ColwiseParallel()})
    message = warning.call_args.args[0] % warning.call_args.args[1:]
    assert "65% of the weights of Sequential" in message and "mostly *.weight" in message
