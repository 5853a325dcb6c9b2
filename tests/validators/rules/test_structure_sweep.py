"""The checks of structure on transformers' own architectures, each disguised as unknown remote code.

GPTQKIT_SWEEP=all tries every causal and image-text-to-text model that builds from its default config.
"""

import json
import os
import random

import pytest

from gptqkit.formats.architectures.meta_model import quiet_transformers
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.loader_tensors import is_harmless
from gptqkit.validators.rules.structure.check import faults_of_whole
from gptqkit.validators.rules.structure.stacks import Stored, decoder_among, stacks_among

# Each has layers that differ by design, in a way of its own.
IRREGULAR = ("gemma3n_text", "gpt_neox_japanese", "jamba", "mllama", "modernbert-decoder", "rwkv", "zamba2")
SAMPLED = 12


def names_and_shapes(model_type, auto):
    """The model's config and tensors, or None if transformers cannot build it from its defaults."""
    import torch
    import transformers

    try:
        with quiet_transformers(), torch.device("meta"):
            module = auto.from_config(transformers.AutoConfig.for_model(model_type))
    except (AssertionError, AttributeError, ImportError, KeyError, TypeError, ValueError):
        return None
    config = json.loads(module.config.to_json_string(use_diff=False)) | {"model_type": "novel", "auto_map": {}}
    tensors = {name: Stored(tuple(value.shape)) for name, value in module.state_dict().items() if not is_harmless(name)}
    return ModelConfig(config), tensors


@pytest.fixture(scope="module")
def models():
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.models.auto import modeling_auto

    autos = dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, AutoModelForCausalLM)
    autos |= dict.fromkeys(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, AutoModelForImageTextToText)
    chosen = [*IRREGULAR, *random.Random(0).sample(sorted(autos), SAMPLED)]
    if os.environ.get("GPTQKIT_SWEEP") == "all":
        chosen = [model_type for model_type in autos if "assistant" not in model_type]
    built = {model_type: names_and_shapes(model_type, autos[model_type]) for model_type in chosen}
    assert all(built[model_type] for model_type in IRREGULAR)
    return {model_type: model for model_type, model in built.items() if model}


def test_no_false_alarm(models):
    for model_type, (config, tensors) in models.items():
        # transformers does not build the draft layers that a config declares, so those truly are absent.
        faults = [fault for fault in faults_of_whole(tensors, config) if fault.cause != "draft layers"]
        assert faults == [], model_type


def test_each_fails_with_a_layer_gone(models):
    for model_type, (config, tensors) in models.items():
        if model_type == "xlm":  # it keeps a list for each kind of block, and none of layers
            continue
        decoder = decoder_among(stacks_among(tensors))
        layer = f"{decoder.root}.{decoder.length // 2}"
        rest = {name: stored for name, stored in tensors.items() if not name.startswith(f"{layer}.")}
        assert layer in [fault.tensor for fault in faults_of_whole(rest, config) if fault.is_error], model_type
