"""The model's own settings. Every question about config.json is asked here, and nothing else reads its dict.

The quantization settings are apart, in quantization_config.py.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gptqkit.formats import limits
from gptqkit.formats.architectures import rope, settings
from gptqkit.formats.architectures.builder import UnstatedError
from gptqkit.formats.architectures.family import Family
from gptqkit.formats.architectures.loader_table import LoaderFacts, facts_of, part_type
from gptqkit.formats.architectures.registry import family_of
from gptqkit.formats.architectures.setting_types import MistypedSetting, mistyped_settings
from gptqkit.formats.containers.json_file import Json, as_bool, as_int, as_object
from gptqkit.formats.dtypes import FLOAT16, FLOATS, DType, name_of
from gptqkit.formats.faults import CONFIG_INVALID, LIMIT_EXCEEDED, CheckpointError, unreadable

CONFIG = "config.json"
_DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5's name, then transformers 4's
_DRAFT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")
_TEXT = "text_config"
_TIED = "tie_word_embeddings"
_SYNONYMS = {"num_experts": "num_local_experts", "n_routed_experts": "num_local_experts"}
# The usual key comes last, since it has a default.
_KV_HEAD_KEYS = ("num_kv_heads", "n_head_kv", "num_key_value_heads")
_DECODER_PARTS = ("text_config", "llm_config", "language_config", "thinker_config")
_SHOWN_CHARACTERS = 60


@dataclass(frozen=True)
class ModelConfig:
    """config.json without its quantization settings. It never changes: the `with_` methods return another."""

    _stated: Json = field(default_factory=dict)
    # A nested config's model_type, which it need not state itself.
    _part_type: str = ""

    # What the model is

    @property
    def is_empty(self) -> bool:
        return not self._stated

    @cached_property
    def model_type(self) -> str:
        return self._part_type or str(self._stated.get("model_type", ""))

    @cached_property
    def family(self) -> Family:
        return family_of(self.model_type, self.architecture)

    @cached_property
    def decoder_family(self) -> Family:
        """The family of the text decoder, which is this one's own unless it is a wrapper."""
        if self.text is not self:
            return self.text.family
        return family_of(self.family.decoder) if self.family.decoder else self.family

    @property
    def architecture(self) -> str | None:
        """The model's class, by which engines choose their code."""
        return next(iter(self.architectures), None)

    @property
    def architectures(self) -> list[str]:
        """Every class that the config names. An engine takes the first that it has."""
        names = self._stated.get("architectures")
        return [str(name) for name in names] if isinstance(names, list) else []

    def remote_class(self, auto_class: str) -> str | None:
        """The `module.Class` that `auto_map` gives for the first auto class whose name begins so."""
        references = as_object(self._stated.get("auto_map"))
        return next((str(references[name]) for name in references if name.startswith(auto_class)), None)

    @property
    def has_remote_code(self) -> bool:
        return "auto_map" in self._stated

    @property
    def runs_another_class(self) -> bool:
        """Whether its remote code gives transformers a class of some other family than `architectures` names."""
        reference = as_object(self._stated.get("auto_map")).get("AutoModelForCausalLM")
        if reference is None:
            return False
        name = str(reference).rpartition(".")[2]
        return name != self.architecture and not name.lower().startswith(self.family.class_prefix.lower())

    @cached_property
    def text(self) -> "ModelConfig":
        """The text decoder's config: the nested one of a multimodal model, or else this one."""
        return self.part(_TEXT) if as_object(self._stated.get(_TEXT)) else self

    def part(self, key: str) -> "ModelConfig":
        """A nested config, such as `vision_config`. It knows its own model_type and defaults, even if it is absent."""
        nested = as_object(self._stated.get(key))
        return ModelConfig(nested, part_type(self.model_type, key, nested))

    @cached_property
    def _facts(self) -> LoaderFacts:
        return settings.text_facts(self._stated, self.model_type)

    @cached_property
    def dtype(self) -> DType:
        """The float type that the config asks engines to compute in."""
        return self.stated_dtype or FLOAT16

    @property
    def stated_dtype(self) -> DType | None:
        """The float type that the config or its decoder's names, if any."""
        return FLOATS.get(self._dtype_name or self.text._dtype_name)

    @property
    def _dtype_name(self) -> str:
        return str(self._stated.get("dtype") or self._stated.get("torch_dtype") or "")

    # Common sizes. Each is None where the config does not say.

    @property
    def layers(self) -> int | None:
        """How many layers the decoder has."""
        return self.stated_size("num_hidden_layers")

    @property
    def draft_layers(self) -> int:
        """How many multi-token prediction layers follow the decoder's own."""
        counts = (as_int(level._stated.get(key)) for level in (self.text, self) for key in _DRAFT_KEYS)
        return next((count for count in counts if count), 0)

    @property
    def heads(self) -> int | None:
        return as_int(self.effective.get("num_attention_heads", self.effective.get("n_head")))

    @property
    def kv_heads(self) -> int | None:
        """How many heads the keys and values have, under whichever setting the family gives it."""
        settings = self.effective
        # Falcon's newer layers pass over `multi_query`.
        if as_bool(settings.get("multi_query")) and not as_bool(settings.get("new_decoder_architecture")):
            return as_int(settings.get("n_head_kv")) or 1
        if as_bool(settings.get("multi_query_attention")):
            return as_int(settings.get("multi_query_group_num"))
        counts = (as_int(settings.get(key)) for key in _KV_HEAD_KEYS)
        return next((count for count in counts if count), self.heads)

    @property
    def has_experts(self) -> bool:
        """Whether this level counts any experts, under whatever name."""
        return any("experts" in key and as_int(value) for key, value in _every_setting(self.effective))

    @property
    def ties_embeddings(self) -> bool:
        """Whether the head is the embedding. A wrapper may say so at either level; what is stated beats a default."""
        if self.states(_TIED) and self.text.default(_TIED):
            # transformers 5 saves the decoder's default beside the wrapper's own setting, and acts on the wrapper's.
            return self.switch(_TIED)
        levels = (self, self.text)
        stated = [level for level in levels if level.states(_TIED)]
        return any(level.switch(_TIED) for level in stated or levels)

    @property
    def boundary_token_ids(self) -> set[int]:
        """The ids that begin and end every text."""
        ids = set()
        for level in (self, self.text):
            for key in ("bos_token_id", "eos_token_id"):
                stated = level._stated.get(key)
                ids |= {as_int(number) for number in (stated if isinstance(stated, list) else [stated])}
        return {number for number in ids if number is not None}

    @property
    def token_ids(self) -> Json:
        """The stated `bos_token_id`, `eos_token_id` and `pad_token_id`. A wrapper's own beat its decoder's."""
        ids: Json = {}
        for level in (self.text, self):
            ids |= {key: level._stated[key] for key in settings.TOKEN_IDS if level._stated.get(key) is not None}
        return ids

    def stated_size(self, key: str) -> int | None:
        """A size of the decoder, under any of its names. None if it is left to a default."""
        return as_int(self.text._stated_under_any_name(key.removeprefix(f"{_TEXT}.")))

    # Any setting, by its key and type

    def states(self, key: str) -> bool:
        """Whether the key is there, even as null."""
        return key in self._stated

    def default(self, key: str) -> Any:
        """What the family's loader takes for an absent setting. None if that is unknown, or follows from others."""
        if key in self.family.defaults:
            return self.family.defaults[key]
        for facts in (facts_of(self.model_type), self._facts):
            default = (facts.defaults | facts.rope_defaults).get(facts.aliases.get(key, key))
            if default is not None:
                return default
        return None

    def size(self, key: str, default: int | None = None, limit: int = limits.DIMENSION) -> int:
        """A count or a width. An absent one is the family's default, or else `default`.

        Without a `default`, it must be above zero.
        """
        stated = self._stated_under_any_name(key)
        default = self.family.defaults.get(key, default)
        if stated is None and default is None and not self.has_remote_code:
            stated = self.default(key)
        if stated is None and default is None:
            raise UnstatedError(key)
        value = default if stated is None else as_int(stated)
        if value is None or value < 0 or (value == 0 and default is None):
            raise _invalid(key, stated, "a size")
        if value > limit:
            raise unreadable(LIMIT_EXCEEDED, f"`{key}` is {value:,}; the limit is {limit:,}.", CONFIG, cause=key)
        return value

    def _stated_under_any_name(self, key: str) -> Any:
        if key in self._stated:
            return self._stated[key]
        return next((self._stated[name] for name in self._stated_spellings(key)), None)

    def _stated_spellings(self, key: str) -> list[str]:
        """The names under which this level states a setting."""
        aliases = self._facts.aliases
        spellings = [key, aliases.get(key), _SYNONYMS.get(key), *(alias for alias in aliases if aliases[alias] == key)]
        return [name for name in spellings if name and name in self._stated]

    def size_or_none(self, key: str) -> int | None:
        """The size of a part that null or 0 turns off."""
        if key not in self._stated:
            raise UnstatedError(key)
        return self.size(key, 0) or None

    def switch(self, key: str) -> bool:
        """A setting that is on or off. null is off, and so is an absent one unless the family's default is on."""
        return bool(as_bool(self._stated[key] if key in self._stated else self.default(key)))

    def number(self, key: str, default: float) -> float:
        return number_in(self._stated, key, default)

    def layer_numbers(self, key: str) -> list[Any]:
        """A setting that lists layers, or an empty list."""
        stated = self._stated.get(key)
        return stated if isinstance(stated, list) else []

    @cached_property
    def effective(self) -> Json:
        """This level's settings, with the family's defaults filled in and nulls left out. Do not change the result."""
        return settings.effective_settings(self._stated, self.model_type)

    def as_written(self) -> Json:
        """The stated settings that may bear on the model's function, with nested configs still nested."""
        config = self
        for setting in self.mistyped_settings:
            if setting.is_null_switch:
                config = config.with_setting(setting.key, False)
        return settings.as_written(config._stated, self.model_type)

    @cached_property
    def mistyped_settings(self) -> list[MistypedSetting]:
        """The settings, at any depth, whose JSON type is not the one that the family's loader takes."""
        return list(mistyped_settings(self._stated, self.model_type))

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
        """`rope_theta`, `rope_type` and the scaling values, or one such set for each layer type."""
        return rope.rope_of(self._stated, self._facts)

    @property
    def needs_rope_parameters(self) -> bool:
        """Whether a reader of the old rope keys alone would get another rotation, here or in a nested decoder."""
        if any(part.needs_rope_parameters for part in self._decoder_parts().values()):
            return True
        return self.states("rope_parameters") and rope.needs_rope_parameters(self._stated, self._facts)

    def with_legacy_rope(self) -> "ModelConfig":
        """Add the keys that engines from before transformers 5 read. Returns this config if it needs none."""
        added = rope.legacy_keys(self._stated, self._facts)
        for key, part in self._decoder_parts().items():
            changed = part.with_legacy_rope()
            if changed is not part:
                added[key] = changed.to_json()
        if not added:
            return self
        if "dtype" in self._stated:
            added["torch_dtype"] = self._stated["dtype"]
        return replace(self, _stated=self._stated | added)

    def _decoder_parts(self) -> dict[str, "ModelConfig"]:
        """The nested configs whose rotation the old keys govern. Before `rope_parameters`, a tower's was fixed."""
        return {key: self.part(key) for key in _DECODER_PARTS if as_object(self._stated.get(key))}

    # Changing and writing

    def with_setting(self, key: str, value: Any) -> "ModelConfig":
        """Change one setting. The key of a nested one has dots, as in `text_config.intermediate_size`."""
        holder, dot, inner = key.partition(".")
        if dot:
            return self.with_setting(holder, self.part(holder).with_setting(inner, value).to_json())
        return replace(self, _stated=self._stated | {key: value})

    def with_size(self, key: str, size: int) -> "ModelConfig":
        """Change a size of the decoder, wherever it is stated. One that was left to its default is added."""
        key = key.removeprefix(f"{_TEXT}.")
        old = self.stated_size(key)
        spellings = self.text._stated_spellings(key)
        if self.text is self:
            repeats = [name for name in spellings if as_int(self._stated[name]) == old]
            return replace(self, _stated=self._stated | dict.fromkeys(repeats or [key], size))
        # transformers 4.52 to 4.57 saved some decoders' settings a second time, flat. Older engines read those.
        old = old or as_int(self.text.default(key))
        repeats = [name for name in (key, *spellings) if old and as_int(self._stated.get(name)) == old]
        changed = {_TEXT: self.text.with_size(key, size).to_json()} | dict.fromkeys(repeats, size)
        return replace(self, _stated=self._stated | changed)

    def with_dtype(self, dtype: DType) -> "ModelConfig":
        """Name another float type, here and in each nested config that names one, under the keys already in use."""
        if self.is_empty:
            return self
        stated = _with_dtype_name(self._stated, name_of(dtype))
        keys = [key for key in _DTYPE_KEYS if self.states(key) or self.text.states(key)] or ["dtype"]
        return replace(self, _stated=stated | dict.fromkeys(keys, name_of(dtype)))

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


def _with_dtype_name(stated: Json, name: str) -> Json:
    """The settings with every float type that they or their nested configs state replaced."""
    changed = dict(stated)
    for key, value in stated.items():
        if key in _DTYPE_KEYS and value:
            changed[key] = name
        elif settings.is_part(key, value, LoaderFacts()):
            changed[key] = _with_dtype_name(value, name)
    return changed


def _every_setting(holder: Json) -> Iterator[tuple[str, Any]]:
    for key, value in holder.items():
        if isinstance(value, dict):
            yield from _every_setting(value)
        else:
            yield key, value
