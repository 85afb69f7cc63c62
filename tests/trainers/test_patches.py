"""What fails without each patch of another library. One whose scenario passes can go."""

import pytest
import torch

from fused_gather import context_parallel
from fused_gather._models.adapters import patches
from tests.models import test_attention_kinds, test_masks, test_offloading
from tests.models.families import Block
from tests.support.errors import assert_group_works
from tests.support.world import on_ranks
from tests.trainers import test_trainer, test_trl
from tests.trainers.runs import Layout, launched, llama
from tests.trainers.test_accelerate import Picky, accelerator_for


def loader_comes_first(world, _):
    with launched(world):
        loader, model = torch.utils.data.DataLoader(range(4)), context_parallel(Picky(), world.mesh)
        assert len(accelerator_for(world).prepare(loader, model)[0]) == 4


def no_ddp(world, _):
    with launched(world):
        model = context_parallel(Picky(), world.mesh)
        assert accelerator_for(world).prepare(model) is model


def gathers(value):
    def scenario(world, _):
        with launched(world):
            accelerator = accelerator_for(world)
            accelerator.prepare(context_parallel(Picky(), world.mesh))
            assert len(accelerator.gather_for_metrics(value)) == 1

    return scenario


def counts_at_once(world, folder):
    """TRL's trainers prepare data and seeds while they are made."""
    with launched(world):
        trainer = test_trainer.make(world, folder, context_parallel(llama(), world.mesh))
        assert trainer.accelerator.num_processes == 1


def lets_go(world, folder):
    with launched(world):
        model = context_parallel(llama(), world.mesh)
        test_trainer.make(world, folder, model, max_steps=1, save_strategy="no").train()
        assert not any(each._post_accumulate_grad_hooks for each in model.parameters())


def seeds_workers(world, folder):
    with launched(world):
        trainer = test_trainer.make(world, folder, context_parallel(llama(), world.mesh))
        seeds = [None] * world.size
        torch.distributed.all_gather_object(
            seeds, trainer.get_train_dataloader().worker_init_fn.keywords
        )
        assert seeds[0] == seeds[1]


def builds_no_mask(world, _):
    test_masks.test_twice_the_length_at_most_doubles_the_largest_tensor(world, context_parallel, 2)


def on_tiles(world, _):
    test_attention_kinds.test_sinks_and_soft_caps(world, context_parallel, "gpt_oss", (4, 2))


def keeps_groups(world, _):
    test_masks.test_key_heads_are_not_repeated_before_they_are_sent(world)


def splits_flash(world, _):
    test_attention_kinds.test_flash_attention(world, context_parallel, "llama", (4, 2))


def finds_no_documents(world, _):
    class Positions(torch.nn.Sequential):
        def forward(self, x):
            return masking_utils.find_packed_sequence_indices(torch.arange(len(x)).unsqueeze(0))

    from transformers import masking_utils

    torch.compiler.reset()
    model = context_parallel(Positions(Block()), world.mesh)
    assert torch.compile(model, backend="eager", fullgraph=True)(torch.ones(5)) is None


def offloads(world, _):
    test_offloading.test_each_rank_offloads_only_its_shard(world, context_parallel, False)


def hashes(world, _):
    from trl.trainer import utils

    model = Layout("tp2").split(world, llama())
    utils.hash_module(model)


def shares_the_head(world, folder):
    test_trl.test_each_rank_does_its_share_of_the_fused_head(world, Layout("cp2"), folder)


SCENARIOS = {
    "prepare": loader_comes_first,
    "prepare_model": no_ddp,
    "_gpu_gather": gathers(torch.ones(1)),
    "_gpu_gather_object": gathers(["a"]),
    "create_accelerator_and_postprocess": counts_at_once,
    "train": lets_go,
    "_get_dataloader": seeds_workers,
    "_global_mapping": builds_no_mask,
    "find_packed_sequence_indices": finds_no_documents,
    "get_interface": on_tiles,
    "use_gqa_in_sdpa": keeps_groups,
    "_flash_attention_forward": splits_flash,
    "__enter__": offloads,
    "hash_module": hashes,
    "apply": shares_the_head,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [each.name for each in patches.PATCHES])
@on_ranks(2, paths=("staged",))
def test_stock_fails_without_the_patch(world, tmp_path, name):
    (change,) = [each for each in patches.PATCHES if each.name == name]
    SCENARIOS[name](world, tmp_path)
    assert change.is_applied()
    change.undo()
    with pytest.raises((AssertionError, ValueError, RuntimeError)):
        SCENARIOS[name](world, tmp_path)
    assert_group_works(world)
