"""Which models a workspace can hold, and the sizes that it gives them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gptqkit.formats.architectures.table import build_blueprint
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.containers.json_file import as_int
from gptqkit.formats.fields import round_up
from gptqkit.formats.layouts.turbomind.codec import GROUP_SIZE

WEIGHTS = "triton_models/weights"
CONFIG_YAML = f"{WEIGHTS}/config.yaml"

_HEAD_SIZES = (64, 128)
_MAX_EXPERTS = 160
_MAX_EXPERTS_PER_TOKEN = 8


class _Support(NamedTuple):
    """What lmdeploy 0.7.3 reads for a family, beyond Llama's tensors."""

    attention_bias: bool = False
    experts: bool = False


_SUPPORTED = {
    "llama": _Support(),
    "mistral": _Support(),
    "qwen2": _Support(attention_bias=True),
    "mixtral": _Support(experts=True),
}
# Its converter writes these families, but its reader passes over some of their files.
_SKIPPED_BY_READER = {
    "qwen2_moe": "the shared expert and its gate",
    "qwen3": "q_norm and k_norm",
    "qwen3_moe": "q_norm and k_norm",
    "deepseek_v2": "the latent attention tensors",
    "deepseek_v3": "the latent attention tensors",
}
# The kinds of rope scaling that config.yaml can express, each with its own keys.
_COMMON_ROPE_KEYS = ("rope_theta", "rope_type", "partial_rotary_factor")
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "original_max_position_embeddings"),
}


class Obstacle(NamedTuple):
    """Why the engine cannot run a model: a few stable words, and the text for people."""

    cause: str
    text: str


def architecture_obstacle(config: ModelConfig) -> Obstacle | None:
    """What keeps a workspace from holding any model of this family."""
    model_type = config.model_type
    if model_type in _SKIPPED_BY_READER:
        text = (
            f"lmdeploy 0.7.3 never reads {_SKIPPED_BY_READER[model_type]} of a {model_type} workspace, so the model"
            " would answer garbage although its weights are right."
        )
        return Obstacle("tensors skipped by the engine", text)
    if model_type in _SUPPORTED:
        blueprint = build_blueprint(config)
        if blueprint is not None and blueprint.head is not None:
            return None
    text = f"A workspace can hold a complete Llama, Mistral, Qwen2 or Mixtral model, and this is {model_type!r}."
    return Obstacle("family", text)


class Mlp(NamedTuple):
    """An MLP or an expert: the stem of its files in the workspace, and its modules in the model."""

    stem: str
    gate: str
    up: str
    down: str


@dataclass(frozen=True)
class Geometry:
    """A model's sizes, and those that follow from splitting it among `tp` ranks."""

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
    attention_bias: bool

    @classmethod
    def of(cls, config: ModelConfig, tp: int) -> "Geometry":
        """The geometry of a config that has no `architecture_obstacle`."""
        support = _SUPPORTED[config.model_type]
        hidden = config.size("hidden_size")
        heads = config.size("num_attention_heads")
        return cls(
            config,
            tp,
            layers=config.size("num_hidden_layers"),
            hidden=hidden,
            heads=heads,
            kv_heads=config.kv_heads or heads,
            head_dim=as_int(config.effective.get("head_dim")) or hidden // heads,
            vocabulary=config.size("vocab_size"),
            width=config.size("intermediate_size"),
            experts=config.size("num_local_experts") if support.experts else 0,
            attention_bias=support.attention_bias,
        )

    @property
    def stored_kv_heads(self) -> int:
        """The kv heads, repeated until every rank has one."""
        return max(self.kv_heads, self.tp)

    @property
    def kv_copies(self) -> int:
        return self.stored_kv_heads // self.kv_heads

    @property
    def query_width(self) -> int:
        """q_proj's outputs, and o_proj's inputs."""
        return self.heads * self.head_dim

    @property
    def padded_width(self) -> int:
        """The MLP's width, padded until every rank has whole groups."""
        return round_up(self.width, GROUP_SIZE * self.tp)

    @property
    def padded_vocabulary(self) -> int:
        return round_up(self.vocabulary, self.tp)

    @property
    def rank_qkv(self) -> int:
        """The outputs of one rank's fused q, k and v."""
        return (self.heads + 2 * self.stored_kv_heads) * self.head_dim // self.tp

    def mlps(self, layer: int) -> list[Mlp]:
        """A layer's one MLP, or its experts."""
        if not self.experts:
            block = f"model.layers.{layer}.mlp"
            return [Mlp(f"layers.{layer}.feed_forward", f"{block}.gate_proj", f"{block}.up_proj", f"{block}.down_proj")]
        experts = []
        for number in range(self.experts):
            block = f"model.layers.{layer}.block_sparse_moe.experts.{number}"
            experts.append(Mlp(f"layers.{layer}.moe_ffn.experts.{number}", f"{block}.w1", f"{block}.w3", f"{block}.w2"))
        return experts

    def obstacles(self) -> list[Obstacle]:
        """Every reason why the engine cannot run this model on so many ranks."""
        return [*self._size_obstacles(), *self._function_obstacles()]

    def _size_obstacles(self) -> list[Obstacle]:
        tp = self.tp
        found = []
        if tp.bit_count() != 1:
            found.append(Obstacle("tp", f"--tp {tp} is not a power of two"))
        if self.head_dim not in _HEAD_SIZES:
            found.append(Obstacle("head size", f"the head size is {self.head_dim}, not 64 or 128"))
        if self.heads % tp:
            found.append(Obstacle("heads", f"{self.heads} attention heads do not divide among {tp} ranks"))
        if self.kv_heads <= 0 or (self.kv_heads % tp and tp % self.kv_heads):
            text = f"{self.kv_heads} key-value heads can be neither divided nor repeated among {tp} ranks"
            found.append(Obstacle("kv heads", text))
        if self.hidden % math.lcm(GROUP_SIZE, tp):
            text = f"the hidden size {self.hidden} is not a multiple of {GROUP_SIZE} and of {tp}"
            found.append(Obstacle("hidden size", text))
        if self.query_width % (GROUP_SIZE * tp):
            text = f"o_proj's {self.query_width} inputs do not make whole groups of {GROUP_SIZE} at TP {tp}"
            found.append(Obstacle("o_proj's inputs", text))
        if self.experts > _MAX_EXPERTS:
            text = f"the model has {self.experts} experts, and TurboMind takes at most {_MAX_EXPERTS}"
            found.append(Obstacle("experts", text))
        return found

    def _function_obstacles(self) -> list[Obstacle]:
        settings = self.config.effective
        found = []
        if (as_int(settings.get("num_experts_per_tok")) or 0) > _MAX_EXPERTS_PER_TOKEN:
            text = f"the model routes a token to over {_MAX_EXPERTS_PER_TOKEN} experts"
            found.append(Obstacle("experts per token", text))
        if settings.get("hidden_act", "silu") not in ("silu", "swish"):
            found.append(Obstacle("activation", "the model's activation is not SiLU"))
        if settings.get("partial_rotary_factor", 1) != 1:
            found.append(Obstacle("partial rotation", "the model rotates only part of each head"))
        rope = self.config.rope
        own_keys = _ROPE_KEYS.get(str(rope["rope_type"]))
        unknown_keys = sorted(rope.keys() - {*_COMMON_ROPE_KEYS, *(own_keys or ())})
        if own_keys is None or unknown_keys:
            text = f"config.yaml cannot express the rope scaling {rope['rope_type']!r} {unknown_keys}"
            found.append(Obstacle("rope scaling", text))
        return found
