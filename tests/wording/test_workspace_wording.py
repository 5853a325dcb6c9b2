"""A refusal to write a TurboMind workspace names what stands in the way."""

import pytest
from support import LLAMA, QWEN2, make_checkpoint

import gptqkit
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.layouts.turbomind.geometry import architecture_obstacle


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (LLAMA | {"attention_bias": True}, "no file for this"),
        (LLAMA | {"num_attention_heads": 8}, "head size is 32"),
        (LLAMA | {"hidden_act": "gelu"}, "not SiLU"),
        (LLAMA | {"rope_scaling": {"rope_type": "longrope"}}, "rope scaling"),
        (QWEN2 | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}, "q_norm"),
    ],
)
def test_refusal_names_the_obstacle(tmp_path, config, words):
    report = gptqkit.convert(make_checkpoint(tmp_path / "source", config), tmp_path / "out", to="turbomind")
    assert any(words in finding.message for finding in report.findings)


def test_qwen2_moe_is_refused_for_its_shared_expert():
    assert "shared expert" in architecture_obstacle(ModelConfig({"model_type": "qwen2_moe"})).text
