"""Hold a written workspace's config.yaml to its config.json, which the proof holds to the source's.

The reader compares config.yaml with what the writer would write, so it cannot see the writer's own mistakes.
"""

from collections.abc import Iterator

from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import WORKSPACE_INVALID
from gptqkit.formats.layouts.turbomind.config_yaml import read_config_yaml
from gptqkit.formats.layouts.turbomind.geometry import CONFIG_YAML
from gptqkit.formats.model import Model

# The keys of config.yaml that repeat a setting of the model, each with that setting's name.
_SETTINGS = {
    "num_layer": "num_hidden_layers",
    "hidden_units": "hidden_size",
    "head_num": "num_attention_heads",
    "size_per_head": "head_dim",
    "rotary_embedding": "head_dim",
    "vocab_size": "vocab_size",
    "embedding_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "max_position_embeddings": "max_position_embeddings",
}
# The same for each kind of rope scaling.
_SCALING_SETTINGS = {
    "linear": {"rope_scaling_factor": "factor"},
    "dynamic": {"rope_scaling_factor": "factor"},
    "llama3": {
        "rope_scaling_factor": "factor",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
        "original_max_position_embeddings": "original_max_position_embeddings",
    },
    "yarn": {
        "rope_scaling_factor": "factor",
        "attention_factor": "attention_factor",
        "beta_fast": "beta_fast",
        "beta_slow": "beta_slow",
    },
}


def check_workspace_config(model: Model) -> Iterator[Fault]:
    """A fault for each setting that config.yaml repeats wrongly. Other layouts have none."""
    if not model.layout.is_workspace:
        return
    sections = read_config_yaml(model.folder)
    written = as_object(sections.get("model_config")) | as_object(sections.get("attention_config"))
    for key, expected in _called_for(model).items():
        if expected is not None and written.get(key) != expected:
            message = f"`{key}` is {written.get(key)}, but the model has {expected}."
            data = {"key": key, "expected": expected}
            yield Fault(WORKSPACE_INVALID, message, CONFIG_YAML, cause=f"config.yaml: {key}", data=data)


def _called_for(model: Model) -> Json:
    """The value that each key of config.yaml must have. It is None where the model leaves it to a default."""
    settings = model.config.effective
    rope = model.config.rope
    scaling = rope["rope_type"]
    expected: Json = {key: _number(settings, setting) for key, setting in _SETTINGS.items()}
    expected |= {key: _number(rope, setting) for key, setting in _SCALING_SETTINGS.get(scaling, {}).items()}
    expected["rope_theta"] = _number(rope, "rope_theta")
    expected["rope_scaling_type"] = "" if scaling == "default" else scaling
    expected["use_dynamic_ntk"] = int(scaling == "dynamic")
    expected["attn_bias"] = int("model.layers.0.self_attn.q_proj.bias" in model.tensors)
    if "model.layers.0.block_sparse_moe.gate.weight" in model.tensors:
        expected["experts_per_token"] = _number(settings, "num_experts_per_tok")
    return expected


def _number(settings: Json, key: str) -> float | None:
    """A setting that the writer has already found to be a number, though it may be spelt as a string."""
    stated = settings.get(key)
    return None if stated is None else float(stated)
