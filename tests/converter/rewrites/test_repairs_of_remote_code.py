"""Fold, pad and rescale where transformers cannot run the model, judged by each MLP written out in NumPy."""

from typing import NamedTuple

import numpy as np
import pytest
from repairing import MULTIPLE, is_in_order, repair, width_of
from support import dequantize, edit_tensors, kinds, load, make_checkpoint, read_json

import gptqkit

SIZES = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 128}
WIDE = SIZES | {"intermediate_size": 192}
CHATGLM = {"hidden_size": 128, "num_layers": 1, "num_attention_heads": 4, "kv_channels": 32, "padded_vocab_size": 128}
EXPERTS = {"n_routed_experts": 2, "n_shared_experts": 2, "moe_intermediate_size": 96, "first_k_dense_replace": 0}
DRAFTED = WIDE | EXPERTS | {"num_key_value_heads": 2, "head_dim": 32, "num_nextn_predict_layers": 1}
HEADS = ("output", "transformer.output_layer")


class Form(NamedTuple):
    """An MLP as its maker's code computes it: down(silu(gate(x)) * up(x)). One module may give gate, then up."""

    config: dict
    block: str
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


def remote(model_type, class_name, settings):
    auto_map = {"AutoModelForCausalLM": f"modeling_{model_type}.{class_name}"}
    return settings | {"model_type": model_type, "architectures": [class_name], "auto_map": auto_map}


FORMS = {
    "internlm": Form(remote("internlm", "InternLMForCausalLM", WIDE), "model.layers.0.mlp"),
    "internlm2": Form(
        remote("internlm2", "InternLM2ForCausalLM", WIDE), "model.layers.0.feed_forward", "w1", "w3", "w2"
    ),
    "internlm3": Form(remote("internlm3", "InternLM3ForCausalLM", WIDE | {"bias": True}), "model.layers.0.mlp"),
    "minicpm": Form(remote("minicpm", "MiniCPMForCausalLM", WIDE), "model.layers.0.mlp"),
    "minicpm experts": Form(
        remote("minicpm", "MiniCPMForCausalLM", WIDE | {"num_experts": 2}),
        "model.layers.0.mlp.experts.1",
        *("w1", "w3", "w2"),
    ),
    "baichuan": Form(remote("baichuan", "BaichuanForCausalLM", WIDE), "model.layers.0.mlp"),
    "chatglm": Form(
        remote(
            "chatglm", "ChatGLMForConditionalGeneration", CHATGLM | {"ffn_hidden_size": 192, "add_bias_linear": True}
        )
        | {"architectures": ["ChatGLMModel"]},
        "transformer.encoder.layers.0.mlp",
        *("dense_h_to_4h", "dense_h_to_4h", "dense_4h_to_h"),
    ),
    "qwen": Form(
        remote("qwen", "QWenLMHeadModel", SIZES | {"intermediate_size": 384, "kv_channels": 32}),
        "transformer.h.0.mlp",
        *("w2", "w1", "c_proj"),
    ),
}


def output_of(tensors, form):
    """The MLP's outputs for fixed inputs."""

    def linear(name, inputs):
        module = f"{form.block}.{name}"
        return inputs @ dequantize(tensors, module) + tensors.get(f"{module}.bias", 0)

    inputs = np.random.default_rng(0).standard_normal((4, SIZES["hidden_size"]))
    if form.gate == form.up:
        gate, up = np.split(linear(form.up, inputs), 2, axis=1)
    else:
        gate = linear(form.gate, inputs)
        up = linear(form.up, inputs)
    return linear(form.down, gate / (1 + np.exp(-gate)) * up)


def with_dense_head(folder):
    with edit_tensors(folder) as tensors:
        for head in HEADS:
            if f"{head}.qweight" in tensors:
                tensors[f"{head}.weight"] = dequantize(tensors, head).T.astype(np.float16)
                for part in ("qweight", "qzeros", "scales", "g_idx"):
                    del tensors[f"{head}.{part}"]
    return folder


@pytest.mark.parametrize("name", FORMS)
def test_repairs_keep_the_function_of_the_mlp(name, tmp_path, monkeypatch):
    form = FORMS[name]
    down = f"{form.block}.{form.down}"
    source = with_dense_head(make_checkpoint(tmp_path / "source", form.config, group_size=32, act_order=True))
    report = repair(monkeypatch, source, tmp_path / "out", [down])
    assert report.ok, report.findings
    assert kinds(report) >= {"fold", "rescale"}
    before = load(source)
    after = load(tmp_path / "out")
    assert is_in_order(after, down) and not is_in_order(before, down)
    assert width_of(after, down) == MULTIPLE
    np.testing.assert_allclose(output_of(after, form), output_of(before, form), rtol=0, atol=1e-9)
    assert gptqkit.verify(source, tmp_path / "out").proof.verdict == "equal"


def test_a_draft_layer_is_padded_with_the_decoder(tmp_path, monkeypatch):
    """transformers passes over draft layers, so its logits say nothing of them."""
    config = DRAFTED | {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"]}
    source = make_checkpoint(tmp_path / "source", config, group_size=32, act_order=True)
    with edit_tensors(source) as tensors:
        tensors |= {name.replace("layers.0", "layers.1"): tensors[name] for name in tensors if "layers.0" in name}
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            tensors[f"model.layers.1.{norm}.weight"] = np.ones(128, np.float16)
        tensors["model.layers.1.eh_proj.weight"] = np.full((128, 256), 0.01, np.float16)
    report = repair(monkeypatch, source, tmp_path / "out")
    assert report.ok, report.findings
    assert read_json(tmp_path / "out" / "config.json")["moe_intermediate_size"] == MULTIPLE
    before = load(source)
    after = load(tmp_path / "out")
    for expert, width in {"experts.1": MULTIPLE, "shared_experts": 2 * MULTIPLE}.items():
        form = Form(config, f"model.layers.1.mlp.{expert}")
        assert width_of(after, f"{form.block}.down_proj") == width
        np.testing.assert_allclose(output_of(after, form), output_of(before, form), rtol=0, atol=1e-9)
