"""A workspace's config.yaml: write it from the model's config, read it, and compare the two."""

import math

from gptqkit.formats.config import CONFIG, ModelConfig, number_in
from gptqkit.formats.containers.json_file import Json, as_int, as_object
from gptqkit.formats.faults import CONFIG_INVALID, Fault, unreadable
from gptqkit.formats.layouts.rules import WORKSPACE_INVALID
from gptqkit.formats.layouts.turbomind.codec import GROUP_SIZE
from gptqkit.formats.layouts.turbomind.geometry import CONFIG_YAML, Geometry
from gptqkit.formats.sources.folder import Folder

_MAX_BYTES = 1 << 20
_SHOWN_CHARACTERS = 60
# The operator's choices. Every other key follows from the model.
_FREE_KEYS = {"model_name", "chat_template", "model_format", "session_len", "cache_block_seq_len", "tune_layer_num"}
# The engine requires these keys, although no model that we write has a use for them.
_UNUSED_FEATURES = {
    "moe_shared_gate": False,
    "qk_norm": False,
    "routed_scale": 1.0,
    "topk_method": "greedy",
    "topk_group": 1,
    "moe_group_num": 1,
    "tune_layer_num": 1,
    "q_lora_rank": 0,
    "kv_lora_rank": 0,
    "qk_rope_dim": 0,
    "v_head_dim": 0,
}
_NO_LORA = {
    "lora_r": 0,
    "lora_max_wo_r": 0,
    "lora_scale": 0.0,
    "lora_policy": "",
    "lora_rank_pattern": "",
    "lora_scale_pattern": "",
}


def dump_config_yaml(geometry: Geometry, model_name: str, symmetric: bool) -> bytes:
    """The file that lmdeploy's own converter writes for such a model."""
    import yaml

    return yaml.safe_dump(_sections(geometry, model_name, symmetric)).encode()


def read_config_yaml(folder: Folder) -> Json:
    """The file's content, whatever its keys."""
    import yaml

    text = bytes(folder.files[CONFIG_YAML].read(0, _MAX_BYTES))
    try:
        # Aliases can expand without bound, and lmdeploy writes none.
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.SafeLoader)):
            raise yaml.YAMLError("it uses aliases")
        return as_object(yaml.safe_load(text))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise unreadable(
            CONFIG_INVALID, f"The file is not plain YAML: {error}", CONFIG_YAML, cause="not YAML"
        ) from None


def tp_in(stated: Json) -> int | None:
    """The number of ranks that the workspace was split for."""
    return as_int(as_object(stated.get("model_config")).get("tp"))


def claims_symmetry(stated: Json) -> bool:
    return as_object(stated.get("model_config")).get("model_format") == _model_format(symmetric=True)


def disagreements(stated: Json, geometry: Geometry) -> list[Fault]:
    """A fault for each key of config.yaml that is not what config.json calls for."""
    faults = []
    for section, expected in _sections(geometry, model_name="", symmetric=True).items():
        for key in sorted(expected.keys() - _FREE_KEYS):
            value = as_object(stated.get(section)).get(key)
            if not _agrees(value, expected[key]):
                shown = str(value)[:_SHOWN_CHARACTERS]
                message = f"`{key}` is {shown}, but the model's config.json calls for {expected[key]}."
                data = {"key": key, "expected": expected[key]}
                faults.append(Fault(WORKSPACE_INVALID, message, CONFIG_YAML, cause=f"config.yaml: {key}", data=data))
    return faults


def _agrees(value: object, expected: object) -> bool:
    """Equality, but a computed float may differ in its last digits."""
    if isinstance(value, float) and isinstance(expected, int | float):
        return math.isclose(value, expected, rel_tol=1e-12)
    return value == expected


def _model_format(symmetric: bool) -> str:
    """lmdeploy's name for the source's format. It takes GPTQ to be symmetric."""
    return "gptq" if symmetric else "awq"


def _sections(geometry: Geometry, model_name: str, symmetric: bool) -> dict[str, Json]:
    config = geometry.config
    context = _whole(config.number("max_position_embeddings", 0), "max_position_embeddings")
    usual_norm_eps = 1e-5 if geometry.experts else 1e-6
    model = {
        "model_name": model_name,
        "chat_template": "base",
        "model_arch": f"{config.family.class_prefix}ForCausalLM",
        "model_format": _model_format(symmetric),
        "weight_type": "int4",
        "group_size": GROUP_SIZE,
        "tp": geometry.tp,
        "num_layer": geometry.layers,
        "hidden_units": geometry.hidden,
        "head_num": geometry.heads,
        "kv_head_num": geometry.stored_kv_heads,
        "size_per_head": geometry.head_dim,
        "vocab_size": geometry.vocabulary,
        "embedding_size": geometry.vocabulary,
        "norm_eps": config.number("rms_norm_eps", usual_norm_eps),
        "session_len": context,
        "attn_bias": int(geometry.attention_bias),
        **_mlp_settings(geometry),
        **_UNUSED_FEATURES,
    }
    attention = {
        "rotary_embedding": geometry.head_dim,
        "max_position_embeddings": context,
        "softmax_scale": 0.0,
        "cache_block_seq_len": 64,
        "use_logn_attn": 0,
        **_rope_settings(config),
    }
    return {"model_config": model, "attention_config": attention, "lora_config": dict(_NO_LORA)}


def _mlp_settings(geometry: Geometry) -> Json:
    if not geometry.experts:
        return {
            "inter_size": [geometry.padded_width] * geometry.layers,
            "expert_num": [],
            "expert_inter_size": 0,
            "experts_per_token": 0,
            "norm_topk_prob": False,
        }
    return {
        "inter_size": [0] * geometry.layers,
        "expert_num": [geometry.experts] * geometry.layers,
        "expert_inter_size": geometry.padded_width,
        "experts_per_token": _whole(geometry.config.number("num_experts_per_tok", 2), "num_experts_per_tok"),
        "norm_topk_prob": True,
    }


def _rope_settings(config: ModelConfig) -> Json:
    """Every rope key. Those of another kind of scaling than the model's keep lmdeploy's defaults."""
    rope = config.rope
    scaling = "" if rope["rope_type"] == "default" else rope["rope_type"]
    factor = number_in(rope, "factor", 0.0) if scaling else 0.0
    llama3 = rope if scaling == "llama3" else {}
    yarn = rope if scaling == "yarn" else {}
    # YaRN's own formula, or -1 for none.
    usual_attention_factor = 0.1 * math.log(factor) + 1 if yarn and factor > 0 else -1.0
    original_context = "original_max_position_embeddings"
    return {
        "rope_theta": number_in(rope, "rope_theta", 1e4),
        "rope_scaling_type": scaling,
        "rope_scaling_factor": factor,
        "use_dynamic_ntk": int(scaling == "dynamic"),
        "low_freq_factor": number_in(llama3, "low_freq_factor", 1.0),
        "high_freq_factor": number_in(llama3, "high_freq_factor", 1.0),
        original_context: _whole(number_in(llama3, original_context, 0), original_context),
        "attention_factor": number_in(yarn, "attention_factor", usual_attention_factor),
        "beta_fast": number_in(yarn, "beta_fast", 32.0),
        "beta_slow": number_in(yarn, "beta_slow", 1.0),
    }


def _whole(value: float, key: str) -> int:
    """A setting of config.json that the engine reads as an integer."""
    if not math.isfinite(value):
        raise unreadable(CONFIG_INVALID, f"`{key}` is '{value}', not a number.", CONFIG, cause=key)
    return int(value)
