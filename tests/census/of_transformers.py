"""Each of transformers' families of text, images and sound, tiny and random, with inputs for it."""

import copy
import functools
import inspect

import torch

from tests.models import families

_HEADS = {
    "vision": ["IMAGE_CLASSIFICATION", "VIDEO_CLASSIFICATION", "ZERO_SHOT_IMAGE_CLASSIFICATION"],
    "audio": ["AUDIO_CLASSIFICATION", "CTC", "SPEECH_SEQ_2_SEQ"],
    "vision-language": ["IMAGE_TEXT_TO_TEXT"],
}
_ROWS, _PATCH, _IMAGE_TOKEN = 128, 8, 100
_SIZES = {
    **dict.fromkeys(("embed_dim", "projection_dim", "out_hidden_size", "embedding_size"), 32),
    **dict.fromkeys(("classifier_proj_size", "output_hidden_size", "projector_hidden_size"), 32),
    **dict.fromkeys(("mlp_dim", "projector_intermediate_size"), 44),
    **dict.fromkeys(("image_token_id", "image_token_index"), _IMAGE_TOKEN),
    **dict.fromkeys(("num_conv_pos_embeddings", "num_conv_pos_embedding_groups"), 4),
    **dict.fromkeys(("depth", "num_frames"), 2),
    "image_size": _ROWS,
    "max_source_positions": 2 * _ROWS,
    **{name: [1] for name in ("deepstack_visual_indexes", "fullatt_block_indexes")},
    "apply_spec_augment": False,
}


@functools.cache
def names():
    """With the kind and the mapping of each."""
    from transformers.models.auto import modeling_auto as auto

    found = {}
    for kind, heads in _HEADS.items():
        for head in heads:
            found |= dict.fromkeys(getattr(auto, f"MODEL_FOR_{head}_MAPPING_NAMES"), (kind, head))
    text = {name: ("text", head) for name, head in families.text_families().items()}
    # A family of both kinds is tried as each.
    return text | {name + "+" * (name in text): each for name, each in found.items()}


def _settings(config, heads):
    defaults = config.to_dict()
    settings = families.small_settings(defaults, heads)
    settings |= {key: value for key, value in _SIZES.items() if defaults.get(key) is not None}
    is_staged = isinstance(defaults.get("depths"), list | tuple)
    for key, value in defaults.items():
        is_listed = isinstance(value, list | tuple) and value and type(value[0]) is int
        if is_listed and key in ("depths", "hidden_sizes", "conv_dim", "embed_dims", "hidden_dims"):
            settings[key] = [
                2 if key == "depths" else 16 * 2 ** min(at, 1) for at in range(len(value))
            ]
        elif is_listed and "heads" in key:
            settings[key] = [2] * len(value)
        elif is_listed and key in ("image_size", "patch_size", "mlp_dim"):
            settings.pop(key, None)
    if is_staged:
        settings = {
            x: y
            for x, y in settings.items()
            if x not in ("num_layers", "hidden_size", "num_hidden_layers")
        }
        settings |= {"embed_dim": 16} if "embed_dim" in settings else {}
        settings |= {"window_size": 4} if type(defaults.get("window_size")) is int else {}
    elif type(defaults.get("patch_size")) is int:
        settings["patch_size"] = _PATCH
    rope = defaults.get("rope_parameters") or {}
    has_sections = "mrope" in inspect.getsource(inspect.getmodule(type(config)))
    if (
        (has_sections or "_vl" in config.model_type)
        and "vocab_size" in defaults
        and "rope_type" in rope
    ):
        sections = {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
        settings["rope_parameters"] = rope | sections
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            settings[key] = {"model_type": inner.model_type} | _settings(inner, heads)
    return settings


def _data(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _media(model, kind):
    """The images or the sounds that it might take."""
    config, wanted = model.config, inspect.signature(model.forward).parameters
    if kind == "audio":
        inner = getattr(config, "encoder_config", None) or getattr(config, "audio_config", config)
        keys = "num_mel_bins input_feat_per_channel feature_projection_input_dim input_dim"
        bins = next((getattr(inner, x) for x in keys.split() if hasattr(inner, x)), 80)
        name = "input_features" if "input_features" in wanted else "input_values"
        shapes = (1, 41_000), (1, bins, 4 * _ROWS), (1, 4 * _ROWS, bins), (1, 1024, bins)
        return [{name: _data(*shape)} for shape in shapes]
    inner = getattr(config, "vision_config", config)
    size = getattr(inner, "image_size", _ROWS)
    size = list(size) if isinstance(size, list | tuple) else [size] * 2
    if "image_grid_thw" in wanted:
        patch = [3, getattr(inner, "temporal_patch_size", 1), _PATCH, _PATCH]
        shapes = (192, torch.Size(patch).numel()), (192, 3, _PATCH, _PATCH)
        grid = {"image_grid_thw": torch.tensor([[1, 16, 12]])}
        return [{"pixel_values": _data(*shape)} | grid for shape in shapes]
    shapes = (1, 3, *size), (1, 2, 3, *size), (1, 1, 3, *size)
    name = "pixel_values" if "pixel_values" in wanted else "pixel_values_videos"
    sizes = [{}] + [{"image_sizes": torch.tensor([size])}] * ("image_sizes" in wanted)
    return [{name: _data(*shape)} | each for shape in shapes for each in sizes]


def _with_text(model, media):
    """With one token for each of the image's features."""
    inputs, wanted = families.text(1, 67), inspect.signature(model.forward).parameters
    tokens = inputs["labels"].clamp_max(_IMAGE_TOKEN - 1)
    if hasattr(model.config, "image_token_id"):
        owner = model if hasattr(model, "get_image_features") else model.base_model
        with torch.no_grad():
            found = owner.get_image_features(**media, return_dict=True).pooler_output
        count = sum(each.numel() for each in found) // model.get_input_embeddings().weight.size(1)
        tokens = torch.cat([tokens[:, :3], torch.full((1, count), _IMAGE_TOKEN), tokens[:, 3:]], 1)
    kinds = {"mm_token_type_ids", "token_type_ids"} & wanted.keys()
    marks = dict.fromkeys(kinds, (tokens == _IMAGE_TOKEN).long())
    return media | marks | {"input_ids": tokens, "labels": tokens}


def build(name, heads):
    """The model, and each set of inputs that it might take."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    (kind, head), family = names()[name], name.rstrip("+")
    if kind == "text":
        return families.tiny(family, heads, head), [families.text(2, 67)]
    settings = _settings(transformers.AutoConfig.for_model(family), heads)
    config = transformers.AutoConfig.for_model(family, **settings)
    found = getattr(auto, f"MODEL_FOR_{head}_MAPPING")[type(config)]
    found = found[0] if isinstance(found, tuple) else found
    with torch.device("meta"):
        count = found._from_config(copy.deepcopy(config)).num_parameters()
    assert count <= families.MOST_PARAMETERS, f"{family} has {count} parameters"
    torch.manual_seed(0)
    model, choices = found._from_config(config), []
    for media in _media(model, kind):
        tokens = families.text(1, 67)["labels"]
        if head == "SPEECH_SEQ_2_SEQ":
            choices.append(media | {"labels": tokens})
        elif head == "ZERO_SHOT_IMAGE_CLASSIFICATION":
            choices.append(
                media | {"input_ids": tokens[:, :33], "attention_mask": tokens[:, :33] * 0 + 1}
            )
        elif kind == "vision-language":
            choices.append(functools.partial(_with_text, model, media))
        else:
            choices.append(media)
    return model, choices
