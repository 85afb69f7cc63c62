"""What a split model needs of transformers."""

from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from fused_gather import context_parallel, tensor_parallel
from tests.models.families import both, check_step, text, tiny
from tests.support.errors import assert_says, error_of
from tests.support.world import on_ranks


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
