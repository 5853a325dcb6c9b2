"""adapter_config.json, as PEFT 0.22 reads it."""

import math
from collections.abc import Callable
from typing import Any

from gptqkit.formats.adapters.files import ADAPTER_CONFIG
from gptqkit.formats.adapters.rules import ADAPTER_INVALID
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.faults import CheckpointError, unreadable
from gptqkit.formats.patterns import Patterns

_DEFAULT_RANK = 8
_DEFAULT_ALPHA = 8
_SHOWN_CHARACTERS = 40

_UNDERSTOOD = frozenset(
    {
        *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
        # The tensors show what these chose.
        *("target_modules", "exclude_modules", "target_parameters", "layers_to_transform", "layers_pattern"),
        *("modules_to_save", "bias", "lora_bias", "fan_in_fan_out", "ensure_weight_tying"),
        # These say when the adapter applies, or how it was trained and saved.
        *(
            "alora_invocation_tokens",
            "lora_dropout",
            "eva_config",
            "lora_ga_config",
            "megatron_core",
            "megatron_config",
        ),
        *("qalora_group_size", "runtime_config", "inference_mode", "task_type", "auto_mapping"),
        *("base_model_name_or_path", "revision", "peft_version", "transformers_version", "unsloth_fixed"),
    }
)
# Other ways to start, such as PiSSA and LoftQ, change the base model's weights too.
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "lora_ga")
# Under these, tensors with LoRA's names have other shapes, or belong to layers that the model lacks.
_OTHER_GEOMETRY = ("use_qalora", "use_bdlora", "layer_replication")


class AdapterSettings:
    """An adapter's config. Raises CheckpointError if a rank or an alpha is no number that it could be."""

    def __init__(self, stated: Json) -> None:
        self.stated = stated
        self.rank = _ByModule(stated, "r", "rank_pattern", _DEFAULT_RANK, _is_rank)
        self.alpha = _ByModule(stated, "lora_alpha", "alpha_pattern", _DEFAULT_ALPHA, _is_alpha)

    @property
    def kind(self) -> str:
        """PEFT's name for the method, such as LORA or IA3."""
        return str(self.stated.get("peft_type") or "LORA").upper()[:_SHOWN_CHARACTERS]

    @property
    def is_plain_lora(self) -> bool:
        """Whether its tensors mean what their names usually do."""
        return self.kind == "LORA" and not any(self.stated.get(key) for key in _OTHER_GEOMETRY)

    @property
    def base_model(self) -> str:
        """The path or Hub id of the model that it was trained on, or nothing."""
        return str(self.stated.get("base_model_name_or_path") or "")

    @property
    def unknown_keys(self) -> list[str]:
        """The settings that are in use, and whose effect gptqkit does not follow."""
        harmless = set(_UNDERSTOOD)
        if self.stated.get("init_lora_weights") in _STARTS_THAT_KEEP_THE_BASE:
            harmless.add("init_lora_weights")
        return [key for key, value in self.stated.items() if value and key not in harmless]

    def scale(self, module: str) -> float:
        """The factor on the product of a module's two matrices."""
        rank = self.rank.of(module)
        return self.alpha.of(module) / (math.sqrt(rank) if self.stated.get("use_rslora") else rank)


class _ByModule:
    """A setting that a second key overrides for the modules that its patterns match."""

    def __init__(
        self, stated: Json, key: str, patterns_key: str, default: int, is_valid: Callable[[Any], bool]
    ) -> None:
        self.usual: float = stated.get(key, default)
        if not is_valid(self.usual):
            raise _invalid(key, self.usual)
        overrides = stated.get(patterns_key) or {}
        if not isinstance(overrides, dict) or not all(map(is_valid, overrides.values())):
            raise _invalid(patterns_key, overrides)
        self._values: list[float] = list(overrides.values())
        self._patterns = Patterns([rf"(.*\.)?({pattern})$" for pattern in overrides], ADAPTER_CONFIG)

    @property
    def largest(self) -> float:
        return max([self.usual, *self._values])

    def of(self, module: str) -> float:
        """The value of the first pattern that matches, or else the usual one."""
        matches = self._patterns.matching(module)
        return self._values[matches[0]] if matches else self.usual


def _is_rank(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**31


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63


def _invalid(key: str, value: object) -> CheckpointError:
    message = f"`{key}` is {repr(value)[:_SHOWN_CHARACTERS]}, which no adapter can have."
    return unreadable(ADAPTER_INVALID, message, ADAPTER_CONFIG, cause=f"invalid {key}")
