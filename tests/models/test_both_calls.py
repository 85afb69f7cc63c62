"""What `context_parallel` and `tensor_parallel` both promise."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import fused_gather
from fused_gather import context_parallel, tensor_parallel
from tests.models.families import (
    assert_equal_on_all_ranks,
    assert_near,
    both,
    check_step,
    each_call,
    logged_gathers,
    plan_for,
    text,
    tiny,
)
from tests.support.compiling import graphs_so_far, one_graph_after
from tests.support.errors import assert_says, common_error, error_of
from tests.support.models import whole
from tests.support.world import on_ranks

slow, core = pytest.mark.slow, pytest.mark.core
PATHS = "staged", "cuda"


@core
@each_call
@on_ranks(2, slow=(4,), paths=PATHS)
def test_any_length_and_head_count(world, call):
    for heads in [(9, 3), (4, 2), (6, 1), (1, 1)]:
        model, unsharded = both(world, call, tiny("llama", heads, tie_word_embeddings=True))
        assert model.lm_head.weight is model.model.embed_tokens.weight
        for batch, length in [(2, 13), (1, 5), (2, 2)]:  # the last two leave a rank empty
            with logged_gathers() as log:
                ours, theirs = check_step(model, unsharded, text(batch, length, world.device))
            assert length < world.size or (not log and isinstance(ours.logits, DTensor)), log
            assert_near(ours.logits, theirs.logits)
    with torch.inference_mode():
        assert_near(*(x.eval()(**text(2, 13, world.device)).logits for x in (model, unsharded)))


@slow
@each_call
@on_ranks(2, paths=PATHS)
def test_a_decoder_s_inputs(world, call):
    inputs = text(2, 13, world.device)
    labels, mask = inputs["labels"].clone(), torch.ones_like(inputs["labels"])
    labels[:, 6:], mask[1, 9:] = -100, 0  # one rank has no label
    packed = torch.tensor([[*range(5), *range(8)]] * 2, device=world.device)
    for heads in [(9, 3), (4, 2)]:
        model, unsharded = both(world, call, tiny("mistral", heads))  # with a sliding window
        for options in [
            {"attention_mask": mask, "labels": labels},
            {"position_ids": packed, "use_cache": False},
            {"num_items_in_batch": torch.tensor(40), "return_dict": True},
            {"input_ids": None, "inputs_embeds": world.data(2, 13, 8 * heads[0])},
            {"labels": None},
        ]:
            check_step(model, unsharded, inputs | options)
        ours, theirs = (x.eval()(**inputs, output_hidden_states=True) for x in (model, unsharded))
        assert_close(
            (ours.logits, ours.hidden_states),
            (theirs.logits, theirs.hidden_states),
            atol=1e-4,
            rtol=0,
        )
        assert_close(
            *(x.model(inputs["input_ids"])[0] for x in (model, unsharded)), atol=1e-4, rtol=0
        )


@slow
@each_call
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@on_ranks(4, paths=PATHS)
def test_experts(world, call, implementation):
    """At 2 tokens some ranks have no token, and some experts none."""
    options = {"experts_implementation": implementation, "num_local_experts": 7}
    model, unsharded = both(world, call, tiny("mixtral", **options))
    for batch, length in [(3, 13), (1, 13), (1, 2)]:
        inputs = text(batch, length, world.device) | {"output_router_logits": batch == 3}
        check_step(model, unsharded, inputs)


def bytes_saved_by(model, inputs):
    sizes = []

    def pack(tensor):
        sizes.append(tensor.numel() * tensor.itemsize)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(**inputs).loss.backward()
    return sum(sizes)


def with_kept_shards(model, mesh):
    fused_gather.enable(keep_sharded=True)
    plan = {"mlp.[gu]*_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for block in model.model.layers:
        parallelize_module(block, mesh, plan)
    return model


@pytest.mark.parametrize("call", [context_parallel, tensor_parallel, with_kept_shards])
@on_ranks(4, paths=PATHS)
def test_checkpointing_after_fully_shard(world, call):
    """FSDP2 gives each block a new class, and transformers checkpoints in that one's `forward`."""
    model, unsharded = both(world, lambda x, _: call(x, world.mesh_2d["tp"]), tiny("llama"))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=world.mesh_2d["dp"])
    inputs = text(2, 13, world.device)
    before = bytes_saved_by(model.train(), inputs)
    model.gradient_checkpointing_enable()
    assert bytes_saved_by(model, inputs) < before / 3
    model.zero_grad()
    with logged_gathers() as log:
        check_step(model, unsharded, inputs)
    assert not log, log


@each_call
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2, paths=PATHS)
def test_checkpointing(world, call, reentrant):
    model, unsharded = both(world, call, tiny("qwen3", (9, 3)))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_step(model.train(), unsharded, text(2, 13, world.device))


@slow
@each_call
@pytest.mark.parametrize("is_autocast", [False, True])
@on_ranks(2, paths=PATHS)
def test_bfloat16(world, call, is_autocast):
    for heads in [(9, 3), (4, 2)]:
        base = tiny("llama", heads, initializer_range=0.05, attention_bias=True)
        model, unsharded = both(world, call, base if is_autocast else base.bfloat16())
        with torch.autocast(world.device, torch.bfloat16, enabled=is_autocast):
            ours, theirs = check_step(model, unsharded, text(2, 13, world.device), 0.05)
        assert ours.logits.dtype == theirs.logits.dtype


@slow
@each_call
@pytest.mark.parametrize("is_split_first", [False, True])
@on_ranks(2, paths=PATHS)
def test_lora(world, call, is_split_first, tmp_path):
    import peft

    def adapted(model):
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    base = tiny("llama", (9, 3)).to(world.device)
    unsharded = adapted(copy.deepcopy(base))
    if is_split_first:
        model = adapted(call(copy.deepcopy(base), world.mesh))
        unsharded.load_state_dict({name: whole(x) for name, x in model.state_dict().items()})
    else:
        model = call(copy.deepcopy(unsharded), world.mesh)
    inputs = text(2, 13, world.device)
    check_step(model, unsharded, inputs)
    model.save_pretrained(tmp_path, is_main_process=world.rank == 0)
    dist.barrier()
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_close(loaded(**inputs).logits, unsharded(**inputs).logits)


@each_call
@on_ranks(4, paths=PATHS)
def test_fsdp2(world, call):
    """Each pair of ranks has a batch of its own."""
    mesh, unsharded = world.mesh_2d, tiny("llama", (9, 3)).to(world.device)
    model = call(copy.deepcopy(unsharded), mesh["tp"])
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
    inputs = text(4, 13, world.device)
    for each, batch in [
        (model, {k: v.chunk(2)[world.rank // 2] for k, v in inputs.items()}),
        (unsharded, inputs),
    ]:
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            each(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5)
            optimizer.step()
    for ours, (name, theirs) in zip(model.parameters(), unsharded.named_parameters(), strict=True):
        assert_near(ours, theirs, name, 1e-4)


def check_generation(world, model, unsharded, batch, length, **options):
    tokens = text(batch, length, world.device)["input_ids"]
    tokens[1:, : length // 3] = 0  # left padding
    options |= {"attention_mask": (tokens != 0).long(), "max_new_tokens": 4, "eos_token_id": None}
    assert_close(*(x.generate(tokens, disable_compile=True, **options) for x in (model, unsharded)))


@each_call
@on_ranks(2, paths=PATHS)
def test_generation(world, call):
    for heads in [(9, 3), (4, 2)]:
        model, unsharded = both(world, call, tiny("llama", heads).eval())
        for options in [{}, {"cache_implementation": "static"}, {"num_beams": 2}]:
            for batch, length in [(2, 7), (1, 1)]:
                check_generation(world, model, unsharded, batch, length, **options)


@slow
@on_ranks(2, paths=PATHS)
def test_compiled_generation(world):
    model, unsharded = both(world, tensor_parallel, tiny("llama", num_hidden_layers=1).eval())
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    for prompt, length in enumerate((7, 10, 13, 8, 21)):
        before = graphs_so_far()
        check_generation(world, model, unsharded, 1, length)
        assert prompt < 3 or graphs_so_far() == before


@slow
@pytest.mark.parametrize(
    ("call", "family", "heads", "by_block"),
    [
        pytest.param(context_parallel, "llama", (9, 3), False, marks=core),
        pytest.param(tensor_parallel, "llama", (9, 3), False, marks=core),
        pytest.param(context_parallel, "mixtral", (4, 2), True, marks=pytest.mark.variant),
        (tensor_parallel, "mixtral", (4, 2), True),
    ],
)
@on_ranks(2, paths=PATHS)
def test_training_takes_one_graph(world, call, family, heads, by_block):
    options = {"experts_implementation": "batched_mm", "sliding_window": None} if by_block else {}
    model, unsharded = both(world, call, tiny(family, heads, num_hidden_layers=1, **options))
    compiled = model.model.layers[0] if by_block else model
    compiled.compile(backend="aot_eager", fullgraph=True, dynamic=by_block or None)
    for step, length in enumerate((37, 50, 27)):
        inputs = text(2, length, world.device)
        torch._dynamo.maybe_mark_dynamic(inputs["input_ids"], 1)
        with one_graph_after(step), logged_gathers() as log:
            check_step(model, unsharded, inputs | {"use_cache": False})
        assert not log, log


class Broken(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(4, 5), torch.nn.Linear(5, 4)

    def forward(self, x):
        hidden = self.up(x).tanh()
        torch._dynamo.graph_break()
        return x + self.down(hidden)


@slow
@each_call
@on_ranks(2, paths=("staged",))
def test_a_model_whose_graph_breaks(world, call):
    model, unsharded = both(world, call, torch.nn.Sequential(Broken(), Broken()), *plan_for(call))
    check_step(torch.compile(model, backend="aot_eager"), unsharded, {"input": world.data(2, 7, 4)})


@each_call
@on_ranks(2, paths=("staged",))
def test_a_loaded_model_keeps_its_split_after_train(world, call, tmp_path):
    """Transformers' kernels from the Hub would replace some layers' `forward` then."""
    saved = tiny("mixtral", num_hidden_layers=1, sliding_window=None)
    saved.save_pretrained(tmp_path)
    torch.distributed.barrier()
    loaded = type(saved).from_pretrained(tmp_path)
    assert loaded.use_kernels
    model, unsharded = both(world, call, loaded)
    forwards = [vars(each).get("forward") for each in model.modules()]
    assert not model.eval().train().use_kernels and unsharded.use_kernels
    assert forwards == [vars(each).get("forward") for each in model.modules()]
    model.load_state_dict(saved.state_dict())
    check_step(model, unsharded.train(), text(2, 13))
    assert not call(type(saved).from_pretrained(tmp_path).to("meta"), world.mesh).use_kernels


@each_call
@on_ranks(2, paths=PATHS)
def test_dropout_leaves_the_ranks_equal(world, call):
    """Even if each has a seed, and so weights, of its own."""
    model = tiny("phi3", (9, 3), attention_dropout=0.3, resid_pdrop=0.3, embd_pdrop=0.3)
    torch.manual_seed(world.rank)
    torch.nn.init.normal_(model.model.norm.weight)
    model = call(model.to(world.device), world.mesh).train()
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    torch.manual_seed(world.rank)
    for _ in range(3):
        losses.append(model(**text(2, 13, world.device)).loss)
        losses[-1].backward()
        optimizer.step()
    assert model(**text(2, 13, world.device)).loss != model(**text(2, 13, world.device)).loss
    assert_equal_on_all_ranks(*losses, *model.parameters())


@each_call
@on_ranks(2, paths=("staged",))
def test_misuse(world, call):
    model, unsharded = both(world, call, tiny("llama"))
    for inputs in (text(1, 5 + world.rank), {"input_ids": torch.full((1, 5), world.rank)}):
        assert_says(common_error(model, **inputs), "ranks [1]", "DistributedSampler")
    for again in (context_parallel, tensor_parallel):
        assert_says(error_of(again, model, world.mesh), "LlamaForCausalLM is split already")
    assert_says(error_of(call, unsharded, world.mesh_2d), "2 dims", "mesh[name]")
    assert_says(error_of(call, torch.nn.LayerNorm(2), world.mesh), "LayerNorm")
    paged = tiny("llama", attn_implementation="paged|eager")
    assert_says(error_of(call, paged, world.mesh, kind=NotImplementedError), "Llama", "'sdpa'")
    check_step(model, unsharded, text(2, 7))
    fused_gather.disable()
    assert_says(error_of(model, **text(2, 7), kind=RuntimeError), "fused_gather.enable()")
