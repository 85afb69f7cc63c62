"""Both calls on one model, over two dims of a mesh."""

import copy
import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fused_gather import context_parallel, tensor_parallel
from tests.models.families import (
    assert_equal_on_all_ranks,
    assert_near,
    check_step,
    logged_gathers,
    text,
    tiny,
)
from tests.models.test_both_calls import check_generation
from tests.models.test_gradients import WithWholeLayers, plan_for
from tests.support.compiling import one_graph_after
from tests.support.counting import Arithmetic
from tests.support.errors import assert_says, common_error, error_of
from tests.support.world import on_ranks

slow, core = pytest.mark.slow, pytest.mark.core
PATHS = "staged", "cuda"


def split(world, unsharded, *plan, is_reversed=False, mesh=None, names=("dp", "tp")):
    """A copy under both calls, and the model itself."""
    mesh, unsharded = mesh or world.mesh_2d, unsharded.to(world.device)
    calls = [(context_parallel, mesh[names[0]]), (tensor_parallel, mesh[names[1]], *plan)]
    model = copy.deepcopy(unsharded)
    for call, *arguments in calls[::-1] if is_reversed else calls:
        call(model, *arguments)
    return model, unsharded


@core
@pytest.mark.parametrize("is_reversed", [False, True])
@on_ranks(4, paths=PATHS)
def test_any_length_and_head_count(world, is_reversed):
    names = ("tp", "dp") if is_reversed else ("dp", "tp")
    for heads in [(9, 3), (8, 4), (6, 1)]:
        base = tiny("llama", heads, tie_word_embeddings=True, attention_bias=True)
        models = split(world, base, is_reversed=is_reversed, names=names)
        for batch, length in [(2, 13), (1, 5), (2, 2), (2, 1)]:
            inputs = text(batch, length, world.device)
            if length == 1:
                del inputs["labels"]
            elif length == 13:
                inputs["attention_mask"] = torch.ones_like(inputs["labels"]).tril(9)
            with logged_gathers() as log:
                ours, theirs = check_step(*models, inputs)
            assert length < 4 or not log, log
            assert_near(ours.logits, theirs.logits)
        check_generation(world, *[each.eval() for each in models], 2, 7)


@on_ranks(4, paths=("staged",))
def test_a_rank_does_a_quarter_of_the_arithmetic(world):
    for heads in [(9, 3), (8, 4), (6, 2), (1, 1)]:
        models = split(world, tiny("llama", heads, num_hidden_layers=1))
        for length in (13, 64, 301):
            counts = []
            for each in models:
                with Arithmetic() as count:
                    each(**text(1, length)).loss.backward()
                counts.append(count.total)
            assert 0 < counts[0] <= 1.15 * counts[1] / 4, (heads, length, counts)


@slow
@pytest.mark.parametrize(("family", "heads"), [("mixtral", (4, 2)), ("qwen3", (9, 3))])
@on_ranks(4, paths=PATHS)
def test_other_families(world, family, heads):
    for attention in ("sdpa", "eager"):
        models = split(world, tiny(family, heads, attn_implementation=attention))
        models[0].gradient_checkpointing_enable({"use_reentrant": attention == "eager"})
        for batch in (1, 3):
            check_step(*[each.train() for each in models], text(batch, 13, world.device))


@slow
@pytest.mark.parametrize(
    ("heads", "by_block"),
    [
        pytest.param((8, 4), False, marks=core),
        pytest.param((9, 3), True, marks=pytest.mark.variant),
    ],
)
@on_ranks(4, paths=PATHS)
def test_compiled(world, heads, by_block):
    model, unsharded = split(world, tiny("llama", heads, num_hidden_layers=1))
    compiled = model.model.layers[0] if by_block else model
    compiled.compile(backend="aot_eager", fullgraph=True, dynamic=by_block or None)
    for step, length in enumerate((77, 90)):
        inputs = text(2, length, world.device)
        torch._dynamo.maybe_mark_dynamic(inputs["input_ids"], 1)
        with one_graph_after(step):
            check_step(model, unsharded, inputs | {"use_cache": False})


@functools.cache
def _three_dims(device):
    return init_device_mesh(device, (2, 2, 2), mesh_dim_names=("dp", "cp", "tp"))


@on_ranks(4, slow=(8,), paths=("staged",))
def test_fsdp2(world):
    """Over the context ranks, or over a third dim, whose halves have batches of their own."""
    mesh = world.mesh_2d if world.size == 4 else _three_dims(world.device)
    names = mesh.mesh_dim_names[-2:]
    model, unsharded = split(world, tiny("llama", (9, 3)), mesh=mesh, names=names)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
    inputs = text(4, 13)
    own = {key: x.chunk(world.size // 4)[world.rank // 4] for key, x in inputs.items()}
    for each, batch in [(model, own), (unsharded, inputs)]:
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            each(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5)
            optimizer.step()
    for ours, (name, theirs) in zip(model.parameters(), unsharded.named_parameters(), strict=True):
        assert_near(ours, theirs, name, 1e-4)


@on_ranks(4, paths=PATHS)
def test_the_ranks_stay_in_step(world):
    torch.manual_seed(world.rank)
    model, _ = split(world, WithWholeLayers(), *plan_for(tensor_parallel, "blocks.*"))
    ids = torch.arange(14, device=world.device).view(2, 7) % 9
    assert_says(common_error(model, ids[:, world.rank // 3 :]), "DistributedSampler")
    model(ids).sin().sum().backward()
    assert_equal_on_all_ranks(*model.parameters(), *[each.grad for each in model.parameters()])

    base = tiny("phi3", (8, 4), attention_dropout=0.3, resid_pdrop=0.3, embd_pdrop=0.3)
    model, _ = split(world, base.train())
    torch.manual_seed(world.rank)
    loss = model(**text(2, 13, world.device)).loss
    loss.backward()
    assert_equal_on_all_ranks(loss, *[each.grad for each in model.parameters()])


@on_ranks(4, paths=PATHS)
def test_saving(world, tmp_path):
    model, unsharded = split(world, tiny("llama", (9, 3)))
    model.save_pretrained(tmp_path)
    torch.distributed.barrier()
    loaded = type(unsharded).from_pretrained(tmp_path).to(world.device)
    torch.testing.assert_close(loaded.state_dict(), unsharded.state_dict(), rtol=0, atol=0)


@on_ranks(4, paths=("staged",))
def test_misuse(world):
    model = context_parallel(tiny("llama"), world.mesh_2d["dp"])
    for mesh in (world.mesh, world.mesh_2d["dp"]):
        assert_says(error_of(tensor_parallel, model, mesh), "different dims of one mesh")
    assert_says(error_of(tensor_parallel, model.model, world.mesh_2d["tp"]), "same whole model")
    assert_says(error_of(context_parallel, model, world.mesh_2d["tp"]), "at most once")
