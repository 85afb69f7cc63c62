"""`tensor_parallel` where the ranks do not divide the heads: bytes, kept memory and the cache."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fused_gather
from bench.measure import join_fake_group
from fused_gather import tensor_parallel
from tests.models.families import assert_near, both, check_step, logged_gathers, text, tiny
from tests.models.test_masks import at_any_length
from tests.support.compiling import one_graph_after
from tests.support.counting import Sent, kept_by
from tests.support.world import on_ranks

PATHS = "staged", "cuda"


@pytest.mark.core
@on_ranks(3, slow=(2, 4), paths=PATHS)
def test_values(world):
    for heads in [(5, 5), (9, 3), (6, 2), (12, 3), (10, 5), (4, 2), (2, 2), (7, 1)]:
        models = both(world, tensor_parallel, tiny("llama", heads, num_hidden_layers=1))
        for size in (2, 13):
            inputs = text(2, size, world.device)
            with at_any_length(), logged_gathers() as log:
                check_step(*models, inputs)
                check_step(*models, inputs | {"attention_mask": inputs["labels"] % 4 > 0})
            assert not log, (heads, log)


@pytest.mark.variant
@pytest.mark.slow
@on_ranks(3, paths=PATHS)
def test_one_graph_with_a_rank_that_holds_no_key_head(world):
    base = tiny("llama", (4, 2), num_hidden_layers=1, use_cache=False)
    model, unsharded = both(world, tensor_parallel, base)
    model.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    for step, size in enumerate((37, 50)):
        with at_any_length(), logged_gathers() as log, one_graph_after(step):
            check_step(model, unsharded, text(2, size, world.device))
        assert not log, log


@pytest.mark.parametrize("heads", [(5, 5), (9, 3), (12, 3)])
@on_ranks(2, 4, paths=PATHS)
def test_the_cache_stays_split(world, heads):
    models = [each.eval() for each in both(world, tensor_parallel, tiny("llama", heads))]
    tokens, caches = text(2, 31, world.device)["labels"], [None, None]
    kept = torch.ones_like(tokens).index_fill(1, torch.arange(3, device=world.device), 0)
    for start, end in [(0, 20), (20, 21), (21, 23), (23, 31)]:
        with torch.no_grad(), logged_gathers() as log:
            given = tokens[:, start:end], kept[:, :end]
            found = [x(*given, cache=y) for x, y in zip(models, caches, strict=True)]
        assert_near(found[0].logits, found[1].logits)
        caches = [each.cache for each in found]
        for each in (caches[0].layers[1].keys, caches[0].layers[1].values):
            assert each.to_local().size(1) <= -(-heads[1] // world.size) and not log, log


def sent_by_a_block(heads, rank):
    """In a step, as that rank of 8."""
    totals = []
    join_fake_group(8, rank)
    try:
        mesh = init_device_mesh("cpu", (8,))
        for depth in (1, 2):
            base = tiny("llama", heads, num_hidden_layers=depth, hidden_size=224)
            model = tensor_parallel(base, mesh).model
            with at_any_length(), Sent(rank, 8) as sent:
                model(text(1, 64)["labels"])[0].sum().backward()
            totals.append(sent.total)
    finally:
        fused_gather.disable()
        dist.destroy_process_group()
    return totals[1] - totals[0]


@pytest.mark.slow
def test_it_sends_little_more_than_padded_heads():
    ours, padded = [sent_by_a_block((28, 4), x) for x in range(8)], sent_by_a_block((32, 8), 0)
    assert padded > 8 * 64 * 224 * 7 / 8 and sum(ours) / 8 <= 1.15 * padded


@pytest.mark.parametrize("heads", [(5, 5), (5, 1)])
@on_ranks(3, paths=("staged",))
def test_it_keeps_little_more_than_its_share(world, heads):
    base = tiny("llama", heads, use_cache=False, intermediate_size=108)
    with at_any_length():
        ours, unsplit = (kept_by(x, text(1, 600)) for x in both(world, tensor_parallel, base))
    assert ours <= 1.5 * unsplit / 3
