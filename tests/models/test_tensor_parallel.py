import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel
from torch.testing import assert_close

from fused_gather import tensor_parallel
from tests.models.families import (
    assert_near,
    both,
    check_step,
    collectives_of_a_block,
    text,
    tiny,
    tiny_config,
)
from tests.support import pipelines
from tests.support.compiling import graphs_so_far
from tests.support.errors import assert_says, error_of
from tests.support.world import on_ranks

PATHS = "staged", "cuda"
PLAIN = {"all_gather": 2, "reduce_scatter": 2}


@pytest.mark.parametrize(
    ("family", "heads"),
    [("llama", (4, 2)), ("llama", (4, 1)), ("llama", (9, 3)), ("olmo2", (9, 3))],
)
@on_ranks(2, paths=("staged",))
def test_the_collectives_of_a_block(world, family, heads):
    def make(depth):
        return tiny(family, heads, num_hidden_layers=depth)

    forward, backward = collectives_of_a_block(world, tensor_parallel, make, text(2, 13))
    backward["all_reduce"] -= 2  # the gradients of its two norms
    if heads == (4, 2):
        assert (forward, backward) == (PLAIN, PLAIN | {"all_reduce": 0})
    assert sum(forward.values()) <= 6 and sum(backward.values()) <= 6, (forward, backward)


@on_ranks(2, paths=("staged",))
def test_latent_attention_gathers_its_input_once(world):
    def make(depth):
        return tiny("minicpm3", num_hidden_layers=depth, intermediate_size=200)

    forward, _ = collectives_of_a_block(world, tensor_parallel, make, text(2, 13))
    assert forward == PLAIN


@on_ranks(4, paths=("staged",))
def test_each_rank_holds_an_even_share(world):
    for family, heads, most in [("llama", (9, 3), 1.05 / 4), ("mixtral", (4, 2), 0.3)]:
        with torch.device("meta"):
            model = tensor_parallel(tiny(family, heads, vocab_size=1001), world.mesh)
        own = sum(each.to_local().numel() for each in model.parameters())
        assert own <= most * model.num_parameters()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@on_ranks(3, paths=PATHS)
@pytest.mark.parametrize(("width", "held"), [(2, [4, 4, 0]), (44, [60, 60, 56])])
def test_experts_that_the_ranks_do_not_divide(world, compiled, width, held):
    """Experts that are too narrow to be cut leave a rank none."""
    options = {"experts_implementation": "batched_mm" if compiled else "eager"}
    options |= {"intermediate_size": width}
    model, unsharded = both(world, tensor_parallel, tiny("mixtral", num_hidden_layers=1, **options))
    assert model.model.layers[0].mlp.experts.down_proj.to_local().numel() == 32 * held[world.rank]
    if compiled:
        model.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
    check_step(model, unsharded, text(2, 13, world.device))


@on_ranks(2, paths=PATHS)
def test_a_plan_of_torch_s_styles(world):
    def plan(columns, rows):
        return dict.fromkeys(columns, ColwiseParallel()) | dict.fromkeys(rows, RowwiseParallel())

    layers = "bert.encoder.layer.*"
    styles = plan(
        [f"{layers}.attention.self.[qkv]*", f"{layers}.intermediate.dense", "cls.*.decoder"],
        [f"{layers}.attention.output.dense", f"{layers}.output.dense", "bert.*.word_embeddings"],
    )
    styles[f"{layers}.output.LayerNorm"] = SequenceParallel()
    for heads in (3, 4):
        models = both(world, tensor_parallel, tiny("bert", (heads, heads), "ForMaskedLM"), styles)
        assert models[0].bert.encoder.layer[0].output.dense.weight.placements == (Shard(1),)
        check_step(*models, text(2, 13, world.device))
    vit = tiny("vit", (3, 3), "", image_size=16, patch_size=4)
    styles = plan(
        ["layers.*.*.[qkv]_proj", "layers.*.*.fc1"], ["layers.*.*.o_proj", "layers.*.*.fc2"]
    )
    check_step(
        *both(world, tensor_parallel, vit, styles), {"pixel_values": world.data(2, 3, 16, 16)}
    )


@on_ranks(2, paths=("staged",))
def test_a_refused_plan_changes_nothing(world):
    model = tiny("llama")
    before, good = list(model.parameters()), {"lm_head": ColwiseParallel()}
    for plan, kind, part in [
        ({}, ValueError, "names no module"),
        (good | {"model.blocks.*": RowwiseParallel()}, ValueError, "'model.blocks.*'"),
        (good | {"model.norm": RowwiseParallel()}, NotImplementedError, "LlamaRMSNorm"),
        (good | {"model.norm": "rowwise"}, NotImplementedError, "'rowwise'"),
    ]:
        assert_says(error_of(tensor_parallel, model, world.mesh, plan, kind=kind), part)
        assert all(x is y for x, y in zip(before, model.parameters(), strict=True))
        assert not any("forward" in vars(each) for each in model.modules())


class Head(nn.Linear):
    def forward(self, x, target, **options):
        is_banned = torch.arange(7, device=x.device) >= options.pop("allowed")
        return F.cross_entropy(
            super().forward(x).masked_fill(is_banned, -torch.inf), target, **options
        )


@pytest.mark.core
@on_ranks(4, paths=PATHS)
def test_a_loss_over_split_classes(world):
    model, unsharded = both(world, tensor_parallel, Head(3, 7), ColwiseParallel())
    inputs = world.data(5, 3), torch.tensor([0, 3, -100, 2, 1], device=world.device)
    for options in [
        {"allowed": 4},
        {"reduction": "none"},
        {"reduction": "sum", "label_smoothing": 0.2},
    ]:
        losses = [each(*inputs, **{"allowed": 7} | options) for each in (model, unsharded)]
        assert_close(*losses)
        grads = [
            torch.autograd.grad(x.sum(), m.weight)[0]
            for x, m in zip(losses, (model, unsharded), strict=True)
        ]
        assert_near(*grads)
    if world.device == "cpu":
        message = error_of(model, inputs[0], inputs[1] + 4, allowed=7, kind=RuntimeError)
        assert_says(message, "outside the vocabulary")


@on_ranks(2, paths=("staged",))
def test_an_id_outside_the_embedding(world):
    model = nn.Sequential(nn.Embedding(7, 4))
    tensor_parallel(model, world.mesh, {"0": RowwiseParallel()})
    compiled = torch.compile(model, fullgraph=True)
    for each, kind in [(model, IndexError), (compiled, RuntimeError)]:
        each(torch.tensor([[0, 6]]))
        for wrong in (7, -1):
            assert "index out of" in error_of(each, torch.tensor([[0, wrong]]), kind=kind)


@on_ranks(2, paths=PATHS)
def test_images(world):
    import transformers

    vision = tiny_config("clip_vision_model", image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny_config("llama", (9, 3)), image_token_index=1
    )
    inputs = text(2, 13, world.device) | {"pixel_values": world.data(2, 3, 8, 8)}
    inputs["input_ids"][:, 5:9] = 1
    model, unsharded = both(
        world, tensor_parallel, transformers.LlavaForConditionalGeneration(config)
    )
    check_step(model, unsharded, inputs)
    del inputs["labels"]
    assert_close(*(each.eval().generate(**inputs, max_new_tokens=3) for each in (model, unsharded)))


@on_ranks(2, paths=PATHS)
def test_fused_adamw_clipping_and_saving(world, tmp_path):
    models = both(world, tensor_parallel, tiny("llama", (9, 3), tie_word_embeddings=True))
    inputs, norms = text(2, 13, world.device), []
    for each in models:
        optimizer = torch.optim.AdamW(each.parameters(), 0.01, eps=1e-4, fused=True)
        each(**inputs).loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5, foreach=True).item())
        optimizer.step()
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    cpu = mock.Mock(wraps=torch.Tensor.cpu)
    with mock.patch.object(torch.Tensor, "cpu", lambda tensor: cpu(tensor)):
        models[0].save_pretrained(tmp_path)
    assert cpu.called == (world.rank == 0), "only the writer holds the whole model"
    loaded = type(models[1]).from_pretrained(tmp_path).to(world.device)
    assert_near(loaded(**inputs).logits, models[1](**inputs).logits)


@on_ranks(4, paths=PATHS)
def test_a_checkpoint_of_4_ranks_into_a_meta_model_on_2(world, tmp_path):
    saved, unsharded = both(world, tensor_parallel, tiny("mixtral", (9, 3)))
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    with torch.device("meta"):
        model = type(unsharded)(tiny_config("mixtral", (9, 3)))
    tensor_parallel(model, world.mesh_2d["tp"])
    model.to_empty(device=world.device).init_weights()  # which computes the rotary buffers
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    check_step(model, unsharded, text(2, 13, world.device))


@pytest.mark.parametrize("family", ["qwen3", "phi3"])
@on_ranks(2, paths=("staged",))
def test_a_model_that_transformers_split(world, family, tmp_path):
    from transformers.distributed import DistributedConfig

    unsharded = tiny(family, tie_word_embeddings=True, vocab_size=102)
    unsharded.save_pretrained(tmp_path)
    dist.barrier()
    with mock.patch.dict(os.environ, LOCAL_RANK=str(world.rank)):
        options = {"distributed_config": DistributedConfig(tp_size=2)}
        model = type(unsharded).from_pretrained(tmp_path, **options)
    assert isinstance(model.model.layers[0].mlp.down_proj.weight, DTensor)
    check_step(tensor_parallel(model, world.mesh), unsharded, text(2, 13))


@pytest.mark.slow
@on_ranks(2, paths=("staged",))
def test_compiled_blocks_share_a_graph(world):
    model, unsharded = both(world, tensor_parallel, tiny("llama"))
    for block in model.model.layers:
        block.compile(backend="eager", fullgraph=True)
    before = graphs_so_far()
    check_step(model, unsharded, text(2, 13) | {"use_cache": False})
    assert graphs_so_far() == before + 1


@pytest.mark.slow
@on_ranks(2, paths=PATHS)
def test_async_tp(world):
    model, unsharded = both(world, tensor_parallel, tiny("llama", num_hidden_layers=1))
    model.compile(fullgraph=True, options=pipelines.ASYNC_TP)
    inputs = text(2, 21, world.device) | {"use_cache": False}
    with pipelines.running_on(world):
        assert pipelines.count_pipelines(lambda: check_step(model, unsharded, inputs)) == (5, 5)
