"""How a wrapper places its decoder, and what it makes of towers that are stored, absent or not described."""

import copy
import itertools

import pytest
from family_cases.wrappers import CASES

from gptqkit.formats.architectures.blueprint import Presence
from gptqkit.formats.architectures.meta_model import meta_module, quiet_transformers
from gptqkit.formats.architectures.table import build_blueprint
from gptqkit.formats.architectures.unlisted import meta_blueprints
from gptqkit.formats.config import ModelConfig

CONFIGS = {case.id: case.config for case in CASES}
MODEL_TYPES = sorted({case.config["model_type"] for case in CASES})
TIE = "tie_word_embeddings"

# The sizes that these models' makers state. All others are left to transformers' defaults.
SPARSE_CONFIGS = {
    "Gemma 3 4B": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 2},
        "vision_config": {"hidden_size": 1152, "image_size": 896, "patch_size": 14, "vision_use_head": False},
    },
    "LLaVA 1.5": {
        "model_type": "llava",
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": {"model_type": "llama", "vocab_size": 32064},
        "vision_config": {"model_type": "clip_vision_model", "hidden_size": 768, "image_size": 336, "patch_size": 14},
    },
    "LLaVA-NeXT on Mistral": {
        "model_type": "llava_next",
        "architectures": ["LlavaNextForConditionalGeneration"],
        "text_config": {"model_type": "mistral", "num_hidden_layers": 2, "vocab_size": 32064},
        "vision_config": {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14},
    },
    "Pixtral 12B": {
        "model_type": "llava",
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": {"model_type": "mistral", "hidden_size": 5120, "head_dim": 128, "num_hidden_layers": 2},
        "vision_config": {"model_type": "pixtral", "image_size": 1024, "patch_size": 16},
    },
}


def modules_of(blueprint):
    return {name.removesuffix(".weight") for name in [*blueprint.projections, *blueprint.tensors]}


def held_modules(case_id):
    """The names that transformers holds in memory."""
    return modules_of(meta_blueprints(ModelConfig(copy.deepcopy(CONFIGS[case_id])))[1])


def blueprint(config, stored=()):
    return build_blueprint(ModelConfig(config), stored)


def presence(blueprint):
    return {part.title: part.presence for part in blueprint.parts}


def without(stored, *words):
    return {name for name in stored if not any(word in name for word in words)}


@pytest.mark.parametrize("name", SPARSE_CONFIGS)
def test_sizes_left_to_defaults_are_those_of_transformers(name):
    theirs = meta_blueprints(ModelConfig(copy.deepcopy(SPARSE_CONFIGS[name])))[0]
    ours = blueprint(SPARSE_CONFIGS[name], modules_of(theirs))
    assert modules_of(ours) == modules_of(theirs)
    for module, projection in ours.projections.items():
        expected = theirs.projections[module]
        assert (projection.inputs, projection.outputs) == (expected.inputs, expected.outputs), module


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_missing_head_is_tied_exactly_where_transformers_ties_it(model_type):
    for outer, inner in itertools.product([{}, {TIE: False}, {TIE: True}], repeat=2):
        config = {key: value for key, value in CONFIGS[model_type].items() if key != TIE} | outer
        config["text_config"] = config["text_config"] | inner
        with quiet_transformers():
            module = meta_module(copy.deepcopy(config))
        is_tied = module.get_output_embeddings().weight is module.get_input_embeddings().weight
        assert blueprint(config).tied == is_tied, (outer, inner)


def test_a_default_does_not_deny_the_head_of_mistral_small():
    config = {key: value for key, value in CONFIGS["mistral3"].items() if key != TIE}
    assert not blueprint(config, {"language_model.lm_head"}).tied
    assert blueprint(config | {TIE: True}, {"language_model.lm_head"}).tied


def test_the_head_is_found_under_either_name():
    stored = {"language_model.model.layers.0.mlp.up_proj", "lm_head"}
    built = blueprint(CONFIGS["llava"], stored)
    assert (built.embedding, built.head) == ("language_model.model.embed_tokens.weight", "lm_head")


@pytest.mark.parametrize("root", ["vision_tower", "vision_tower.vision_model", "model.vision_tower.vision_model"])
def test_a_tower_is_found_under_each_of_its_names(root):
    stored = {name.replace("model.vision_tower", root) for name in held_modules("llava")}
    assert modules_of(blueprint(CONFIGS["llava"], stored)) == stored


def test_an_absent_tower_calls_for_no_tensors():
    stored = without(held_modules("gemma4 audio"), "audio")
    built = blueprint(CONFIGS["gemma4 audio"], stored)
    assert presence(built)["vision tower"] is Presence.STORED
    assert presence(built)["audio tower"] is Presence.ABSENT
    assert not [name for name in modules_of(built) if "audio" in name]


def test_a_tower_that_the_config_turns_off_is_not_absent():
    built = blueprint(CONFIGS["gemma4"] | {"audio_config": None}, held_modules("gemma4"))
    assert set(presence(built).values()) == {Presence.STORED}


def test_the_trained_buffers_of_gemma4_are_called_for():
    config = copy.deepcopy(CONFIGS["gemma4 audio"])
    config["vision_config"] |= {"use_clipped_linears": True, "standardize": True}
    config["audio_config"] |= {"use_clipped_linears": True}
    with quiet_transformers():
        module = meta_module(copy.deepcopy(config))
    state = module.state_dict()
    buffers = {name: tuple(value.shape) for name, value in module.named_buffers() if name in state and "tower" in name}
    built = blueprint(config, {name.removesuffix(".weight") for name in state})
    assert () in buffers.values()
    assert buffers.items() <= built.tensors.items()


@pytest.mark.parametrize("model_type", [name for name in MODEL_TYPES if name != "llama4"])
def test_a_class_without_a_head_has_the_names_of_transformers(model_type):
    (name,) = CONFIGS[model_type]["architectures"]
    config = CONFIGS[model_type] | {"architectures": [name.replace("ForConditionalGeneration", "Model")]}
    for theirs in meta_blueprints(ModelConfig(copy.deepcopy(config))):
        ours = blueprint(config, modules_of(theirs))
        assert modules_of(ours) - theirs.optional == modules_of(theirs)


def test_a_stored_tower_calls_for_its_projector():
    whole = held_modules("llava_next")
    assert modules_of(blueprint(CONFIGS["llava_next"], without(whole, "projector", "newline"))) == whole


@pytest.mark.parametrize("vision_config", [None, {"model_type": "dinov2"}])
def test_an_unknown_tower_leaves_the_decoder_described(vision_config):
    built = blueprint(CONFIGS["llava"] | {"vision_config": vision_config}, held_modules("llava"))
    assert presence(built)["vision tower"] is Presence.NOT_DESCRIBED
    assert built.layers == 4


@pytest.mark.parametrize("body", ["model.", "model.language_model."])
@pytest.mark.parametrize(("model_type", "name"), [("gemma3", "Gemma3ForCausalLM"), ("qwen3_5", "Qwen3_5ForCausalLM")])
def test_a_text_only_class_lacks_no_tower(model_type, name, body):
    decoder = without(held_modules(model_type), "vis", "projector")
    stored = {module.replace("model.language_model.", body) for module in decoder}
    built = blueprint(CONFIGS[model_type] | {"architectures": [name]}, stored)
    assert (modules_of(built), built.parts) == (stored, [])


@pytest.mark.parametrize("text_config", [None, {"model_type": "gemma3", "text_config": {"model_type": "llava"}}])
def test_a_config_without_a_decoder_has_no_blueprint(text_config):
    assert blueprint(CONFIGS["llava"] | {"text_config": text_config}) is None


def test_sizes_are_named_by_their_place_in_the_config():
    built = blueprint(CONFIGS["qwen3_vl"], held_modules("qwen3_vl"))
    assert {stack: count.source for stack, count in built.stacks.items()} == {
        "model.language_model.layers": "text_config.num_hidden_layers",
        "model.visual.blocks": "vision_config.depth",
    }
    queries = built.projections["model.language_model.layers.0.self_attn.q_proj"]
    assert queries.inputs_from == "text_config.hidden_size"
    assert queries.outputs_from == "text_config.num_attention_heads x text_config.head_dim"


def test_only_the_decoder_has_mlps_to_rewrite():
    built = blueprint(CONFIGS["mistral3"], held_modules("mistral3"))
    assert [mlp.width_key for mlp in built.mlps] == ["text_config.intermediate_size"] * 4
