"""PEFT adapters for tests, and what an MLP computes under one, in plain NumPy."""

import json

import numpy as np
from support import dequantize, load, read_json, save

PREFIX = "base_model.model."
WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"
RANK = 4


def packed_sizes(folder):
    """Each GPTQ module's inputs and outputs."""
    tensors = load(folder)
    modules = [name.removesuffix(".g_idx") for name in tensors if name.endswith(".g_idx")]
    return {name: (len(tensors[f"{name}.g_idx"]), tensors[f"{name}.scales"].shape[1]) for name in sorted(modules)}


def make_adapter(path, sizes, only="", rank=RANK, dtype=np.float16, extra=None, **settings):
    """An adapter on each module of `sizes` whose name contains `only`. `extra` holds more tensors."""
    random = np.random.default_rng(7)
    modules = {name: size for name, size in sizes.items() if only in name}
    tensors = dict(extra or {})
    for name, (inputs, outputs) in modules.items():
        tensors[f"{name}.lora_A.weight"] = random.normal(0, 0.1, (rank, inputs))
        tensors[f"{name}.lora_B.weight"] = random.normal(0, 0.1, (outputs, rank))
        if settings.get("lora_bias"):
            tensors[f"{name}.lora_B.bias"] = random.normal(0, 0.1, outputs)
        if settings.get("use_dora"):
            tensors[f"{name}.lora_magnitude_vector"] = random.uniform(0.5, 1.5, outputs)
    path.mkdir(parents=True)
    save({PREFIX + name: values.astype(dtype) for name, values in tensors.items()}, path / WEIGHTS)
    targets = sorted({name.rpartition(".")[2] for name in modules})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets} | settings
    (path / CONFIG).write_text(json.dumps(config))
    return path


def adapter_for(model, path, **options):
    return make_adapter(path, packed_sizes(model), **options)


def adapted_module(model, adapter):
    """A function of a module's name and its inputs, by the formulas of the LoRA and DoRA papers."""
    base = load(model)
    own = {name.removeprefix(PREFIX): values.astype(float) for name, values in load(adapter / WEIGHTS).items()}
    config = read_json(adapter / CONFIG)
    scale = config["lora_alpha"] / config["r"]

    def apply(name, inputs):
        if f"{name}.weight" in own:
            weight = own[f"{name}.weight"].T
        elif f"{name}.weight" in base:
            weight = base[f"{name}.weight"].astype(float).T
        else:
            weight = dequantize(base, name).astype(float)
        bias = own.get(f"{name}.base_layer.bias", base.get(f"{name}.bias", 0))
        if f"{name}.lora_A.weight" in own:
            weight = weight + scale * (own[f"{name}.lora_B.weight"] @ own[f"{name}.lora_A.weight"]).T
        if f"{name}.lora_magnitude_vector" in own:
            weight = weight * own[f"{name}.lora_magnitude_vector"] / np.linalg.norm(weight, axis=0)
        return inputs @ weight + bias + scale * own.get(f"{name}.lora_B.bias", 0)

    return apply


def mlp_outputs(model, adapter, feeders, down):
    """What a gated MLP gives for fixed inputs, under the adapter."""
    apply = adapted_module(model, adapter)
    inputs = np.random.default_rng(0).normal(size=(3, read_json(model / "config.json")["hidden_size"]))
    gate, up = np.split(np.hstack([apply(name, inputs) for name in feeders]), 2, axis=1)
    return apply(down, np.tanh(gate) * up)
