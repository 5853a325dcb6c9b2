"""The newer families through the plugin, on two ranks of a stubbed GPU, and what becomes of reloading."""

import numpy as np
import pytest
import support
from plugin_kernels import layer_weight
from plugin_support import ENGINE_TESTS, QWEN3_MOE, EngineError

import gptqkit
from gptqkit.formats.architectures import roles

pytestmark = ENGINE_TESTS

TP = 2
PLUGIN = "vllm+gptqkit@0.35"
LOADED = [
    ("gptqmodel-qwen3_vl-actorder", None),
    ("gptqmodel-deepseek_v3", "marlin"),
    ("gptqmodel-gemma3", "marlin"),
    ("gptqmodel-mistral3", "marlin"),
    ("gptqmodel-qwen3_5-asym", "marlin"),
    ("gptqmodel-qwen3_next", "marlin"),
    ("rounded-glm4_moe-mtp", "marlin"),
]
REFUSED = ["gptqmodel-gpt_oss", "gptqmodel-llama-packed-embedding", "gptqmodel-llama4"]
_MEMBERS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
}


def prepared(shared, tmp_path, name, layout):
    source = shared / "families" / name
    if layout is None:
        return source
    report = gptqkit.convert(source, tmp_path / layout, to=layout, tp=TP)
    assert report.ok, report.findings
    return tmp_path / layout


def status(path):
    (checked,) = gptqkit.validate(path, engine=PLUGIN, gpu="sm80", tp=TP).checkpoints
    return checked.verdicts[0].status


def in_decoder(name):
    """The name from its layer's number on, which a wrapper's renaming leaves alone."""
    return name.rpartition("layers.")[2]


def decoder_weights(source, config):
    """[K, N] of each packed module outside the experts and the draft layers."""
    tensors = support.load(source)
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    weights = {}
    for module in modules:
        is_draft = "mtp" in module or int(in_decoder(module).partition(".")[0]) >= config["num_hidden_layers"]
        if not is_draft and not roles.expert_of(module):
            weights[in_decoder(module)] = support.dequantize(tensors, module)
    return weights


def rank_columns(weight, module, rank, config):
    """One rank's outputs of a module whose outputs are split."""
    leaf = roles.leaf(module)
    if leaf == "in_proj_qkv":
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        return np.hstack([np.split(part, TP, 1)[rank] for part in np.split(weight, [keys, 2 * keys], 1)])
    owners = min(TP, config["num_key_value_heads"]) if leaf in ("k_proj", "v_proj") else TP
    return np.split(weight, owners, 1)[rank * owners // TP]


def assert_layer(calls, modules, weights, config):
    """The ranks' kernels compute with the source's weights, but for the scales' cast to bfloat16."""
    split = roles.split_of(modules[0])
    whole = np.hstack([weights[module] for module in modules])
    if split == "row":
        np.testing.assert_allclose(sum(layer_weight(call, *whole.shape) for call in calls), whole, rtol=2**-7)
        return
    for rank, call in enumerate(calls):
        wanted = whole
        if split == "column":
            wanted = np.hstack([rank_columns(weights[module], module, rank, config) for module in modules])
        np.testing.assert_allclose(layer_weight(call, *wanted.shape), wanted, rtol=2**-7)


@pytest.mark.parametrize(("name", "layout"), LOADED)
def test_family_loads_and_every_linear_kernel_gets_its_weights(stubbed, shared, tmp_path, name, layout):
    source = shared / "families" / name
    path = prepared(shared, tmp_path, name, layout)
    ranks = stubbed("family_calls", path=path, gpu="sm80", tp=TP)

    config = support.read_json(source / "config.json")
    config = config.get("text_config", config)
    weights = decoder_weights(source, config)
    compared = set()
    for served in ranks[0]:
        layer = in_decoder(served)
        if roles.leaf(layer) == "experts":
            continue
        modules = [layer]
        if layer not in weights:
            modules = [roles.sibling(layer, leaf) for leaf in _MEMBERS[roles.leaf(layer)]]
        assert_layer([calls[served] for calls in ranks], modules, weights, config)
        compared.update(modules)
    assert compared == set(weights)
    has_experts = any(".experts." in tensor for tensor in support.load(source))
    assert any(roles.leaf(served) == "experts" for served in ranks[0]) == has_experts
    assert status(path) == "served"


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_plugin_cannot_serve_is_refused_by_it_and_by_its_profile(stubbed, shared, tmp_path, name):
    path = prepared(shared, tmp_path, name, "marlin")
    with pytest.raises(EngineError, match="gptqkit: "):
        stubbed("family_calls", path=path, gpu="sm80", tp=TP)
    assert status(path) == "refused"


def test_reloading_is_refused_without_blaming_the_checkpoint(stubbed, tmp_path):
    source = support.make_checkpoint(tmp_path / "plain", QWEN3_MOE, act_order=True)
    errors = stubbed("reloading_errors", path=source, gpu="sm80")
    assert len(errors) == 4
    for way, error in errors.items():
        assert error.startswith("LoadError: gptqkit: the plugin cannot reload"), (way, error)
