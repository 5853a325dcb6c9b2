"""How far back a decoder's layers look: the model's longest context, and its sliding windows."""

import math

from gptqkit.formats.architectures.rope import is_by_layer_type
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.containers.json_file import as_int

_CONTEXT_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_sequence_length", "max_seq_length", "seq_len"),
)
# With any other kind of rotary scaling, the config states the context as it is after scaling.
_STRETCHING_ROPES = ("linear", "dynamic")
_STATED_STRETCHED = ("gemma3_text",)
# Where the config does not list the layers' types: one layer in so many sees the whole context.
_FULL_EVERY = {"gemma2": 2, "gpt_oss": 2, "cohere2": 4, "olmo3": 4, "gemma3_text": 6, "gemma4_text": 6}
_ALL_SLIDING = ("mistral", "ministral", "ministral3", "mixtral", "phi3", "starcoder2")


def size_in(config: ModelConfig, key: str) -> int | None:
    """A setting or its default, if that is a whole number above zero."""
    size = as_int(config.effective.get(key))
    return size if size and size > 0 else None


def model_context(config: ModelConfig) -> int | None:
    """The longest context that the model is made for, as vLLM reads it. None if the config does not say."""
    stated = [size for key in _CONTEXT_KEYS if (size := size_in(config, key))]
    context = size_in(config, "model_max_length") or min(stated, default=None)
    context = context or as_int(config.default("max_position_embeddings"))
    return int(context * _stretch(config)) if context else None


def _stretch(config: ModelConfig) -> float:
    """The factor by which rotary scaling lengthens the stated context."""
    rope = config.rope
    if is_by_layer_type(rope) or config.model_type in _STATED_STRETCHED or rope["rope_type"] not in _STRETCHING_ROPES:
        return 1
    factor = rope.get("factor")
    return factor if isinstance(factor, int | float) and 1 <= factor < math.inf else 1


def sliding_layers(config: ModelConfig, depth: int) -> tuple[int | None, set[int]]:
    """The sliding window, and the numbers of the layers that are known to have it."""
    window = size_in(config, "sliding_window")
    if window is None:
        return None, set()
    if kinds := config.layer_numbers("layer_types"):
        return window, {number for number, kind in enumerate(kinds) if kind == "sliding_attention"}
    if config.model_type in _FULL_EVERY:
        period = size_in(config, "sliding_window_pattern") or _FULL_EVERY[config.model_type]
        return window, {number for number in range(depth) if (number + 1) % period}
    return window, set(range(depth if config.model_type in _ALL_SLIDING else 0))
