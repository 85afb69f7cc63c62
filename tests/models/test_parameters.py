"""Code that changes a split model's parameters does what it did to the unsharded model's."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

from fused_gather import context_parallel, tensor_parallel
from tests.models.families import (
    assert_equal_on_all_ranks,
    assert_near,
    both,
    check_step,
    each_call,
    text,
    tiny,
)
from tests.support.errors import assert_says, error_of
from tests.support.models import whole
from tests.support.world import on_ranks

slow, core = pytest.mark.slow, pytest.mark.core
PATHS = "staged", "cuda"


def llama(**options):
    return tiny("llama", (3, 1), num_hidden_layers=1, **options)


def assert_same_weights(model, unsharded, tolerance=1e-4):
    for ours, (name, theirs) in zip(model.parameters(), unsharded.named_parameters(), strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, name, tolerance)


def _descend(model):
    for each in model.parameters():
        each.data = each.data - 0.1 * each.grad


def _through_a_vector(model):
    vector_to_parameters(parameters_to_vector(model.parameters()) * 0.9, model.parameters())


def _from_a_whole_vector(model):
    vector = torch.cat([whole(each).detach().flatten() for each in model.parameters()])
    vector_to_parameters(vector.flip(0).clamp(max=0.2), model.parameters())


def _cast(model):
    for each in model.parameters():
        each.grad = None
        each.data = each.data.double()


def _swap_and_back(model):
    for each in model.parameters():
        kept, each.data = each.data, torch.zeros_like(each.data)
        each.data = kept


@torch.no_grad()
def _prune_and_average(model):
    for each in model.parameters():
        average = torch.ones(each.shape, device=each.device, dtype=each.dtype).lerp_(each, 0.9)
        each.mul_(torch.arange(each.size(-1), device=each.device) % 3 > 0)
        each.data[1:3] += average[1:3]


CHANGES = (
    _descend,
    _through_a_vector,
    _from_a_whole_vector,
    _swap_and_back,
    _prune_and_average,
    _cast,
)


@core
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
@on_ranks(2, paths=PATHS)
def test_writes_through_data(world, compiled):
    model, unsharded = both(world, tensor_parallel, llama())
    inputs = text(2, 7, world.device) | {"use_cache": False}
    placements = [each.placements for each in model.parameters()]
    if compiled:
        model.compile(backend="aot_eager", fullgraph=True)
    for change in (_descend, _cast) if compiled else CHANGES:
        for each in (model, unsharded):
            each(**inputs).loss.backward()
            change(each)
            each.zero_grad()
        assert_same_weights(model, unsharded)
        assert placements == [each.placements for each in model.parameters()]
        check_step(model, unsharded, inputs)


def with_fsdp2(world, call):
    unsharded = llama().to(world.device)
    model = call(copy.deepcopy(unsharded), world.mesh_2d["tp"])
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=world.mesh_2d["dp"])
    return model, unsharded


@core
@each_call
@on_ranks(4, paths=PATHS)
def test_a_write_through_data_reaches_fsdp2(world, call):
    models = with_fsdp2(world, call)
    for each in models:
        for _ in range(2):
            each(**text(2, 7, world.device)).loss.backward()
            _descend(each)
            each.zero_grad()
    assert_same_weights(*models)
    check_step(*models, text(2, 7, world.device))


def _adafactors():
    from transformers import Adafactor

    return [
        torch.optim.Adafactor,
        lambda parameters: torch.optim.Adafactor(parameters, foreach=True),
        Adafactor,
        lambda parameters: Adafactor(parameters, 0.01, beta1=0.9, relative_step=False),
    ]


@pytest.mark.slow
@core
@on_ranks(2, slow=(4,), paths=PATHS)
def test_adafactor(world):
    for make in _adafactors():
        is_2d = world.size == 4
        models = (
            with_fsdp2(world, tensor_parallel) if is_2d else both(world, tensor_parallel, llama())
        )
        for each in models:
            optimizer = make(each.parameters())
            for _ in range(2):
                each(**text(2, 7, world.device)).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        assert_same_weights(*models)
    assert_says(error_of(models[0].lm_head.weight.sum().item, kind=RuntimeError), "full_tensor()")


@on_ranks(2, paths=PATHS)
def test_what_held_a_parameter_before_the_split(world):
    models, inputs, seen = [llama().to(world.device) for _ in "ab"], text(2, 7, world.device), []
    for each in models:
        weight, norm = each.lm_head.weight, each.model.norm.weight
        mask = torch.arange(101, device=world.device)[:, None] % 2
        weight.register_hook(lambda grad, mask=mask: grad * mask / grad.norm().item())
        norm.register_post_accumulate_grad_hook(lambda x: seen.append(whole(x.grad).clone()))
        removed, norm.no_decay = norm.register_hook(torch.zeros_like), True
        optimizer = torch.optim.SGD(each.parameters(), 0.1, momentum=0.9)
        for step in range(3):
            each(**inputs).loss.backward()
            if step == 1:
                each = tensor_parallel(each, world.mesh) if each is models[0] else each
                removed.remove()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(*models)
    assert_close(seen[:3], seen[3:], atol=1e-5, rtol=1e-4)
    assert seen[2].any() and models[0].model.norm.weight.no_decay


@on_ranks(2, paths=PATHS)
def test_splitting_the_backbone_keeps_the_head_tied(world):
    unsharded = llama(tie_word_embeddings=True).to(world.device)
    model = copy.deepcopy(unsharded)
    tensor_parallel(model.model, world.mesh)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    check_step(model, unsharded, text(2, 7, world.device))


@each_call
@pytest.mark.parametrize("is_tied", [False, True])
@on_ranks(2, paths=PATHS)
def test_resize_token_embeddings(world, call, is_tied, tmp_path):
    model, unsharded = both(world, call, llama(tie_word_embeddings=is_tied))
    placements = [getattr(each, "placements", None) for each in model.parameters()]
    for size, options in [(104, {}), (111, {"mean_resizing": False}), (107, {})]:
        for each, seed in [(model, world.rank), (unsharded, 0)]:
            torch.manual_seed(seed)
            each.resize_token_embeddings(size, **options)
        inputs = text(2, 7, world.device)
        inputs["input_ids"][0, 3] = size - 1
        check_step(model, unsharded, inputs)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    assert placements == [getattr(each, "placements", None) for each in model.parameters()]
    hidden = world.data(2, 24)
    assert_near(model.lm_head(hidden), unsharded.lm_head(hidden))
    model.save_pretrained(tmp_path)
    torch.distributed.barrier()
    assert_same_weights(type(model).from_pretrained(tmp_path).to(world.device), unsharded)


@slow
@each_call
@pytest.mark.parametrize("is_split_first", [False, True])
@on_ranks(2, paths=PATHS)
def test_merging_a_lora(world, call, is_split_first):
    import peft

    def adapted(model):
        torch.manual_seed(0)
        targets = [
            "q_proj",
            "o_proj",
            "down_proj",
            "lm_head",
            *["embed_tokens"] * (not is_split_first),
        ]
        config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    inputs = text(2, 7, world.device)
    for safe_merge in (False, True):
        unsharded, model = adapted(llama().to(world.device)), llama().to(world.device)
        model = (
            adapted(call(model, world.mesh)) if is_split_first else call(adapted(model), world.mesh)
        )
        model.merge_adapter()
        model.unmerge_adapter()
        check_step(model, unsharded, inputs)
        merged = [each.merge_and_unload(safe_merge=safe_merge) for each in (model, unsharded)]
        assert_same_weights(*merged)
        assert_near(*[each.eval()(**inputs).logits for each in merged])


@on_ranks(2, paths=PATHS)
def test_a_learned_plain_tensor_that_meets_a_parameter(world):
    grads = []
    for model in both(world, tensor_parallel, llama()):
        weight = model.model.layers[0].mlp.up_proj.weight
        gain = world.data(*weight.shape).requires_grad_()
        for _ in range(2):
            ((weight * gain + gain.sin()).pow(2).sum() + gain.sum()).backward()
        assert type(gain.grad) is torch.Tensor
        grads.append((gain.grad, whole(weight.grad)))
    torch.testing.assert_close(*grads)


@on_ranks(2, paths=("staged",))
def test_pickling_and_copying(world):
    model, unsharded = both(world, tensor_parallel, llama())
    message = error_of(torch.save, model, io.BytesIO(), kind=TypeError)
    assert_says(message, "LlamaForCausalLM", "save_pretrained", "state_dict()")
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.model.norm.weight)
    check_step(twin, unsharded, text(2, 7))
    assert twin.resize_token_embeddings(104).weight.shape != model.lm_head.weight.shape
    assert isinstance(twin.lm_head.weight, DTensor)

    torch.save(context_parallel(copy.deepcopy(unsharded), world.mesh), saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    check_step(loaded, unsharded, text(2, 7 + world.rank))  # it is whole, and on its own
    check_step(context_parallel(loaded, world.mesh), unsharded, text(2, 7))
    assert_equal_on_all_ranks(*loaded.parameters())
