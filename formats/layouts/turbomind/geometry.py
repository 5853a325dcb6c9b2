"""A workspace's sizes and its config.yaml, from the model's config."""

import math
from dataclasses import dataclass
from typing import Any

from gptqkit.formats.architectures.table import FAMILIES, build_blueprint
from gptqkit.formats.config import ModelConfig, number_in
from gptqkit.formats.containers.json_file import Json, as_int
from gptqkit.formats.faults import CONFIG_INVALID, unreadable
from gptqkit.formats.fields import round_up
from gptqkit.formats.layouts.turbomind.codec import GROUP_SIZE

WEIGHTS = "triton_models/weights"
CONFIG_YAML = f"{WEIGHTS}/config.yaml"

_SUPPORTED = ("llama", "mistral", "qwen2", "mixtral")
_SKIPPED_BY_READER = {
    "qwen2_moe": "the shared expert and its gate",
    "qwen3": "q_norm and k_norm",
    "qwen3_moe": "q_norm and k_norm",
    "deepseek_v2": "the latent attention tensors",
    "deepseek_v3": "the latent attention tensors",
}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "original_max_position_embeddings"),
}


def architecture_refusal(config: ModelConfig) -> str | None:
    model_type = config.model_type
    if model_type in _SKIPPED_BY_READER:
        return (
            f"lmdeploy 0.7.3 never reads {_SKIPPED_BY_READER[model_type]} of a {model_type} workspace, so the model"
            " would answer garbage although its weights are right."
        )
    blueprint = build_blueprint(config) if model_type in _SUPPORTED else None
    if blueprint is None or blueprint.head is None:
        return f"A workspace can hold a complete Llama, Mistral, Qwen2 or Mixtral model, and this is {model_type!r}."
    return None


@dataclass(frozen=True)
class Geometry:
    config: ModelConfig
    tp: int
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    width: int  # of the MLP or of one expert, before padding
    experts: int

    @classmethod
    def of(cls, config: ModelConfig, tp: int) -> "Geometry":
        """For a config that `architecture_refusal` lets through."""
        settings = dict(config.effective)
        if config.model_type != "mixtral":
            settings["num_local_experts"] = 0
        keys = ["num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"]
        keys += ["vocab_size", "intermediate_size", "num_local_experts"]
        return cls(config, tp, *(int(settings[key]) for key in keys))

    @property
    def attention_bias(self) -> bool:
        return bool(self.config.model_type == "qwen2")

    @property
    def stored_kv_heads(self) -> int:
        return max(self.kv_heads, self.tp)

    @property
    def padded_width(self) -> int:
        return round_up(self.width, GROUP_SIZE * self.tp)

    @property
    def padded_vocabulary(self) -> int:
        return round_up(self.vocabulary, self.tp)

    @property
    def rank_qkv(self) -> int:
        return (self.heads + 2 * self.stored_kv_heads) * self.head_dim // self.tp

    def mlps(self, layer: int) -> list[tuple[str, tuple[str, str, str]]]:
        """Each MLP's place in the workspace, with its gate, up and down modules."""
        source = f"model.layers.{layer}"
        if not self.experts:
            return [(f"layers.{layer}.feed_forward", _under(f"{source}.mlp", "gate_proj", "up_proj", "down_proj"))]
        return [
            (f"layers.{layer}.moe_ffn.experts.{n}", _under(f"{source}.block_sparse_moe.experts.{n}", "w1", "w3", "w2"))
            for n in range(self.experts)
        ]

    def refusals(self) -> list[str]:
        tp, settings, rope = self.tp, self.config.effective, self.config.rope
        known = _ROPE_KEYS.get(str(rope["rope_type"]))
        unknown = sorted(rope.keys() - {"rope_theta", "rope_type", "partial_rotary_factor", *(known or ())})
        checks = {
            f"--tp {tp} is not a power of two": tp & (tp - 1) == 0,
            f"the head size is {self.head_dim}, not 64 or 128": self.head_dim in (64, 128),
            f"{self.heads} attention heads do not divide among {tp} ranks": self.heads % tp == 0,
            f"{self.kv_heads} kv heads can be neither divided nor repeated among {tp} ranks": self.kv_heads > 0
            and (self.kv_heads % tp == 0 or tp % self.kv_heads == 0),
            f"the hidden size {self.hidden} is not a multiple of 128 and of {tp}": self.hidden % math.lcm(128, tp) == 0,
            f"o_proj's {self.heads * self.head_dim} inputs do not make whole groups of 128 on {tp} rank(s)": (
                self.heads * self.head_dim % (128 * tp) == 0
            ),
            f"it has {self.experts} experts, and the engine takes 160": self.experts <= 160,
            "it routes a token to over 8 experts": (as_int(settings.get("num_experts_per_tok")) or 0) <= 8,
            "its activation is not SiLU": settings.get("hidden_act", "silu") in ("silu", "swish"),
            "it rotates only part of each head": settings["partial_rotary_factor"] == 1,
            f"config.yaml cannot express the rope scaling {rope['rope_type']!r} {unknown}": known is not None
            and not unknown,
        }
        return [reason for reason, holds in checks.items() if not holds]

    def config_yaml(self, name: str, symmetric: bool) -> Json:
        context = self._number("max_position_embeddings", 0, int)
        family = FAMILIES[self.config.model_type].class_prefix
        model = {
            "model_name": name,
            "chat_template": "base",
            "model_arch": f"{family}ForCausalLM",
            "model_format": "gptq" if symmetric else "awq",
            "weight_type": "int4",
            "group_size": GROUP_SIZE,
            "tp": self.tp,
            "num_layer": self.layers,
            "hidden_units": self.hidden,
            "head_num": self.heads,
            "kv_head_num": self.stored_kv_heads,
            "size_per_head": self.head_dim,
            "vocab_size": self.vocabulary,
            "embedding_size": self.vocabulary,
            "norm_eps": self._number("rms_norm_eps", 1e-5 if self.experts else 1e-6, float),
            "session_len": context,
            "attn_bias": int(self.attention_bias),
            "inter_size": [0 if self.experts else self.padded_width] * self.layers,
            "expert_num": [self.experts] * self.layers if self.experts else [],
            "expert_inter_size": self.padded_width if self.experts else 0,
            "experts_per_token": self._number("num_experts_per_tok", 2, int) if self.experts else 0,
            "norm_topk_prob": bool(self.experts),
            "moe_shared_gate": False,
            "qk_norm": False,
            "routed_scale": 1.0,
            "topk_method": "greedy",
            **dict.fromkeys(("topk_group", "moe_group_num", "tune_layer_num"), 1),
            **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_rope_dim", "v_head_dim"), 0),
        }
        lora: Json = {"lora_r": 0, "lora_max_wo_r": 0, "lora_scale": 0.0}
        lora |= dict.fromkeys(("lora_policy", "lora_rank_pattern", "lora_scale_pattern"), "")
        return {"model_config": model, "attention_config": self._attention(context), "lora_config": lora}

    def _attention(self, context: int) -> Json:
        rope = self.config.rope
        kind = "" if rope["rope_type"] == "default" else rope["rope_type"]
        factor = self._number("factor", 0.0, float, rope) if kind else 0.0
        llama3, yarn = (rope if kind == name else {} for name in ("llama3", "yarn"))
        usual_yarn = 0.1 * math.log(factor) + 1 if yarn and factor > 0 else -1.0
        return {
            "rotary_embedding": self.head_dim,
            "rope_theta": self._number("rope_theta", 1e4, float, rope),
            "max_position_embeddings": context,
            "softmax_scale": 0.0,
            "cache_block_seq_len": 64,
            "use_logn_attn": 0,
            "rope_scaling_type": kind,
            "rope_scaling_factor": factor,
            "use_dynamic_ntk": int(kind == "dynamic"),
            "low_freq_factor": self._number("low_freq_factor", 1.0, float, llama3),
            "high_freq_factor": self._number("high_freq_factor", 1.0, float, llama3),
            "original_max_position_embeddings": self._number("original_max_position_embeddings", 0, int, llama3),
            "attention_factor": self._number("attention_factor", usual_yarn, float, yarn),
            "beta_fast": self._number("beta_fast", 32.0, float, yarn),
            "beta_slow": self._number("beta_slow", 1.0, float, yarn),
        }

    def _number(self, key: str, default: float, kind: type, holder: Json | None = None) -> Any:
        value = self.config.number(key, default) if holder is None else number_in(holder, key, default)
        try:
            return kind(value)
        except (TypeError, ValueError, OverflowError):
            raise unreadable(CONFIG_INVALID, f"`{key}` is {str(value)[:60]!r}, not a number.", "config.json") from None


def _under(block: str, gate: str, up: str, down: str) -> tuple[str, str, str]:
    return f"{block}.{gate}", f"{block}.{up}", f"{block}.{down}"
