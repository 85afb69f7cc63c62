"""Each of diffusers' transformers, autoencoders and UNets, tiny and random, with inputs for it.

Sizes and inputs follow from the names of the arguments. A model that fits no guess does not build.
"""

import functools
import inspect
import re

import torch

WIDTH, HEADS, TOKENS, TEXT = 48, 4, 135, 18
_BY_NAME = {
    r"heads$|^nheads": HEADS,
    r"head_dim$|dim_heads?$|^d_kv$": WIDTH // HEADS,
    r"layers$|depth$|_blocks$|layers_per_block$": 1,
    r"groups$": 4,
    r"num_experts$": 4,
    r"(?<!rope_freq)(?<!rotary)(?<!pos_embed_max)(?<!sample)(?<!patch)(?<!vocab)(?<!kernel)"
    r"(_dim|_size|_dim2|_dim_t5)$|^dim$|^d_model$|^d_ff$|^caption_channels$": WIDTH,
}
_FRAMES = {"sample_frames": 9, "sample_height": 18, "sample_width": 10}
_PLAIN = {"in_channels": 4, "out_channels": 4}
_FLAT = {"pooled_projection_dim": WIDTH}
OPTIONS = {
    "AllegroTransformer3DModel": _FRAMES | {"sample_frames": 3},
    "BriaFibo2Transformer2DModel": {"injection_layer_ids": (0,)},
    "BriaFiboTransformer2DModel": {"text_encoder_dim": WIDTH},
    "ChromaTransformer2DModel": {"approximator_num_channels": 64},
    "CogVideoXTransformer3DModel": _FRAMES | {"max_text_seq_length": TEXT},
    "ConsisIDTransformer3DModel": _FRAMES | {"max_text_seq_length": TEXT},
    "CogView4Transformer2DModel": {"rope_axes_dim": (32, 32)},
    "CosmosTransformer3DModel": {"concat_padding_mask": False},
    "DiTTransformer2DModel": {"sample_size": 18},
    "DreamLiteTransformer2DModel": {"in_channels": WIDTH, "cross_attention_dim": WIDTH},
    "EasyAnimateTransformer3DModel": _PLAIN | {"patch_size": 2, "attention_head_dim": 16},
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "caption_channels": [WIDTH] * 2}
    | {
        "llama_layers": [0, 0],
        "in_channels": 4,
        "force_inference_output": True,
        "max_resolution": (9, 9),
    },
    "HunyuanDiT2DModel": {"in_channels": 4, "patch_size": 2, "num_layers": 2}
    | {"text_len": TEXT, "text_len_t5": TEXT, "use_style_cond_and_image_meta_size": False},
    "LatteTransformer3DModel": _PLAIN
    | {"patch_size": 2, "caption_channels": WIDTH, "cross_attention_dim": WIDTH, "video_length": 3}
    | {"norm_type": "ada_norm_single", "num_embeds_ada_norm": 10, "sample_size": 18},
    "Lumina2Transformer2DModel": {"multiple_of": 8},
    "LuminaNextDiT2DModel": {"multiple_of": 8, "num_kv_heads": HEADS},
    "MiniMaxMusic3Transformer1DModel": {"rotary_dim": 4},
    "MiniMaxMusic3RVQDepthDecoder": {"max_position_embeddings": TOKENS},
    "PixArtTransformer2DModel": {"caption_channels": WIDTH, "sample_size": 18},
    "PriorTransformer": {"num_embeddings": TOKENS},
    "PRXTransformer2DModel": {"axes_dim": [6, 6]},
    "StableAudioDiTModel": {"num_key_value_attention_heads": 2},
    "Transformer2DModel": {"in_channels": WIDTH, "cross_attention_dim": WIDTH},
    "TransformerTemporalModel": {"in_channels": WIDTH, "cross_attention_dim": None},
    "WanVACETransformer3DModel": {"vace_layers": [0], "vace_in_channels": 16},
    "AutoencoderKLHunyuanImage": {"in_channels": 3, "out_channels": 3, "latent_channels": 4}
    | {"block_out_channels": (32, 32), "spatial_compression_ratio": 2, "sample_size": 64}
    | {"layers_per_block": 1},
    "AutoencoderKLKVAEVideo": {"ch_mult": (1, 1, 2, 2)},
    **{
        f"AutoencoderKLHunyuan{each}": {"latent_channels": 4, "block_out_channels": (32,) * 3}
        | {"spatial_compression_ratio": 4, "temporal_compression_ratio": 2}
        for each in ("Video15", "ImageRefiner")
    },
    "AutoencoderDC": {"attention_head_dim": 8, "latent_channels": 8},
    "AutoencoderKLMochi": {"add_attention_block": (False,) * 5},
    "AutoencoderOobleck": {"encoder_hidden_size": 8, "decoder_channels": 8}
    | {"decoder_input_channels": 4, "downsampling_ratios": [2, 4], "channel_multiples": [1, 2]},
    "UNet2DConditionModel": {"attention_head_dim": 4},
    "UNetSpatioTemporalConditionModel": {"addition_time_embed_dim": WIDTH // 3},
}


@functools.cache
def names():
    """With the kind of each."""
    import diffusers

    kinds = {"transformers": "diffusion", "autoencoders": "convolution", "unets": "convolution"}
    found = {x: getattr(diffusers.models, x, None) for x in dir(diffusers)}
    found = {x: y.__module__.split(".")[2:3] for x, y in found.items() if inspect.isclass(y)}
    return {name: kinds[each[0]] for name, each in found.items() if each and each[0] in kinds}


def _shrunk(name, value, is_convolutional):
    is_number = type(value) is int
    if isinstance(value, tuple | list) and all(type(x) is int for x in value) and value:
        if re.search("axes_dim|dim_list|rope_dim|mrope", name):
            parts = {2: [6, 6], 3: [4, 4, 4], 4: [2, 2, 4, 4]}[len(value)]
            return [x // 2 for x in parts] if "mrope" in name else parts
        if re.search("out_channels$", name):
            return [32] * len(value)
        return [_shrunk(name, each, is_convolutional) for each in value]
    if is_convolutional and is_number and re.search(r"^(ch|(base_)?channels|.*base_dim)$", name):
        return 8 if "dim" in name else 32
    if is_convolutional and is_number and re.search("latent_channels|z_dim|z_channels", name):
        return value
    found = [size for pattern, size in _BY_NAME.items() if is_number and re.search(pattern, name)]
    if found and is_convolutional and "head" in name:
        return 4 if "heads" in name else 8
    return min(value, found[0]) if found and "head" not in name else found[0] if found else value


def _data(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _first_inputs(config, rows):
    """The shapes to try."""
    keys = "in_channels in_visual_dim io_channels input_channels audio_channels num_channels"
    keys += " latent_dim in_dim embedding_dim hidden_size encoder_in_channels"
    width = next((config[key] for key in keys.split() if config.get(key)), 3)
    if rows is None:
        sizes = (TOKENS, width), (width, 18, 18), (width, 3, 18, 10), (3, width, 18, 10)
        return [
            (2, *each)
            for each in (
                *sizes,
                (width, TOKENS),
                (3, 18, 10, width),
                (9, width, 18, 10),
                (3, width, 18, 18),
            )
        ]
    width = 3 if width == 15 else width  # Mochi adds features of its own
    sizes = (width, rows, 32), (width, 1, rows, 32), (width, 2, rows, 32), (2, width, rows, 32)
    return [(1, *each) for each in (*sizes, (width, 16 * rows))]


def _other_inputs(model, shape):
    batch, config = shape[0], model.config
    text, pooled = _data(batch, TEXT, WIDTH), _data(batch, WIDTH)
    mask = torch.arange(TEXT) < torch.tensor([[TEXT], [TEXT - 5]])[:batch]
    axes = len(config.get("axes_dims_rope") or range(3))
    steps, pair = torch.tensor([3.0, 8.0])[:batch], torch.full((batch, 2), 18.0)
    usual = {
        **dict.fromkeys(("timestep", "timesteps", "timestep_r", "r_timestep"), steps),
        **dict.fromkeys(("encoder_hidden_states", "text_bth"), text),
        **dict.fromkeys(("pooled_projections", "proj_embedding", "pooled_embeds"), pooled),
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), pair),
        **dict.fromkeys(("encoder_attention_mask", "encoder_mask"), mask),
        "img_ids": _data(TOKENS, axes),
        "txt_ids": _data(TEXT, axes),
        "img_shapes": [(1, 15, 9)] * batch,
        "text_lens": mask.sum(1),
        "sample_posterior": False,
    }
    usual |= {"guidance": steps.float()} if config.get("guidance_embeds") else {}
    return usual | _special_inputs(type(model).__name__, shape, text, pooled, mask)


def _special_inputs(name, shape, text, pooled, mask):
    batch, places = shape[0], torch.arange(TEXT + TOKENS)
    grid = {"num_frames": 3, "height": 9, "width": 5}
    second = {"encoder_hidden_states_2": text, "encoder_attention_mask_2": mask}
    kinds = dict.fromkeys(("timestep_indices", "token_tags"), places % 2)
    packed = kinds | {"position_ids": _data(len(places), 3), "text_indices": places[:TEXT]}
    positions = {
        "visual_rope_pos": [torch.arange(x) for x in (3, 9, 5)],
        "text_rope_pos": places[:TEXT],
    }
    ideogram = {"position_ids": places[:TOKENS, None].expand(batch, -1, 3)}
    ideogram |= {
        "segment_ids": torch.ones(batch, TOKENS).long(),
        "encoder_hidden_states": _data(batch, TOKENS, WIDTH),
    }
    ideogram |= {"indicator": 2 + (places[:TOKENS] < TEXT).long().expand(batch, -1)}
    return {
        "AceStepTransformer1DModel": {"hidden_states": _data(2, TOKENS, WIDTH)}
        | {"context_latents": _data(2, TOKENS, 192 - WIDTH)},
        "BriaFiboTransformer2DModel": {"text_encoder_layers": [text] * 2},
        "DiTTransformer2DModel": {"class_labels": places[:batch]},
        "AnyFlowTransformer3DModel": dict.fromkeys(("timestep", "r_timestep"), torch.ones(2, 3)),
        "HunyuanVideoFramepackTransformer3DModel": {"image_embeds": None, "indices_latents": None},
        "Ideogram4Transformer2DModel": ideogram,
        "I2VGenXLUNet": {
            "fps": places[1:2],
            "image_latents": _data(*shape),
            "image_embeddings": pooled,
        },
        "GlmImageTransformer2DModel": {"prior_token_id": places[:81].expand(batch, -1) % WIDTH}
        | {"prior_token_drop": torch.zeros(batch, dtype=torch.bool)},
        "HiDreamImageTransformer2DModel": {"encoder_hidden_states_t5": text}
        | {"encoder_hidden_states_llama3": text[None]},
        "HunyuanDiT2DModel": {"text_embedding_mask": mask, "text_embedding_mask_t5": mask}
        | {"encoder_hidden_states_t5": text},
        "HunyuanVideo15Transformer3DModel": second | {"image_embeds": text},
        "Kandinsky5Transformer3DModel": positions,
        "Kandinsky6Transformer3DModel": positions,
        "Krea2Transformer2DModel": {"encoder_hidden_states": text[:, :, None]}
        | {"position_ids": _data(len(places), 3)},
        "LTXVideoTransformer3DModel": grid,
        "LTX2VideoTransformer3DModel": grid
        | {"audio_hidden_states": _data(2, TEXT, 128), "audio_num_frames": TEXT}
        | {"audio_encoder_hidden_states": text, "encoder_attention_mask": None},
        "LuminaNextDiT2DModel": {"image_rotary_emb": torch.polar(*_data(2, 32, 32, 6))},
        "MiniMaxH3ImageTransformer2DModel": packed
        | {
            "hidden_states": _data(2, TOKENS, 96),
            "image_indices": places[TEXT:],
            "pdd_step_index": 0,
        },
        "MiniMaxH3Transformer3DModel": packed
        | {"hidden_states": _data(2, TOKENS - 9, 96), "video_indices": places[TEXT:-9]}
        | {"audio_hidden_states": _data(2, 9, 32), "audio_indices": places[-9:]},
        "MiniMaxMusic3Transformer1DModel": {"encoder_hidden_states": _data(2, TOKENS, WIDTH)},
        "PixArtTransformer2DModel": {
            "added_cond_kwargs": {"resolution": None, "aspect_ratio": None}
        },
        "PriorTransformer": {
            "hidden_states": pooled,
            "encoder_hidden_states": _data(2, TOKENS, WIDTH),
        },
        "StableAudio3DiTModel": {"global_hidden_states": pooled},
        "StableAudioDiTModel": {"global_hidden_states": pooled[:, None]},
        "TransformerTemporalModel": {"num_frames": 2, "encoder_hidden_states": None},
        "WanVACETransformer3DModel": {"control_hidden_states": _data(*shape)},
        "ZImageTransformer2DModel": {"x": list(_data(2, 16, 1, 18, 18)), "cap_feats": list(text)}
        | {"t": torch.tensor([0.3, 0.8])},
        "UNetSpatioTemporalConditionModel": {"added_time_ids": _data(batch, 3)}
        | {"encoder_hidden_states": text[:, :1]},
    }.get(name, {})


def build(name, rows=128):
    """The model, and each set of inputs that it might take. An image has that many rows."""
    import diffusers

    kind, is_convolutional = getattr(diffusers, name), names()[name] == "convolution"
    defaults = {x.name: x.default for x in inspect.signature(kind).parameters.values()}
    options = {key: _shrunk(key, value, is_convolutional) for key, value in defaults.items()}
    options = {key: x for key, x in options.items() if x is not defaults[key]} | OPTIONS.get(
        name, {}
    )
    with torch.device("meta"):
        count = kind(**options).num_parameters()
    assert count <= 20_000_000, f"{name} has {count} parameters"
    torch.manual_seed(0)
    model, wanted = kind(**options), list(inspect.signature(kind.forward).parameters)[1:]
    choices = []
    for shape in _first_inputs(model.config, rows if is_convolutional else None):
        given = {wanted[0]: _data(*shape)} | _other_inputs(model, shape)
        choices.append({key: value for key, value in given.items() if key in wanted})
    return model, choices
