"""Diffusers' transformers, tiny and random, with their inputs."""

import torch


def _data(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def make(name, depth=1, image=15):
    """The text has 7 tokens."""
    import diffusers

    heads = {"num_attention_heads": 3, "attention_head_dim": 12, "num_layers": depth}
    inputs = {"encoder_hidden_states": _data(2, 7, 10), "timestep": torch.tensor([0.3, 0.8])}
    tokens, video = {"hidden_states": _data(2, image, 4)}, {"hidden_states": _data(2, 4, 1, 6, 10)}
    ids = {"img_ids": _data(image, 3), "txt_ids": _data(7, 3)}
    joint = {"in_channels": 4, "joint_attention_dim": 10, "axes_dims_rope": (4, 4, 4)}
    wan = {"in_channels": 4, "out_channels": 4, "text_dim": 10, "ffn_dim": 20}
    mask = torch.arange(7) < torch.tensor([[7], [4]])
    minimax = {"hidden_size": 36, "num_refiner_layers": 1, "ffn_dim": 20, "in_channels": 1}
    minimax |= {"text_dim": 10, "freq_dim": 8, "rope_freq_dim": 2}
    minimax |= {"time_embed_hidden_dim": 8, "time_embed_dim": 8}
    audio, grid = (
        {"audio_hidden_states": _data(2, 5, 4)},
        {"num_frames": 1, "height": 3, "width": 5},
    )

    def packed(length):
        kinds = dict.fromkeys(("timestep_indices", "token_tags"), torch.arange(length) % 2)
        return tokens | kinds | {"position_ids": _data(length, 3), "text_indices": torch.arange(7)}

    options, more = {
        "LTX2VideoTransformer3DModel": (
            dict.fromkeys(("in_channels", "out_channels", "audio_in_channels"), 4)
            | {"audio_out_channels": 4, "cross_attention_dim": 36, "caption_channels": 10}
            | {"audio_num_attention_heads": 3, "audio_attention_head_dim": 4}
            | {"audio_cross_attention_dim": 12},
            tokens
            | audio
            | grid
            | {"audio_encoder_hidden_states": _data(2, 7, 10), "audio_num_frames": 5},
        ),
        "MiniMaxH3Transformer3DModel": (
            minimax | {"audio_in_channels": 4},
            packed(27)
            | audio
            | {"video_indices": torch.arange(7, 22), "audio_indices": torch.arange(22, 27)},
        ),
        "MiniMaxH3ImageTransformer2DModel": (
            minimax,
            packed(22) | {"image_indices": torch.arange(7, 22), "pdd_step_index": 0},
        ),
        "FluxTransformer2DModel": (
            joint | {"num_single_layers": depth, "pooled_projection_dim": 6},
            tokens | ids | {"pooled_projections": _data(2, 6)},
        ),
        "Flux2Transformer2DModel": (
            joint | {"num_single_layers": depth, "guidance_embeds": False},
            tokens | ids,
        ),
        "QwenImageTransformer2DModel": (
            joint | {"out_channels": 1},
            tokens | {"img_shapes": [(1, 3, 5)] * 2, "encoder_hidden_states_mask": mask},
        ),
        "WanTransformer3DModel": (wan, video),
        "ChronoEditTransformer3DModel": (wan, video),
        "HeliosTransformer3DModel": (wan | {"rope_dim": (4, 4, 4)}, video),
        "PAN2Transformer3DModel": (
            {"in_channels": 4, "out_channels": 4, "text_embed_dim": 10, "rope_axes_dim": (4, 4, 4)},
            video,
        ),
        "LTXVideoTransformer3DModel": (
            {"in_channels": 4, "caption_channels": 10, "cross_attention_dim": 36},
            tokens | grid | {"encoder_attention_mask": mask},
        ),
    }[name]
    torch.manual_seed(0)
    return getattr(diffusers, name)(**heads | options), inputs | more


NAMES = [
    *(f"{each}Transformer2DModel" for each in ("Flux", "Flux2", "QwenImage", "MiniMaxH3Image")),
    *(f"{each}Transformer3DModel" for each in ("LTX2Video", "MiniMaxH3")),
    *(f"{each}Transformer3DModel" for each in ("Wan", "ChronoEdit", "Helios", "PAN2", "LTXVideo")),
]
