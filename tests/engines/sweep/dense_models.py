"""The config and the tensor shapes that transformers saves for a tiny model, which it builds on the meta device."""

import copy
import json

import torch
import transformers
from engines.sweep.architectures import ARCHITECTURES, DECODER_SIZES, MULTIMODAL, TOWER_SIZES
from transformers.core_model_loading import revert_weight_conversion

_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def describe(model_type):
    """The content of the model's config.json, and the shape of each tensor by its saved name."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    settings = _tiny_settings(config_class(), DECODER_SIZES, ARCHITECTURES[model_type])
    config = config_class(**copy.deepcopy(settings))
    if model_type in MULTIMODAL:
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config_class]
    else:
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=torch.float16)
    model.config.architectures = [model_class.__name__]
    untied = {name: values for name, values in model.state_dict().items() if name not in model.all_tied_weights_keys}
    shapes = {name: list(values.shape) for name, values in revert_weight_conversion(model, untied).items()}
    if _has_inner_vision_model(config):
        shapes = {name.replace("vision_tower.", "vision_tower.vision_model."): shape for name, shape in shapes.items()}
    if model_type == "qwen3_vl_moe":
        shapes = _with_inputs_first(shapes)
    return json.loads(model.config.to_json_string()), shapes


def _has_inner_vision_model(config):
    """Whether published checkpoints have one more level in the tower's names.

    transformers saves that level again for a model that it loaded, but not for one that it made.
    """
    tower = getattr(config, "vision_config", None)
    return tower is not None and tower.model_type in ("clip_vision_model", "siglip_vision_model")


def _with_inputs_first(shapes):
    """Stacked experts in the order of the published checkpoints, which is the only one that vLLM takes."""
    turned = dict(shapes)
    for name, shape in shapes.items():
        if ".experts." in name:
            experts, outputs, inputs = shape
            turned[name] = [experts, inputs, outputs]
    return turned


def _tiny_settings(default, sizes, own_settings):
    """The settings that shrink a default config, and the configs inside it."""
    stated = default.to_dict()
    settings = {}
    for key, value in (sizes | _SPECIAL_TOKENS).items():
        stated_key = default.attribute_map.get(key, key)
        if stated_key in stated:
            settings[stated_key] = value
    settings |= own_settings
    for key in default.sub_configs:
        inner = getattr(default, key, None)
        if inner is not None:
            inner_sizes = DECODER_SIZES if key == "text_config" else TOWER_SIZES
            settings[key] = _tiny_settings(inner, inner_sizes, own_settings.get(key, {}))
            settings[key]["model_type"] = inner.model_type
    return settings
