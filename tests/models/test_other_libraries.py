"""What a split model needs of transformers, and of the packages whose kernels that calls."""

import inspect
import sys
import types
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import fused_gather
from fused_gather import context_parallel, tensor_parallel
from tests.models.families import both, check_step, text, tiny
from tests.support.errors import assert_says, error_of
from tests.support.ranks import Ranks
from tests.support.world import World, on_ranks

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
        return dict.fromkeys(f"{names} {more} weight".split())


def _install_kernels(called):
    """Each computes by transformers' own fallback, but like a real one reads tensors' memory."""
    from transformers.integrations import hub_kernels

    def make(package, name):
        def kernel(*args, **kwargs):
            called.add(name)
            for each in (*args, *kwargs.values()):
                assert not isinstance(each, DTensor), f"{name} got a null pointer"
            return sys._getframe(1).f_locals["torch_function"](*args, **kwargs)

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
    world, called = World(2, "staged"), set()
    _install_kernels(called)
    for family in ("qwen3_next", "granitemoehybrid"):
        options = {"layer_types": ["linear_attention", "full_attention"]}
        for call in (context_parallel, tensor_parallel):
            model, unsharded = both(world, call, tiny(family, **options))
            check_step(model, unsharded, text(2, 13))
            tokens, settings = text(2, 7)["input_ids"], {"max_new_tokens": 3, "output_logits": True}
            settings |= {"return_dict_in_generate": True, "eos_token_id": None}
            ours, theirs = (
                x.eval().generate(tokens, **settings).logits for x in (model, unsharded)
            )
            assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert called == {name for names in KERNELS.values() for name in names}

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


@on_ranks(2, paths=("staged", "cuda"))
def test_one_expert_on_a_rank_gets_only_its_own_tokens(world):
    from transformers.integrations import moe

    options = {"experts_implementation": "grouped_mm", "num_experts_per_tok": 1}
    base = tiny("mixtral", num_hidden_layers=1, num_local_experts=2, **options)
    model, unsharded = both(world, tensor_parallel, base)
    with mock.patch.object(moe, "_grouped_mm", wraps=moe._grouped_mm) as multiply:
        check_step(model, unsharded, text(2, 13, world.device))
    ours, theirs = (multiply.call_args_list[i].kwargs["offs"].tolist() for i in (0, 2))
    assert 0 < theirs[0] < 26 and ours == [[theirs[0]], [26 - theirs[0]]][world.rank]


@pytest.mark.slow
@on_ranks(2, paths=("cuda",))
def test_one_expert_on_a_rank_generates_in_a_cuda_graph(world):
    """Transformers compiles and captures the steps on a static cache."""
    options = {"experts_implementation": "grouped_mm", "intermediate_size": 64}
    base = tiny("mixtral", (8, 8), num_hidden_layers=1, num_local_experts=2, **options)
    model, unsharded = both(world, tensor_parallel, base.bfloat16().eval())
    result = model.generate(
        text(1, 7, world.device)["input_ids"],
        **{"min_new_tokens": 6, "max_new_tokens": 6, "cache_implementation": "static"},
        **{"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0},
    )
    expected = unsharded(result.sequences).logits[0, 6:-1].float()
    assert_close(
        torch.cat(result.logits), expected, rtol=0, atol=0.05 * expected.abs().max().item()
    )


@on_ranks(2, paths=("staged",))
def test_a_transformers_that_lacks_a_name_is_refused(world):
    def refusal(call, model):
        message = error_of(call, model, world.mesh, kind=NotImplementedError)
        assert not any("forward" in vars(each) for each in model.modules())
        assert not any(isinstance(each, DTensor) for each in model.parameters())
        return message

    for name in [
        *("gather_sharded_state_dict_for_save", "_is_distributed_loading_by_transformers"),
        "_get_static_cache_init_shape",
    ]:
        model = tiny("llama")
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(next(x for x in type(model).__mro__ if name in vars(x)), name)
            assert_says(refusal(tensor_parallel, model), name, "install transformers 5.")
    model = tiny("mixtral")
    del model.model.layers[1].mlp.experts._is_expert_parallel
    for call in (context_parallel, tensor_parallel):
        assert_says(refusal(call, model), "MixtralExperts", "split its experts")
