"""Diffusers' autoencoders, and a whole pipeline."""

import pytest
import torch

from fused_gather import context_parallel
from tests.census import of_diffusers
from tests.models.families import assert_near, both, logged_gathers
from tests.support.counting import Arithmetic
from tests.support.world import on_ranks

PATHS = "staged", "cuda"


@pytest.mark.parametrize("name", ["AutoencoderKL", "AutoencoderKLWan"])
@on_ranks(3, paths=PATHS)
def test_encode_and_decode(world, name):
    """Wan takes a few frames at a time, and keeps the last ones of each layer for the next."""
    models = [each.eval() for each in both(world, context_parallel, of_diffusers.build(name)[0])]
    image = world.data(1, 3, *[9] * (name == "AutoencoderKLWan"), 136, 16)
    results, totals = [], []
    for vae in models:
        with torch.no_grad(), logged_gathers() as log, Arithmetic() as count:
            latents = vae.encode(image).latent_dist.mode()
            results.append((latents, vae.decode(latents).sample))
        totals.append(count.total)
        assert not log, log
    for ours, theirs in zip(*results, strict=True):
        assert type(ours) is torch.Tensor
        assert_near(ours, theirs)
    assert totals[0] <= 1.15 * totals[1] / 3, totals


@pytest.mark.slow
@on_ranks(3, paths=PATHS)
def test_a_pipeline(world):
    import diffusers

    sizes = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=12,
        attention_head_dim=2,
        **sizes,
    )
    ends = {
        f"{x}_block_types": (f"{y}coderBlock2D",) * 2
        for x, y in [("down", "DownEn"), ("up", "UpDe")]
    }
    parts = [
        both(world, context_parallel, x) for x in (diffusers.AutoencoderKL(**sizes, **ends), unet)
    ]
    prompts = {
        f"{kind}prompt_embeds": world.data(1, 5, 12, seed=len(kind)) for kind in ("", "negative_")
    }
    images = []
    for vae, unet in zip(*parts, strict=True):
        scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
        pipeline = diffusers.StableDiffusionPipeline(
            vae, None, None, unet, scheduler, None, None, None, False
        )
        pipeline.set_progress_bar_config(disable=True)
        torch.manual_seed(1)
        images.append(
            pipeline(height=88, width=24, num_inference_steps=2, output_type="pt", **prompts)[0]
        )
    assert_near(*images)
