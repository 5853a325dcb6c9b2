"""Rotary settings and defaults, against transformers' own config classes."""

import copy

import pytest
import transformers

from gptqkit.formats.config import ModelConfig

THETA = {"rope_type": "default", "rope_theta": 5e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 8.0}
BY_LAYER_TYPE = {"full_attention": THETA | LINEAR, "sliding_attention": THETA | {"rope_theta": 50.0}}
OLD_SPELLINGS = [{}, {"rope_theta": 7e3}, {"rope_theta": 7e3, "rope_scaling": YARN}]
NEW_SPELLINGS = [
    {"rope_parameters": THETA},
    {"rope_parameters": THETA | YARN},
    {"rope_parameters": THETA, "rope_theta": 7e3},
    {"rope_parameters": THETA | {"partial_rotary_factor": 0.25}},
]
BOTH = {"rope_parameters": THETA, "rope_scaling": YARN}


def loaded_rope(config):
    return transformers.AutoConfig.for_model(**copy.deepcopy(config)).get_text_config().rope_parameters


@pytest.mark.parametrize("family", ["llama", "mixtral", "cohere", "phi", "glm4", "gpt_oss"])
@pytest.mark.parametrize("stated", [*OLD_SPELLINGS, *NEW_SPELLINGS, BOTH])
def test_rope_is_what_transformers_loads(family, stated):
    config = {"model_type": family, **stated}
    assert ModelConfig(config).rope == loaded_rope(config)


@pytest.mark.parametrize("stated", [*OLD_SPELLINGS, {"rope_parameters": BY_LAYER_TYPE, "rope_scaling": YARN}])
def test_gemma3_has_a_rope_for_each_layer_type(stated):
    config = {"model_type": "gemma3_text", **stated}
    assert ModelConfig(config).rope == loaded_rope(config)


@pytest.mark.parametrize(
    "config",
    [
        *({"model_type": "llama", **stated} for stated in NEW_SPELLINGS),
        {"model_type": "gpt_neox", "rope_parameters": THETA | YARN | {"partial_rotary_factor": 0.5}},
        {"model_type": "llava", "text_config": {"rope_parameters": THETA}},
        {"model_type": "gemma3", "text_config": {"rope_parameters": BY_LAYER_TYPE}},
        {"model_type": "qwen2_vl", "text_config": {"rope_parameters": THETA | {"mrope_section": [8, 28, 28]}}},
    ],
)
def test_legacy_keys_say_the_same_alone_and_beside_the_new_one(config):
    assert ModelConfig(config).needs_rope_parameters
    legacy = ModelConfig(config).with_legacy_rope()
    assert not legacy.needs_rope_parameters
    written = copy.deepcopy(legacy.to_json())
    assert loaded_rope(written) == loaded_rope(config)
    del written.get("text_config", written)["rope_parameters"]
    assert loaded_rope(written) == loaded_rope(config)


def test_a_part_knows_its_type_and_defaults():
    config = ModelConfig({"model_type": "gemma3", "text_config": {"hidden_size": 5376}})
    loaded = transformers.Gemma3Config()
    assert config.text.model_type == loaded.text_config.model_type
    assert config.text.default("vocab_size") == loaded.text_config.vocab_size
    assert config.text.kv_heads == loaded.text_config.num_key_value_heads
    assert config.part("vision_config").default("patch_size") == loaded.vision_config.patch_size
    assert config.text.default("no_such_setting") is None
