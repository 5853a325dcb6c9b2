"""The fused layers of latent and linear attention, which only some engines make."""

import re

import numpy as np
import pytest
from family_cases.hybrid import LINEAR
from family_cases.llama_like import DEEPSEEK, decoder
from support import audit_of, edit_tensors, make_checkpoint, quantize, read_json, rules, set_config, set_label

import gptqkit
from gptqkit.formats.layouts.name_patterns import name_patterns
from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.registry import profile_of
from gptqkit.validators.engines.summary import ModelSummary

LATENT = decoder("deepseek_v2", **DEEPSEEK, first_k_dense_replace=4, architectures=["DeepseekV2ForCausalLM"]).config
HYBRID = decoder("qwen3_5_text", **LINEAR | {"linear_num_value_heads": 16}, architectures=["Qwen3_5ForCausalLM"]).config
Q_A = "model.layers.0.self_attn.q_a_proj"
KV_A = "model.layers.0.self_attn.kv_a_proj_with_mqa"
MIXER = "model.layers.0.linear_attn"


def repack(folder, module, **settings):
    with edit_tensors(folder) as tensors:
        shape = (len(tensors[f"{module}.g_idx"]), tensors[f"{module}.scales"].shape[1])
        weight = 0.05 * np.random.default_rng(1).standard_normal(shape, np.float32)
        tensors |= {f"{module}.{part}": values for part, values in quantize(weight, group_size=32, **settings).items()}


def with_8_bits(path, config, module):
    folder = make_checkpoint(path, config, group_size=32)
    repack(folder, module, bits=8)
    set_label(folder, dynamic={f"+:{re.escape(module)}$": {"bits": 8}})
    return folder


def status(folder, engine, **target):
    (verdict,) = gptqkit.validate(folder, engine=engine, **target).checkpoints[0].verdicts
    return verdict.status


@pytest.mark.parametrize(("engine", "expected"), [("vllm@0.9.2", "served"), ("vllm@0.10.0", "refused")])
def test_latents_must_be_alike_only_where_they_are_fused(tmp_path, engine, expected):
    config = LATENT | {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64, "v_head_dim": 32}
    config |= {"intermediate_size": 256}
    assert status(with_8_bits(tmp_path / "model", config, KV_A), engine) == expected


def test_a_lone_latent_goes_by_its_own_name(tmp_path):
    folder = with_8_bits(tmp_path / "model", LATENT | {"q_lora_rank": None}, KV_A)
    assert not rules(gptqkit.validate(folder))
    assert status(folder, "vllm@0.35.0") == "served"


def test_minicpm3_fuses_no_latents(tmp_path):
    folder = with_8_bits(tmp_path / "model", LATENT, KV_A)
    assert "fused-mixed" in rules(gptqkit.validate(folder))
    set_config(folder, model_type="minicpm3", auto_map={})
    assert "fused-mixed" not in rules(gptqkit.validate(folder))


def test_unlike_linear_attention_inputs_are_refused_and_cured(tmp_path):
    folder = with_8_bits(tmp_path / "model", HYBRID, f"{MIXER}.in_proj_z")
    assert status(folder, "vllm@0.35.0") == "refused"
    assert gptqkit.convert(folder, tmp_path / "out", engine="vllm@0.35.0").ok
    assert status(tmp_path / "out", "vllm@0.35.0") == "served"


def test_latents_in_different_orders_are_no_damage(tmp_path):
    folder = make_checkpoint(tmp_path / "model", LATENT, group_size=32, act_order=True)
    set_label(folder, meta={"quantizer": ["gptqmodel:7.7.0"]})
    repack(folder, Q_A, order=np.random.default_rng(2).permutation(128))
    report = gptqkit.validate(folder)
    assert not rules(report, "error")
    assert "fused-mixed" in rules(report)
    assert status(folder, "vllm@0.29") == "silently wrong"


@pytest.mark.parametrize(
    ("config", "module", "engine", "gpu", "outputs"),
    [
        (LATENT, KV_A, "vllm@0.35.0", "sm80", 96 + 80),
        (LATENT, KV_A, "vllm@0.9.2", "sm80", 80),
        (HYBRID, f"{MIXER}.in_proj_z", "vllm@0.35.0", "sm80", (448 + 384) / 2),
        (HYBRID, f"{MIXER}.in_proj_a", "vllm@0.22.0", "sm80", 32),
        (HYBRID, f"{MIXER}.in_proj_a", "vllm@0.21.0", "sm80", 16),
        (HYBRID, f"{MIXER}.in_proj_a", "vllm@0.35.0", "gfx942", 16),
        (HYBRID, f"{MIXER}.in_proj_a", "sglang@1.0.1", "sm80", 16),
    ],
)
def test_outputs_of_a_fused_layer_on_one_of_two_ranks(tmp_path, config, module, engine, gpu, outputs):
    model = audit_of(make_checkpoint(tmp_path / "model", config, group_size=32)).model
    target = parse_target(engine, gpu=gpu, tp=2)
    profile = profile_of(target.engine)(ModelSummary(model, None), target)
    assert profile.fused_rank_outputs(module, model.linears[module].spec) == outputs


def test_linear_heads_must_divide_among_ranks(tmp_path):
    folder = make_checkpoint(tmp_path / "model", HYBRID, group_size=32)
    assert status(folder, "vllm@0.35.0", tp=2) == "served"
    assert status(folder, "vllm@0.35.0", tp=4) == "refused"


@pytest.mark.parametrize("fused", ["fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"])
def test_written_patterns_name_the_fused_layer_as_each_engine_does(fused):
    others = [name.replace(".0.", ".1.") for name in (Q_A, KV_A)]
    patterns = name_patterns([Q_A, KV_A], [Q_A, KV_A, *others])
    assert any(re.match(pattern, f"model.layers.0.self_attn.{fused}") for pattern in patterns)
    assert not any(re.match(pattern, f"model.layers.1.self_attn.{fused}") for pattern in patterns)


def test_written_rules_find_a_wrapped_decoder_under_vllms_names(shared, tmp_path, monkeypatch):
    monkeypatch.setattr("gptqkit.converter.candidates._ONE_SCHEME_ALLOWANCE", 0)  # or one scheme would need no rule
    source = shared / "families" / "gptqmodel-qwen3_5-mtp"
    assert gptqkit.convert(source, tmp_path / "out", engine="vllm@0.35.0", tp=2).ok
    dynamic = read_json(tmp_path / "out" / "config.json")["quantization_config"]["dynamic"]
    (pattern,) = [rule.removeprefix("+:") for rule in dynamic if rule.startswith("+:")]
    assert re.match(pattern, "model.language_model.layers.0.mlp.down_proj")
    assert re.match(pattern, "language_model.model.layers.0.mlp.down_proj")
    assert not re.match(pattern, "mtp.layers.0.mlp.down_proj")
