"""The model's own settings. Every question about config.json is asked here, and nothing else reads its dict.

The quantization settings are apart, in quantization_config.py.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gptqkit.formats import limits
from gptqkit.formats.architectures import settings
from gptqkit.formats.architectures.family import Family
from gptqkit.formats.architectures.registry import family_of
from gptqkit.formats.containers.json_file import Json, as_bool, as_int, as_object
from gptqkit.formats.dtypes import FLOAT16, FLOATS, DType, name_of
from gptqkit.formats.faults import CONFIG_INVALID, LIMIT_EXCEEDED, CheckpointError, unreadable

CONFIG = "config.json"
_DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5's name, then transformers 4's
_SYNONYMS = {"num_experts": "num_local_experts", "n_routed_experts": "num_local_experts"}
_SHOWN_CHARACTERS = 60


class UnstatedError(LookupError):
    """The config leaves out a size that has no known default."""


@dataclass(frozen=True)
class ModelConfig:
    """config.json without its quantization settings. It never changes: the `with_` methods return another."""

    _stated: Json = field(default_factory=dict)

    # What the model is

    @property
    def is_empty(self) -> bool:
        return not self._stated

    @cached_property
    def model_type(self) -> str:
        return str(self._stated.get("model_type", ""))

    @cached_property
    def family(self) -> Family:
        return family_of(self.model_type)

    @property
    def architecture(self) -> str | None:
        """The model's class, by which engines choose their code."""
        names = self._stated.get("architectures")
        if isinstance(names, list) and names:
            return str(names[0])
        return None

    @property
    def has_remote_code(self) -> bool:
        return "auto_map" in self._stated

    @cached_property
    def text(self) -> "ModelConfig":
        """The text decoder's config: the nested one of a multimodal model, or else this one."""
        nested = as_object(self._stated.get("text_config"))
        return ModelConfig(nested) if nested else self

    @cached_property
    def dtype(self) -> DType:
        """The float type that the config asks engines to compute in."""
        named = self._stated.get("dtype") or self._stated.get("torch_dtype")
        return FLOATS.get(str(named), FLOAT16)

    # Common sizes. Each is None where the config does not say.

    @property
    def layers(self) -> int | None:
        return as_int(self._stated.get("num_hidden_layers"))

    @property
    def draft_layers(self) -> int:
        """How many multi-token prediction layers follow the decoder's own."""
        return as_int(self._stated.get("num_nextn_predict_layers") or self._stated.get("num_mtp_layers")) or 0

    @property
    def heads(self) -> int | None:
        return as_int(self.effective.get("num_attention_heads", self.effective.get("n_head")))

    @property
    def kv_heads(self) -> int | None:
        return as_int(self.effective.get("num_key_value_heads")) or self.heads

    @property
    def boundary_token_ids(self) -> set[int]:
        """The ids that begin and end every text."""
        ids = set()
        for key in ("bos_token_id", "eos_token_id"):
            stated = self._stated.get(key)
            ids |= {as_int(number) for number in (stated if isinstance(stated, list) else [stated])}
        return {number for number in ids if number is not None}

    # Any setting, by its key and type

    def states(self, key: str) -> bool:
        """Whether the key is there, even as null."""
        return key in self._stated

    def size(self, key: str, default: int | None = None, limit: int = limits.DIMENSION) -> int:
        """A count or a width. The family's default comes before `default`; with neither, it must be above zero."""
        stated = self._stated.get(key, self._stated.get(_SYNONYMS.get(key, key)))
        default = self.family.defaults.get(key, default)
        if stated is None and default is None:
            raise UnstatedError(key)
        value = default if stated is None else as_int(stated)
        if value is None or value < 0 or (value == 0 and default is None):
            raise _invalid(key, stated, "a size")
        if value > limit:
            raise unreadable(LIMIT_EXCEEDED, f"`{key}` is {value:,}; the limit is {limit:,}.", CONFIG, cause=key)
        return value

    def size_or_none(self, key: str) -> int | None:
        """The size of a part that null or 0 turns off."""
        if key not in self._stated:
            raise UnstatedError(key)
        return self.size(key, 0) or None

    def switch(self, key: str) -> bool:
        """A setting that is on or off. null is off, and so is an absent one unless the family's default is on."""
        return bool(as_bool(self._stated.get(key, self.family.defaults.get(key))))

    def number(self, key: str, default: float) -> float:
        return number_in(self._stated, key, default)

    def layer_numbers(self, key: str) -> list[Any]:
        """A setting that lists layers, or an empty list."""
        stated = self._stated.get(key)
        return stated if isinstance(stated, list) else []

    @cached_property
    def effective(self) -> Json:
        """The settings that define the model's function, in one spelling, with defaults filled in.

        Nested ones have flat keys, such as `text_config.rope_theta`. Do not change the result.
        """
        return settings.function_settings(self._stated)

    def exceeds_limits(self) -> bool:
        """Whether any count of layers or experts, at any depth, is beyond those of real models."""
        for key, value in _every_setting(self._stated):
            count = as_int(value) or 0
            if "layer" in key or key == "depth":
                if count > limits.LAYERS:
                    return True
            elif "experts" in key and count > limits.EXPERTS:
                return True
        return False

    # Rotary embeddings

    @property
    def rope(self) -> Json:
        """`rope_theta`, `rope_type` and the scaling values, from the old keys or from `rope_parameters`."""
        return settings.rope_of(self._stated)

    @property
    def needs_rope_parameters(self) -> bool:
        """Whether a reader of the old rope keys alone would get another rotation."""
        if "rope_parameters" not in self._stated:
            return False
        meant = self.rope
        meant.pop("partial_rotary_factor", None)
        read = settings.rope_of({key: value for key, value in self._stated.items() if key != "rope_parameters"})
        read["rope_theta"] = read["rope_theta"] or settings.USUAL_ROPE_THETA
        return meant != read

    def with_legacy_rope(self) -> "ModelConfig":
        """Add the keys that engines from before transformers 5 read. Returns this config if it needs none."""
        rope = self.rope
        by_layer_type = any(isinstance(value, dict) for value in rope.values())
        if "rope_parameters" not in self._stated or by_layer_type:
            return self
        legacy = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if rope.get(key) is not None}
        if rope["rope_type"] != "default":
            legacy["rope_scaling"] = rope
        if all(self._stated.get(key) == value for key, value in legacy.items()):
            return self
        if "dtype" in self._stated:
            legacy["torch_dtype"] = self._stated["dtype"]
        return ModelConfig(self._stated | legacy)

    # Changing and writing

    def with_setting(self, key: str, value: Any) -> "ModelConfig":
        return ModelConfig(self._stated | {key: value})

    def with_dtype(self, dtype: DType) -> "ModelConfig":
        """Name another float type, under the keys that the config already uses."""
        if self.is_empty:
            return self
        keys = [key for key in _DTYPE_KEYS if key in self._stated] or ["dtype"]
        return ModelConfig(self._stated | dict.fromkeys(keys, name_of(dtype)))

    def to_json(self, quantization: Json | None = None) -> Json:
        """The content of config.json, for writing it or for handing it to transformers."""
        if quantization:
            return self._stated | {"quantization_config": quantization}
        return dict(self._stated)


def number_in(holder: Json, key: str, default: float) -> float:
    """A setting that must be a number, from the config or from its `rope`."""
    stated = holder.get(key)
    try:
        return float(default if stated is None else stated)
    except (TypeError, ValueError, OverflowError):
        raise _invalid(key, stated, "a number") from None


def _invalid(key: str, stated: object, wanted: str) -> CheckpointError:
    message = f"`{key}` is {str(stated)[:_SHOWN_CHARACTERS]!r}, not {wanted}."
    return unreadable(CONFIG_INVALID, message, CONFIG, cause=key, data={"key": key})


def _every_setting(holder: Json) -> Iterator[tuple[str, Any]]:
    for key, value in holder.items():
        if isinstance(value, dict):
            yield from _every_setting(value)
        else:
            yield key, value
