"""What a wrapper's config says of its decoder, and how it is changed."""

import subprocess
import sys

import pytest

from gptqkit.formats.config import ModelConfig
from gptqkit.formats.dtypes import BFLOAT16, FLOAT16
from gptqkit.validators.proof.settings import compare_settings

KEY = "text_config.intermediate_size"
TEXT = {"model_type": "qwen2_vl_text", "intermediate_size": 384}
NESTED = {"model_type": "qwen2_vl", "text_config": TEXT, "vision_config": {"intermediate_size": 384}}
TWICE = NESTED | {"intermediate_size": 384}
DEFAULTED = {"model_type": "llava", "text_config": {"model_type": "llama"}}
FLAT = {"model_type": "qwen2_vl", "intermediate_size": 384}


def wrapping(model_type="llava", **text):
    return {"model_type": model_type, "text_config": {"model_type": "llama"} | text}


def test_a_wrapper_has_the_dtype_of_its_decoder_unless_it_states_one():
    stated = wrapping(torch_dtype="bfloat16")
    assert ModelConfig(stated).dtype == BFLOAT16
    assert ModelConfig(stated | {"dtype": None}).dtype == BFLOAT16
    assert ModelConfig(stated | {"dtype": "float16"}).dtype == FLOAT16


def test_a_new_dtype_reaches_every_level_that_names_one():
    stated = wrapping(torch_dtype="bfloat16") | {"vision_config": {"dtype": "bfloat16"}, "audio_config": {}}
    expected = wrapping(torch_dtype="float16") | {"vision_config": {"dtype": "float16"}, "audio_config": {}}
    assert ModelConfig(stated).with_dtype(FLOAT16).to_json() == expected | {"torch_dtype": "float16"}


def test_a_wrapper_counts_the_layers_of_its_decoder():
    config = ModelConfig(wrapping(num_hidden_layers=3, num_nextn_predict_layers=1))
    assert (config.layers, config.draft_layers) == (3, 1)
    assert ModelConfig({"model_type": "gpt2", "n_layer": 5}).layers == 5


def test_token_ids_come_from_both_levels():
    stated = wrapping(bos_token_id=1, eos_token_id=2, pad_token_id=0) | {"eos_token_id": [3, 4], "bos_token_id": None}
    config = ModelConfig(stated)
    assert config.boundary_token_ids == {1, 2, 3, 4}
    assert config.token_ids == {"bos_token_id": 1, "eos_token_id": [3, 4], "pad_token_id": 0}


@pytest.mark.parametrize(("wrapper", "decoder"), [("qwen3_vl_moe", "qwen3_vl_moe_text"), ("llava", "llama")])
def test_a_tie_that_the_levels_disagree_on_is_read_as_transformers_reads_it(wrapper, decoder):
    import transformers

    text = {"model_type": decoder, "tie_word_embeddings": True}
    stated = {"model_type": wrapper, "tie_word_embeddings": False, "text_config": text}
    ours = ModelConfig(stated).ties_embeddings
    assert ours == transformers.CONFIG_MAPPING[wrapper].from_dict(stated).tie_word_embeddings


def test_a_new_size_changes_the_decoder_and_its_flat_repeat_but_no_tower():
    padded = NESTED | {"text_config": TEXT | {"intermediate_size": 512}}
    assert ModelConfig(NESTED).with_size(KEY, 512).to_json() == padded
    assert ModelConfig(TWICE).with_size(KEY, 512).to_json() == padded | {"intermediate_size": 512}
    assert ModelConfig(DEFAULTED).with_size(KEY, 512).to_json() == wrapping(intermediate_size=512)


def test_a_new_size_keeps_the_alias_that_states_it():
    padded = ModelConfig({"model_type": "gpt2", "hidden_size": 96}).with_size("n_embd", 128)
    assert padded.to_json() == {"model_type": "gpt2", "hidden_size": 128}


def test_a_flat_repeat_that_was_not_padded_is_reported():
    stale = TWICE | {"text_config": TEXT | {"intermediate_size": 512}}
    faults = compare_settings(ModelConfig(TWICE), ModelConfig(stale), {KEY}).faults
    assert [fault.data["key"] for fault in faults] == ["intermediate_size"]


def test_padded_wrappers_are_compared_without_torch():
    program = f"""
import sys
from gptqkit.formats.config import ModelConfig
from gptqkit.validators.proof.settings import compare_settings
for stated in {[NESTED, TWICE, DEFAULTED, FLAT]!r}:
    source = ModelConfig(stated)
    padded = source.with_size({KEY!r}, 12288)
    assert compare_settings(source, padded, [{KEY!r}]).faults == []
    assert compare_settings(padded, source, [{KEY!r}]).faults == []
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("stated", "kv_heads"),
    [
        ({"model_type": "chatglm", "multi_query_attention": True, "multi_query_group_num": 2}, 2),
        ({"model_type": "chatglm", "multi_query_attention": False, "multi_query_group_num": 2}, 16),
        ({"model_type": "gpt_bigcode"}, 1),
        ({"model_type": "falcon", "multi_query": True, "num_kv_heads": 16}, 1),
        ({"model_type": "falcon", "multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 8}, 8),
        ({"model_type": "RefinedWeb", "n_head_kv": 8}, 8),
        ({"model_type": "llama"}, 16),
    ],
)
def test_kv_heads_under_each_familys_own_settings(stated, kv_heads):
    assert ModelConfig(stated | {"num_attention_heads": 16}).kv_heads == kv_heads
