"""The remote-code families, against published checkpoints' headers and their makers' formulas."""

import gzip
import json
import runpy
import shutil

import damage as d
import numpy as np
import pytest
from remote_cases import REAL_SIZES, TINY, checkpoint, qwen, remote
from support import dequantize, load, rules
from test_listed_families import shapes_of

import gptqkit
from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.table import build_blueprint
from gptqkit.formats.config import ModelConfig

# Each published model, with one of its projections and one of its norms.
PUBLISHED = {
    "Baichuan2-13B-Chat-GPTQ": ("self_attn.W_pack", "input_layernorm"),
    "MiniCPM-2B-dpo-int4": ("self_attn.v_proj", "post_attention_layernorm"),
    "Qwen-7B-Chat-Int4": ("mlp.w2", "ln_2"),
    "Yi-34B-GPTQ": ("mlp.up_proj", "ln1"),
    "alfred-40B-1023-GPTQ": ("self_attention.dense", "ln_mlp"),
    "glm-4-9b-chat-GPTQ-Int4": ("mlp.dense_h_to_4h", "input_layernorm"),
    "internlm3-8b-instruct_AWQ": ("self_attn.o_proj", "input_layernorm"),
}


def published(shared, name, path, without=None):
    """The model's true headers for three layers, less the tensors that have `without` in their names."""
    source = shutil.copytree(shared / "published" / name, path / "source", copy_function=shutil.copyfile)
    source.chmod(0o755)
    listing = source / "tensors.json.gz"
    files = json.loads(gzip.decompress(listing.read_bytes()))
    if without:
        for file, tensors in files.items():
            files[file] = {tensor: entry for tensor, entry in tensors.items() if without not in tensor}
    listing.write_bytes(gzip.compress(json.dumps(files).encode()))
    skeleton = runpy.run_path(str(shared / "cases" / "skeleton.py"))["skeleton"]
    return skeleton(source, path / "model", layers=3)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_model_passes(shared, tmp_path, name):
    report = gptqkit.validate(published(shared, name, tmp_path), headers_only=True)
    assert rules(report) <= {"bias-unused", "check-skipped"}  # AutoGPTQ gave every module a bias
    assert report.ok


@pytest.mark.parametrize("gone", ["a projection", "a norm", "that norm of every layer", "the last layer"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_model_fails_with_tensors_gone(shared, tmp_path, name, gone):
    projection, norm = PUBLISHED[name]
    pieces = {
        "a projection": f".1.{projection}.",
        "a norm": f".1.{norm}.",
        "that norm of every layer": f".{norm}.",
        "the last layer": ".2.",
    }
    report = gptqkit.validate(published(shared, name, tmp_path, pieces[gone]), headers_only=True)
    assert not report.ok
    assert rules(report, "error") <= {"missing-tensor", "config-tensor-mismatch"}


@pytest.mark.parametrize("name", REAL_SIZES)
def test_other_sizes_call_for_their_own_shapes(name):
    config, shapes = REAL_SIZES[name]
    assert shapes.items() <= shapes_of(build_blueprint(ModelConfig(config))).items()


CHATGLM_1 = {"hidden_size": 4096, "inner_hidden_size": 16384, "num_attention_heads": 32, "num_layers": 28}
FIRST_QWEN = {"n_embd": 4096, "ffn_hidden_size": 22016, "n_head": 32, "n_layer": 32, "kv_channels": 128}
UNKNOWN = {
    "ChatGLM 1": remote("chatglm", "ChatGLMModel", **CHATGLM_1, vocab_size=130528),
    "Qwen under its first keys": remote("qwen", "QWenLMHeadModel", **FIRST_QWEN, vocab_size=151936),
    "a width left to the remote code": TINY["baichuan"] | {"intermediate_size": None},
    "Falcon 40B's keys with 7B's model_type": TINY["RefinedWeb"] | {"model_type": "RefinedWebModel"},
    "a borrowed model_type": TINY["internlm"] | {"architectures": ["InternLMXComposer2ForCausalLM"]},
    "a reward model": TINY["internlm2"] | {"architectures": ["InternLM2ForRewardModel"]},
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_cannot_be_known_gets_no_blueprint(name):
    assert build_blueprint(ModelConfig(UNKNOWN[name])) is None


def test_code_that_names_its_layers_otherwise_is_not_called_damaged(tmp_path):
    folder = checkpoint(tmp_path / "model", TINY["Yi"])
    d.rename((".ln1.", ".input_layernorm."), (".ln2.", ".post_attention_layernorm."))(folder)
    report = gptqkit.validate(folder)
    assert (report.ok, rules(report)) == (True, {"check-skipped"})


def test_one_misnamed_norm_is_damage(tmp_path):
    folder = checkpoint(tmp_path / "model", TINY["Yi"])
    d.rename(("1.ln1.", "1.input_layernorm."))(folder)
    assert "missing-tensor" in rules(gptqkit.validate(folder), "error")


@pytest.mark.parametrize(
    ("model_type", "architecture", "head"),
    [
        ("baichuan", "BaichuanModel", "lm_head"),
        ("internlm2", "InternLM2ForSequenceClassification", "output"),
        ("Yi", "YiForSequenceClassification", "lm_head"),
    ],
)
def test_only_a_class_with_a_head_needs_one(tmp_path, model_type, architecture, head):
    folder = checkpoint(tmp_path / "model", TINY[model_type])
    d.drop(f"{head}.")(folder)
    assert not gptqkit.validate(folder).ok
    d.config(architectures=[architecture], auto_map={})(folder)
    assert gptqkit.validate(folder, strict=True).ok


def test_chatglms_bare_class_has_the_head(tmp_path):
    folder = checkpoint(tmp_path / "model", TINY["chatglm"])
    assert gptqkit.validate(folder).ok
    d.drop("transformer.output_layer.")(folder)
    assert not gptqkit.validate(folder).ok


def test_qwen_vls_tower_raises_no_false_alarm(tmp_path):
    folder = checkpoint(tmp_path / "model", qwen(256, 1024, 4, visual={"layers": 1, "width": 64}))
    d.add("transformer.visual.transformer.resblocks.0.mlp.c_fc.weight", np.ones((256, 64), np.float16))(folder)
    assert rules(gptqkit.validate(folder)) <= {"check-skipped"}


def test_w2_is_a_gate_in_qwen_alone():
    assert roles.split_of("transformer.h.3.mlp.w2") == "column"
    assert roles.fused_name("transformer.h.3.mlp.w2") == roles.fused_name("transformer.h.3.mlp.w1")
    for down in ("model.layers.3.feed_forward.w2", "model.layers.3.mlp.experts.0.w2", "encoder.layers.3.mlp.w2"):
        assert (roles.split_of(down), roles.fused_name(down)) == ("row", down)


# The block, the gate, the up projection and the down projection, as the makers' code uses them.
MLPS = {
    "chatglm": ("transformer.encoder.layers.0.mlp", "dense_h_to_4h", None, "dense_4h_to_h"),
    "internlm2": ("model.layers.0.feed_forward", "w1", "w3", "w2"),
    "qwen": ("transformer.h.0.mlp", "w2", "w1", "c_proj"),
}


def mlp_output(folder, model_type):
    block, gate_name, up_name, down_name = MLPS[model_type]
    tensors = load(folder)
    inputs = np.random.default_rng(0).standard_normal((8, 256))
    gate = inputs @ dequantize(tensors, f"{block}.{gate_name}")
    if up_name:
        up = inputs @ dequantize(tensors, f"{block}.{up_name}")
    else:
        gate, up = np.split(gate, 2, axis=1)
    return (gate / (1 + np.exp(-gate)) * up) @ dequantize(tensors, f"{block}.{down_name}")


def by_way_of_awq(source, destination):
    """Convert to AWQ, which takes neither act-order nor a short group, and back. Gives the first report."""
    report = gptqkit.convert(source, source.with_name("awq"), to="awq")
    assert gptqkit.convert(source.with_name("awq"), destination, to="gptq").ok
    return report


@pytest.mark.parametrize("model_type", MLPS)
def test_fold_keeps_what_the_mlp_computes(tmp_path, model_type):
    block, _, _, down = MLPS[model_type]
    folder = checkpoint(tmp_path / "model", TINY[model_type])
    d.replace(f"{block}.{down}.g_idx", np.random.default_rng(0).permutation)(folder)
    d.label(desc_act=True)(folder)
    report = by_way_of_awq(folder, tmp_path / "out")
    assert "fold" in report.proof.rewrites
    np.testing.assert_allclose(mlp_output(tmp_path / "out", model_type), mlp_output(folder, model_type), atol=1e-9)


@pytest.mark.parametrize("model_type", MLPS)
def test_blueprint_knows_the_up_projection(model_type):
    block, gate, up, _ = MLPS[model_type]
    assert build_blueprint(ModelConfig(TINY[model_type])).mlps[0].up == f"{block}.{up or gate}"


@pytest.mark.parametrize(("model_type", "key"), [("chatglm", "ffn_hidden_size"), ("internlm2", "intermediate_size")])
def test_pad_keeps_what_the_mlp_computes(tmp_path, model_type, key):
    folder = checkpoint(tmp_path / "model", TINY[model_type] | {key: 488})
    report = by_way_of_awq(folder, tmp_path / "out")
    assert "pad" in report.proof.rewrites
    assert json.loads((tmp_path / "out" / "config.json").read_text())[key] == 512
    np.testing.assert_allclose(mlp_output(tmp_path / "out", model_type), mlp_output(folder, model_type), atol=1e-9)
