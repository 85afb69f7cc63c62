"""Mixers with a scan or a short convolution, with their kernels and without."""

import inspect
import sys
import types
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import fused_gather
from bench.measure import join_fake_group
from fused_gather import context_parallel, tensor_parallel
from fused_gather._models.scope import active_grid
from tests.models.families import both, check_step, collectives_of_a_block, each_call, text, tiny
from tests.models.test_masks import at_any_length
from tests.models.test_two_dims import split
from tests.support.counting import Arithmetic, kept_by
from tests.support.errors import error_of
from tests.support.ranks import Ranks
from tests.support.world import World, needs_stand_in, on_ranks

PATHS = "staged", "cuda"
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}


def hybrid(family, heads=(8, 4)):
    """`heads` has those of its scan, and their groups."""
    delta = _LINEAR | {"linear_num_value_heads": heads[0], "linear_num_key_heads": heads[1]}
    width = {"hidden_size": 4 * heads[0], "head_dim": 8}
    mamba = width | {"mamba_n_heads": heads[0], "mamba_n_groups": heads[1], "mamba_chunk_size": 16}
    options = {
        **dict.fromkeys(("qwen3_5_text", "qwen3_next", "olmo_hybrid"), delta),
        "granitemoehybrid": mamba | _LINEAR,
        "bamba": mamba | {"attn_layer_indices": [1]},
        "falcon_h1": mamba | {"mamba_d_ssm": 8 * heads[0]},
        "nemotron_h": {"mamba_num_heads": heads[0], "n_groups": heads[1], "mamba_head_dim": 8}
        | {"ssm_state_size": 8, "chunk_size": 16},
        "jamba": {},
        "lfm2": {"layer_types": ["conv", "full_attention"]},
    }
    return tiny(family, (4, 4), **options[family])


FAMILIES = "qwen3_5_text qwen3_next olmo_hybrid jamba bamba falcon_h1 nemotron_h".split()  # noqa: SIM905
FAMILIES += ["granitemoehybrid", "lfm2"]


def check_generation(models, tokens):
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (x.eval().generate(tokens, **settings, eos_token_id=None).logits for x in models)
    assert_close(ours, theirs, atol=1e-3, rtol=0)


@each_call
@pytest.mark.parametrize("family", ["qwen3_next", "bamba", "jamba", "lfm2"])
@on_ranks(3, paths=PATHS)
def test_any_head_count_padding_and_generation(world, call, family):
    """With 2 heads, or 2 tokens, a rank has none."""
    for heads in [(4, 2), (2, 1)][: 1 + (family in ("qwen3_next", "bamba"))]:
        models = both(world, call, hybrid(family, heads))
        padded = text(2, 13, world.device)
        padded["attention_mask"] = torch.ones_like(padded["labels"]).triu(0)
        for inputs in (padded, text(1, 2, world.device)):
            check_step(*models, inputs)
        check_generation(models, padded["labels"])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
@on_ranks(4, paths=PATHS)
def test_both_calls(world, family):
    models = split(world, hybrid(family, (6, 2)))
    check_step(*models, text(2, 13, world.device))
    check_generation(models, text(2, 9, world.device)["labels"])


@pytest.mark.slow
@each_call
@on_ranks(2, 4, paths=("staged",))
def test_a_rank_computes_and_keeps_its_share(world, call):
    shares = {}
    for family in FAMILIES:
        figures = []
        for model in both(world, call, hybrid(family)):
            with at_any_length(), Arithmetic() as count:
                kept = kept_by(model, text(1, 251) | {"use_cache": False})
            figures.append(torch.tensor([count.total, kept]))
        shares[family] = (world.size * figures[0] / figures[1]).tolist()
    assert all(x <= 1.2 and kept <= 1.4 for x, kept in shares.values()), shares


@on_ranks(2, paths=("staged",))
def test_a_mixer_makes_one_exchange_in_and_one_out_beside_its_halo(world):
    def make(depth):
        return tiny("mamba2", head="", num_hidden_layers=depth, num_heads=8, n_groups=2)

    inputs = {"input_ids": text(1, 13)["labels"], "use_cache": False}
    assert collectives_of_a_block(world, context_parallel, make, inputs)[0] == {"all_to_all": 3}


KERNELS = {
    "causal_conv1d": ["causal_conv1d_fn", "causal_conv1d_update"],
    "fla.ops.gated_delta_rule": ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"],
    "mamba_ssm.ops.triton.ssd_combined": ["mamba_chunk_scan_combined"],
    "mamba_ssm.ops.triton.selective_state_update": ["selective_state_update"],
}


class _AnyName(inspect.Signature):
    """Transformers passes a kernel only the keywords that it names."""

    @property
    def parameters(self):
        names = "activation g beta initial_state output_final_state use_qk_l2norm_in_kernel D z"
        more = "chunk_size return_final_states dt_bias dt_softplus dt_limit initial_states bias"
        more += " seq_idx cu_seqlens"
        return dict.fromkeys(f"{names} {more} weight".split())


def _check_operands(name, args, kwargs):
    """What the libraries' own sources ask."""
    first, documents = args[0], kwargs.get("seq_idx")
    assert first.numel() > 0
    if name == "causal_conv1d_fn" and documents is not None and active_grid() is not None:
        assert first.stride(1) == 1 and first.size(1) % 8 == first.stride(2) % 8 == 0
        assert documents.shape == first.shape[::2] and documents.dtype == torch.int32
    elif name == "mamba_chunk_scan_combined":
        assert first.size(2) % args[3].size(2) == 0 and args[2].shape == first.shape[2:3]
        assert args[1].shape == first.shape[:3] and args[3].shape == args[4].shape
    elif "delta_rule" in name:
        assert args[2].size(2) % first.size(2) == 0 and kwargs["g"].shape == args[2].shape[:3]


def _by_document(function, name, args, kwargs):
    """Each one alone."""
    ends, numbers = kwargs.pop("cu_seqlens", None), kwargs.pop("seq_idx", None)
    if ends is None and numbers is None:
        return function(*args, **kwargs)
    lengths = numbers[0].unique_consecutive(return_counts=True)[1] if ends is None else ends.diff()
    dim, results = 2 if "conv" in name else 1, []
    for at in range(len(lengths)):

        def cut(x, at=at):
            is_long = isinstance(x, torch.Tensor) and x.dim() >= 3
            return x.split(lengths.tolist(), dim)[at] if is_long else x

        results.append(function(*map(cut, args), **{key: cut(x) for key, x in kwargs.items()}))
    if isinstance(results[0], tuple):
        return torch.cat([each[0] for each in results], dim), None
    return torch.cat(results, dim)


def _install_kernels(called):
    """Each computes by transformers' own fallback, but like a real one reads tensors' memory."""
    from transformers.integrations import hub_kernels

    def make(package, name):
        def kernel(*args, **kwargs):
            called[name] = args[0].shape
            for each in (*args, *kwargs.values()):
                assert not isinstance(each, DTensor), f"{name} got a null pointer"
            _check_operands(name, args, kwargs)
            return _by_document(sys._getframe(1).f_locals["torch_function"], name, args, kwargs)

        kernel.__module__, kernel.__signature__ = package, _AnyName()
        return kernel

    hub_kernels._PACKAGE_SUPPORTED_DEVICES.clear()
    for package, names in KERNELS.items():
        parts = package.split(".")
        for end in range(1, len(parts) + 1):
            module = sys.modules.setdefault(path := ".".join(parts[:end]), types.ModuleType(path))
            setattr(sys.modules[".".join(parts[: end - 1]) or path], parts[end - 1], module)
        vars(sys.modules[package]).update({name: make(package, name) for name in names})


def _with_kernels():
    world, called = World(2, "staged"), {}
    _install_kernels(called)
    for family in ("qwen3_next", "granitemoehybrid"):
        for call in (context_parallel, tensor_parallel):
            model, unsharded = both(world, call, hybrid(family, (3, 3)))
            check_step(model, unsharded, text(2, 13))
            ends = torch.tensor([0, 5, 8, 13], dtype=torch.int32)
            numbers = torch.arange(3, dtype=torch.int32).repeat_interleave(ends.diff())[None]
            packed = {"seq_idx": numbers, "cu_seq_lens_q": ends, "use_cache": False}
            ours = check_step(model.eval(), unsharded.eval(), text(1, 13) | packed)[0]
            assert (ours.loss - model(**text(1, 13)).loss).abs() > 1e-3
            check_generation((model, unsharded), text(2, 7)["input_ids"])
    assert called.keys() == {name for names in KERNELS.values() for name in names}

    layer = type(sys.modules[type(model).__module__].causal_conv1d_fn)
    patched = layer.forward
    fused_gather.disable()
    assert layer.forward is patched.__wrapped__
    with mock.patch.dict(fused_gather._patches._of_libraries, clear=True), fused_gather.enabled():
        assert "null pointer" in error_of(model.train(), **text(2, 13), kind=AssertionError)
    fused_gather.enable()
    model.zero_grad()
    check_step(model, unsharded.train(), text(2, 13))


@pytest.mark.slow
def test_kernels_get_plain_tensors():
    """On new ranks, since transformers looks for the packages when it imports a family."""
    with Ranks(2) as ranks:
        ranks.run(_with_kernels, environment=World(2, "staged").environment)


def _with_kernels_on_a_gpu():
    join_fake_group(4, 3)
    mesh, tokens, called = init_device_mesh("cuda", (4,)), torch.zeros(1, 37).long().cuda(), {}
    _install_kernels(called)
    for call in (context_parallel, tensor_parallel):
        for family, kernel, heads in [
            ("qwen3_5_text", "chunk_gated_delta_rule", 4),
            ("bamba", "mamba_chunk_scan_combined", 8),
        ]:
            called.clear()
            model = call(hybrid(family).cuda(), mesh)
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            assert called[kernel][:3] == (1, 37, heads // 4), called


@pytest.mark.slow
@needs_stand_in
def test_kernels_get_their_heads_on_the_stand_in():
    with Ranks(1, "stand-in") as ranks:
        ranks.run(_with_kernels_on_a_gpu, environment=World(1, "stand-in").environment)
