"""What one rank caches for a sequence: keys and values for each token, and the fixed state of recurrent layers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.registry import FAMILIES
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.dtypes import FLOATS, Shape
from gptqkit.formats.fields import divide_up
from gptqkit.validators.engines.memory.attention_span import size_in, sliding_layers
from gptqkit.validators.engines.memory.habits import habits_of
from gptqkit.validators.engines.memory.inventory import inventory_of
from gptqkit.validators.engines.profile import Profile

# Families without a blueprint of their own, whose layers cache just what their tensors show.
_ALSO_KNOWN = (
    *("afmoe", "apertus", "arcee", "bloom", "cohere2_moe", "ernie4_5", "ernie4_5_moe", "exaone4", "exaone_moe"),
    *("falcon_h1", "glm4v_moe_text", "glm4v_text", "gptj", "granitemoe", "granitemoehybrid", "hunyuan_v1_dense"),
    *("hunyuan_v1_moe", "lfm2", "lfm2_moe", "minimax_m2", "nemotron", "olmo", "olmoe", "seed_oss", "stablelm"),
)
_DECODER_KEYS = ("llm_config", "language_config")  # where remote wrappers keep what others call `text_config`
_FUSED_QKV = ("qkv_proj", "query_key_value", "c_attn", "wqkv", "W_pack")
_STATE_SIZE_KEYS = ("linear_key_head_dim", "mamba_d_state")

Layer = Mapping[str, Shape]


class UnknownCacheError(Exception):
    """The size of the cache cannot be told. The message says why."""


@dataclass(frozen=True)
class Cache:
    """One rank's cache. `windowed_per_token` is the part of `per_token` in the layers that see only `window` tokens."""

    per_token: int
    windowed_per_token: int
    window: int | None
    state: int

    def longest_context(self, room: int, kept: int | None) -> float:
        """The most tokens of one sequence that fit in `room` bytes, where sliding layers keep at most `kept`."""
        room -= self.state
        if room < 0:
            return 0
        if kept is None or room < kept * self.per_token:
            return room // self.per_token if self.per_token else math.inf
        growing = self.per_token - self.windowed_per_token
        return (room - kept * self.windowed_per_token) // growing if growing else math.inf


def decoder_config(config: ModelConfig) -> ModelConfig:
    """The text decoder's config, also where a wrapper keeps it under an unusual key."""
    return next((config.part(key) for key in _DECODER_KEYS if not config.part(key).is_empty), config.text)


def cache_of(profile: Profile) -> Cache:
    """The cache on one of the target's ranks, in the served float type. Raises UnknownCacheError."""
    config = decoder_config(profile.model.config)
    family = config.decoder_family
    layers = inventory_of(profile.summary).layers
    is_listed = family.model_type in FAMILIES and family.build is not None
    if not is_listed and config.model_type not in _ALSO_KNOWN:
        raise UnknownCacheError(f"gptqkit does not know what the layers of `{config.model_type}` cache")
    if not layers or len(layers) != (config.layers or len(layers)):
        raise UnknownCacheError("the stored layers are not those that the config calls for")

    # The last layers of some models read the keys and values of earlier ones.
    caching = max(len(layers) - (size_in(config, "num_kv_shared_layers") or 0), 0)
    token_bytes = [_token_values(profile, config, layer) * profile.float_type.itemsize for layer in layers[:caching]]
    states = [_state_bytes(profile, config, layer) for layer in layers[:caching]]
    if not all(tokens or state for tokens, state in zip(token_bytes, states, strict=True)):
        raise UnknownCacheError("a layer has no kind of attention that gptqkit knows")
    window, sliding = sliding_layers(config, len(layers))
    windowed = sum(size for number, size in enumerate(token_bytes) if number in sliding)
    return Cache(sum(token_bytes), windowed, window if windowed else None, sum(states))


def _shape_of(layer: Layer, *leaves: str) -> Shape | None:
    """The shape of the layer's first matrix that has one of these names."""
    return next((shape for name, shape in layer.items() if roles.leaf(name) in leaves and len(shape) > 1), None)


def _token_values(profile: Profile, config: ModelConfig, layer: Layer) -> int:
    """How many numbers the layer caches for each token on one rank."""
    if latent := _shape_of(layer, "kv_a_proj_with_mqa"):
        if not habits_of(profile.target).caches_latents:
            raise UnknownCacheError(f"gptqkit does not know how {profile.target} caches latent attention")
        return latent[0]  # every rank has all of it
    keys = _shape_of(layer, "k_proj")
    fused = _shape_of(layer, *_FUSED_QKV)
    if not keys and not fused:
        return 0
    heads = config.heads or 0
    kv_heads = config.kv_heads or 0
    if heads <= 0 or kv_heads <= 0:
        raise UnknownCacheError("the config does not count the attention heads")
    if keys:
        head_size = _head_size(config, layer, heads) or keys[0] // kv_heads
        kv_heads = keys[0] // max(head_size, 1)
    else:
        # GPT-2 stores its matrices the other way round, and q, k and v together are wider than their input.
        head_size = max(fused or ()) // (heads + 2 * kv_heads)
    return 2 * divide_up(kv_heads, profile.target.tp) * head_size


def _head_size(config: ModelConfig, layer: Layer, heads: int) -> int | None:
    """The size of this layer's heads, in the family whose layers differ in it."""
    queries = _shape_of(layer, "q_proj")
    return queries[0] // heads if queries and config.model_type == "gemma4_text" else None


def _state_bytes(profile: Profile, config: ModelConfig, layer: Layer) -> int:
    """The state of linear attention, Mamba or a short convolution: its last inputs, and its recurrent matrices."""
    name = next((name for name in layer if roles.leaf(name) in ("conv1d", "conv") and len(layer[name]) == 3), None)
    if name is None:
        return 0
    channels, _, taps = layer[name]
    size = channels * (taps - 1) * profile.float_type.itemsize
    output = layer.get(roles.sibling(name, "out_proj"))
    if output and roles.sibling(name, "A_log") in layer:
        state_size = next(filter(None, (size_in(config, key) for key in _STATE_SIZE_KEYS)), None)
        if state_size is None:
            raise UnknownCacheError("the config does not give the size of the recurrent state")
        dtype = FLOATS.get(str(config.effective.get("mamba_ssm_dtype")), profile.float_type)
        size += output[-1] * state_size * dtype.itemsize
    return size // profile.target.tp
