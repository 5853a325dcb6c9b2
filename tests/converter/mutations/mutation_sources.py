"""The checkpoints that the mutations convert, by name."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import damage
import numpy as np
from family_cases.stacked import GPT_OSS, LLAMA4
from family_cases.tiny import Tiny
from support import DOWN, LLAMA, MIXTRAL, PHI3, QWEN2, copy_of, make_checkpoint, quantize, write_checkpoint
from tiny_models import quantized_folder

import gptqkit

ONE_LAYER = {"num_hidden_layers": 1}
PLAIN = LLAMA | ONE_LAYER
UP = "model.layers.0.mlp.up_proj"


@dataclass(frozen=True)
class Source:
    """`settings` holds the arguments of `make`, and `edit` changes what that wrote."""

    settings: dict = field(default_factory=dict)
    config: dict = field(default_factory=lambda: PLAIN)
    edit: Callable = damage.unchanged
    make: Callable = make_checkpoint


def _shuffle_down(tensors):
    tensors[f"{DOWN}.g_idx"] = np.random.default_rng(0).permutation(tensors[f"{DOWN}.g_idx"])


def _split_gate_up(tensors):
    for name in [name for name in tensors if "gate_up_proj" in name]:
        whole = tensors.pop(name)
        gate, up = (whole, whole) if name.endswith("g_idx") else np.split(whole, 2, axis=1)
        tensors[name.replace("gate_up", "gate")] = gate
        tensors[name.replace("gate_up", "up")] = up


def _ask_for_a_rescale(folder):
    advice = {"rescale": [{"module": DOWN, "group": 1, "exponent": 1}]}
    folder.with_name("probe.json").write_text(json.dumps(advice))


def _awq_with_activation_scales(path, config):
    """A GPT-NeoX, whose AWQ loader divides the MLP's activations by `act.scales`."""
    random = np.random.default_rng(0)
    layer = "gpt_neox.layers.0"
    tensors = {}
    for name in ("gpt_neox.embed_in", "embed_out"):
        tensors[f"{name}.weight"] = random.normal(0, 0.5, (128, 256)).astype(np.float16)
    for name in ("gpt_neox.final_layer_norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"):
        tensors[f"{name}.weight"] = np.ones(256, np.float16)
        tensors[f"{name}.bias"] = np.zeros(256, np.float16)
    for name, sizes in _NEOX_SIZES.items():
        parts = quantize(random.normal(0, 0.05, sizes))
        parts["bias"] = random.normal(0, 0.05, sizes[1]).astype(np.float16)
        tensors |= {f"{layer}.{name}.{part}": values for part, values in parts.items()}
    assert gptqkit.convert(write_checkpoint(path.with_name("gptq"), tensors, config), path, to="awq").ok
    (path / "gptqkit.json").unlink()
    damage.add(f"{layer}.mlp.act.scales", np.repeat([4, 0.5], 256).astype(np.float16))(path)
    return path


def _with_experts_apart(path, config):
    return copy_of(quantized_folder(Tiny(config | ONE_LAYER)), path)


# Its gate_up_proj is square, so that no shape gives a missing transpose away.
_SQUARE_GATE_UP = LLAMA4 | {"intermediate_size": 64}
_NEOX_SIZES = {
    "attention.query_key_value": (256, 768),
    "attention.dense": (256, 256),
    "mlp.dense_h_to_4h": (256, 512),
    "mlp.dense_4h_to_h": (512, 256),
}
_NEOX = {key: value for key, value in PLAIN.items() if key != "num_key_value_heads"} | {
    "architectures": ["GPTNeoXForCausalLM"],
    "model_type": "gpt_neox",
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
}
_NEW_ROPE = {key: value for key, value in PLAIN.items() if key != "rope_theta"}
_NEW_ROPE["rope_parameters"] = {"rope_type": "default", "rope_theta": 500000.0}

SOURCES = {
    "symmetric": Source(edit=damage.write("notes.txt", b"kept as it is")),
    "asymmetric": Source({"sym": False}),
    "act-order": Source({"sym": False, "act_order": True, "group_size": 64}),
    "symmetric act-order": Source({"act_order": True}),
    "v2": Source({"v2": True}),
    "2 bits": Source({"bits": 2}),
    "3 bits": Source({"bits": 3, "sym": False}),
    "8 bits": Source({"bits": 8}),
    "one group": Source({"group_size": -1}),
    "zero points of 0": Source({"sym": False, "v2": True}, edit=damage.assign(f"{DOWN}.qzeros", (0, 0), 0)),
    "experts": Source({"sym": False}, MIXTRAL),
    "renamed experts": Source(config=MIXTRAL, edit=damage.GPTQMODEL_NAMES),
    "gate and up apart": Source(config=PHI3 | ONE_LAYER, edit=damage.tensors(_split_gate_up)),
    "odd sizes": Source({"sym": False}, QWEN2 | ONE_LAYER | {"intermediate_size": 384, "vocab_size": 129}),
    "off the tiles": Source({"group_size": 32}, PLAIN | {"intermediate_size": 480}),
    "short last group": Source(config=PLAIN | {"intermediate_size": 488}),
    "shuffled down": Source(edit=damage.together(damage.tensors(_shuffle_down), damage.label(desc_act=True))),
    "one dense module": Source(edit=damage.together(damage.unpacked(UP), damage.label(dynamic={f"-:{UP}": {}}))),
    "packed head": Source(edit=damage.together(damage.packed("lm_head"), damage.label(lm_head=True))),
    "zero bias": Source(config=QWEN2 | ONE_LAYER, edit=damage.add(f"{UP}.bias", np.zeros(512, np.float16))),
    "large enough for the loops": Source(config=PLAIN | {"intermediate_size": 2048}),
    "activation scales": Source(config=_NEOX, make=_awq_with_activation_scales),
    "GPT-OSS": Source(config=GPT_OSS, make=_with_experts_apart),
    "Llama 4": Source(config=_SQUARE_GATE_UP, make=_with_experts_apart),
    "packed embedding": Source(config=PLAIN | {"vocab_size": 256}, edit=damage.packed("model.embed_tokens")),
    "new rope": Source(config=_NEW_ROPE),
    "overflowing": Source(edit=_ask_for_a_rescale),
}
