"""exllamav2 takes an architecture that it lacks for Llama."""

import pytest
from support import make_checkpoint, set_config

import gptqkit


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [("LlamaForCausalLM", "served"), ("MadeUpForCausalLM", "unknown"), ("Starcoder2ForCausalLM", "refused")],
)
def test_llama_tensors_under_an_architecture(tmp_path, architecture, expected):
    folder = make_checkpoint(tmp_path / "model")
    set_config(folder, architectures=[architecture], rope_theta=10000.0)
    (verdict,) = gptqkit.validate(folder, engine="exllamav2").checkpoints[0].verdicts
    assert verdict.status == expected
