"""Which differences between two configs are errors, which withhold the proof, and which are none."""

import subprocess
import sys

import pytest
from support import LLAMA, make_checkpoint

import gptqkit
from gptqkit.formats.config import ModelConfig
from gptqkit.validators.proof.settings import compare_settings

DIFFERS = "setting-differs"
IN_DOUBT = "setting-one-sided"
BARE = {key: value for key, value in LLAMA.items() if key not in ("rope_theta", "rms_norm_eps", "hidden_act")}
GEMMA2 = BARE | {"model_type": "gemma2"}
QWEN2 = BARE | {"model_type": "qwen2"}
MISTRAL = BARE | {"model_type": "mistral", "sliding_window": 8, "max_position_embeddings": 64}
JAMBA = BARE | {"model_type": "jamba", "num_hidden_layers": 8}
REMOTE = BARE | {"auto_map": {"AutoModelForCausalLM": "modeling.Own"}}
UNKNOWN = BARE | {"model_type": "unheard_of"}
THETA = {"rope_type": "default", "rope_theta": 1e6}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def llava(**text):
    return {"model_type": "llava", "text_config": BARE | text}


CASES = {
    "a stated default": (BARE, BARE | {"rms_norm_eps": 1e-6}, {}),
    "another family's default": (GEMMA2, GEMMA2 | {"rms_norm_eps": 1e-5}, {"rms_norm_eps": DIFFERS}),
    "an activation on one side": (BARE, BARE | {"hidden_act": "relu"}, {"hidden_act": DIFFERS}),
    "null against absent": (GEMMA2, GEMMA2 | {"final_logit_softcapping": None}, {"final_logit_softcapping": DIFFERS}),
    "a quoted number": (BARE | {"rms_norm_eps": "1e-5"}, BARE | {"rms_norm_eps": 1e-5}, {}),
    "a window that is off": (QWEN2 | {"sliding_window": 8}, QWEN2 | {"sliding_window": 16}, {}),
    "layer types that repeat the window": (MISTRAL, MISTRAL | {"layer_types": ["sliding_attention"] * 2}, {}),
    "a pattern behind a property": (JAMBA, JAMBA | {"attn_layer_offset": 2}, {"attn_layer_offset": DIFFERS}),
    "a window that only engines apply": (BARE, BARE | {"sliding_window": 8}, {"sliding_window": IN_DOUBT}),
    "another context": (BARE, BARE | {"max_position_embeddings": 77}, {"max_position_embeddings": IN_DOUBT}),
    "token ids": (BARE | {"eos_token_id": 3, "pad_token_id": 3}, BARE | {"eos_token_id": 4}, {}),
    "scaling beside the parameters": (
        BARE | {"rope_parameters": THETA, "rope_scaling": YARN},
        BARE | {"rope_parameters": THETA | YARN},
        {"rope_theta": DIFFERS},
    ),
    "YaRN's own attention factor": (
        BARE | {"rope_scaling": YARN},
        BARE | {"rope_scaling": YARN | {"attention_factor": 1.138629436111989}},
        {},
    ),
    "a nested default": (llava(), llava(hidden_act="silu"), {}),
    "a decoder repeated on top": (llava(), BARE | {"architectures": None} | llava(), {}),
    "a nested difference": (llava(), llava(rope_theta=5e5), {"text_config.rope_theta": DIFFERS}),
    "a depth that transformers refuses": (
        QWEN2 | {"layer_types": ["full_attention"] * 2},
        {key: value for key, value in QWEN2.items() if key != "num_hidden_layers"}
        | {"layer_types": ["full_attention"] * 2},
        {"num_hidden_layers": DIFFERS},
    ),
    "another class": (BARE, BARE | {"architectures": ["LlamaModel"]}, {"architectures": DIFFERS}),
    "remote code on one side": (BARE, REMOTE, {"auto_map": DIFFERS}),
    "remote code's default": (REMOTE, REMOTE | {"rms_norm_eps": 1e-6}, {"rms_norm_eps": IN_DOUBT}),
    "remote code's own key": (REMOTE | {"scale_emb": 1}, REMOTE | {"scale_emb": 2}, {"scale_emb": DIFFERS}),
    "remote code of a known family": (REMOTE, REMOTE | {"hidden_act": "relu"}, {"hidden_act": DIFFERS}),
    "remote code's old theta": (
        REMOTE | {"rope_parameters": THETA, "rope_theta": 1e4},
        REMOTE | {"rope_parameters": THETA, "rope_theta": 1e6},
        {"rope_theta": DIFFERS},
    ),
    "an unknown default": (UNKNOWN, UNKNOWN | {"hidden_act": "silu"}, {"hidden_act": IN_DOUBT}),
    "an unknown family's null": (UNKNOWN | {"cap": None}, UNKNOWN | {"cap": 30}, {"cap": DIFFERS}),
}


@pytest.mark.parametrize("case", CASES)
def test_difference_is_judged_alike_from_either_side(case):
    first, second, expected = CASES[case]
    for left, right in ((first, second), (second, first)):
        faults = compare_settings(ModelConfig(left), ModelConfig(right), ()).faults
        assert {fault.data["key"]: fault.rule.name for fault in faults} == expected


def test_padding_excuses_only_the_decoders_width():
    def config(width):
        return ModelConfig(llava(intermediate_size=width) | {"vision_config": {"intermediate_size": width}})

    faults = compare_settings(config(96), config(128), {"intermediate_size"}).faults
    assert [fault.data["key"] for fault in faults] == ["vision_config.intermediate_size"]


def test_what_a_conversion_changes_is_settled_without_transformers():
    gemma3 = BARE | {"model_type": "gemma3_text", "rope_parameters": {"full_attention": THETA | YARN}}
    sources = [BARE | {"rope_parameters": THETA | YARN}, llava(rope_parameters=THETA), gemma3]
    sources.append(REMOTE | {"rope_parameters": THETA})
    program = f"""
import sys
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.dtypes import FLOAT16
from gptqkit.validators.proof.settings import compare_settings
for stated in {sources!r}:
    source = ModelConfig(stated)
    output = source.with_legacy_rope().with_dtype(FLOAT16).with_size("intermediate_size", 1024)
    assert compare_settings(source, output, ["intermediate_size"]).faults == []
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("key", ["max_position_embeddings", "rms_norm_eps", "rope_theta"])
def test_workspace_of_a_config_that_relies_on_a_default_is_proved(tmp_path, key):
    source = make_checkpoint(tmp_path / "source", {name: value for name, value in LLAMA.items() if name != key})
    report = gptqkit.convert(source, tmp_path / "out", to="turbomind")
    assert (report.ok, report.proof.verdict) == (True, "equal")
