"""What a config says of its layers and experts, in any of the spellings that models use."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gptqkit.formats.config import ModelConfig
from gptqkit.formats.containers.json_file import Json, as_int, as_object

_DECODER_PARTS = ("thinker_config", "text_config", "llm_config", "language_config", "decoder")
_DEPTH_KEYS = (
    *("num_decoder_layers", "decoder_layers", "num_hidden_layers", "num_layers", "n_layer", "n_layers"),
    *("num_transformer_layers", "layers", "depth", "num_blocks", "vt_num_hidden_layers"),
)
_ENCODER_DEPTH_KEYS = ("num_encoder_layers", "encoder_layers")
_LAYER_LISTS = ("layer_types", "layers_block_type", "hybrid_override_pattern", "block_configs")
_DRAFT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
_HIDDEN_KEYS = ("hidden_size", "n_embd", "n_embed", "d_model", "model_dim", "dim")
_EXPERT_KEYS = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts", "num_routed_experts")
# A model with such a setting runs its layers more than once, so it may store fewer than it counts.
_REUSES_LAYERS = re.compile(r"_cycles$|recurrent_layers|num_hidden_groups|layer_sharing|share_layers|layer_repeat")
# Some code builds a tower only up to the layer whose features it takes.
_CUTS_A_TOWER = re.compile(r"select_layer|vit_layers|drop_vision_last_layer|^feature_layer|layer_idx")


class Count(NamedTuple):
    """A number that the config states."""

    key: str  # with dots, if it is nested
    value: int


@dataclass(frozen=True)
class Level:
    """The settings at one depth of a config."""

    prefix: str  # such as "text_config."
    settings: Json

    def inner(self, key: str) -> "Level":
        return Level(f"{self.prefix}{key}.", as_object(self.settings.get(key)))

    def walk(self) -> Iterator["Level"]:
        """This level, and all those within it."""
        yield self
        for key, value in self.settings.items():
            if isinstance(value, dict):
                yield from self.inner(key).walk()

    def counts(self, keys: tuple[str, ...]) -> list[Count]:
        """Those of these settings that are numbers above zero, in this order."""
        stated = [Count(self.prefix + key, as_int(self.settings.get(key)) or 0) for key in keys]
        return [count for count in stated if count.value > 0]


class Declared:
    """The counts and widths that a config states. No default is assumed, since the model's code is not known."""

    def __init__(self, config: ModelConfig) -> None:
        self._top = Level("", config.as_written())
        self._decoder = _decoder_level(self._top)

    @property
    def decoder_depths(self) -> list[Count]:
        """The settings that may count the decoder's layers, the likeliest first."""
        level = self._decoder
        if depths := level.counts(_DEPTH_KEYS):
            return depths
        lists = [key for key in _LAYER_LISTS if isinstance(level.settings.get(key), list | str)]
        return [Count(level.prefix + key, len(level.settings[key])) for key in lists if level.settings[key]]

    @property
    def other_depths(self) -> list[Count]:
        """The depths of towers and encoders: one for each nested config that states any."""
        decoder_keys = {count.key for count in self.decoder_depths}
        depths = self._decoder.counts(_ENCODER_DEPTH_KEYS)[:1]
        if not depths and self._decoder.counts(("num_decoder_layers",)):
            depths = self._decoder.counts(("num_layers",))  # T5's name for the encoder's
        for level in self._top.walk():
            if level.prefix and level.prefix != self._decoder.prefix:
                stated = level.counts(_ENCODER_DEPTH_KEYS + _DEPTH_KEYS)
                depths += [count for count in stated[:1] if count.key not in decoder_keys]
        return depths

    @property
    def drafts(self) -> Count | None:
        stated = self._decoder.counts(_DRAFT_KEYS) + self._top.counts(_DRAFT_KEYS)
        return next(iter(stated), None)

    @property
    def hidden(self) -> Count | None:
        return next(iter(self._decoder.counts(_HIDDEN_KEYS)), None)

    @property
    def expert_counts(self) -> list[Count]:
        """The numbers of experts that a block of the decoder may have, the likeliest first."""
        counts = []
        for level in self._decoder.walk():
            counts += level.counts(_EXPERT_KEYS)
            for key in _EXPERT_KEYS:
                # A list has a number for each layer, or for each modality's share of one block.
                numbers = _whole_numbers(level.settings.get(key))
                if numbers:
                    counts += [Count(level.prefix + key, number) for number in (*numbers, sum(numbers))]
        return counts

    @property
    def reuses_layers(self) -> bool:
        return any(_REUSES_LAYERS.search(key) and value for key, value in self._decoder.settings.items())

    @property
    def may_cut_towers(self) -> bool:
        for level in self._top.walk():
            for key, value in level.settings.items():
                if _CUTS_A_TOWER.search(key) and value not in (None, False, -1):
                    return True
        return False

    def layer_is_empty(self, number: int) -> bool:
        """Whether the config turns off every block of a decoder layer, as Nemotron-NAS does."""
        configs = self._decoder.settings.get("block_configs")
        if not isinstance(configs, list) or number >= len(configs):
            return False
        return all(as_object(block).get("no_op") for block in as_object(configs[number]).values())

    def layer_labels(self, depth: int) -> list[str]:
        """A label for each of the decoder's layers. Two are equal if no setting tells those layers apart."""
        traits: list[list[object]] = [[] for _ in range(depth)]
        for level in self._decoder.walk():
            for key, value in level.settings.items():
                for number, trait in enumerate(_by_layer(key, value, depth)):
                    traits[number].append(trait)
        return [repr(each) for each in traits]


def _decoder_level(level: Level) -> Level:
    for key in _DECODER_PARTS:
        inner = _decoder_level(level.inner(key)) if as_object(level.settings.get(key)) else None
        if inner and (inner.counts(_DEPTH_KEYS) or inner.counts(_HIDDEN_KEYS)):
            return inner
    return level


def _whole_numbers(value: Any) -> list[int]:
    if isinstance(value, list) and all(type(item) is int for item in value):
        return value
    return []


def _by_layer(key: str, value: Any, depth: int) -> list[object]:
    """What a setting says of each layer, or nothing if it is the same for all."""
    numbers = range(depth)
    if isinstance(value, list) and len(value) >= depth:
        return list(value[:depth])
    if isinstance(value, str) and "pattern" in key:
        return list(value[:depth])
    if "layer" not in key:
        return []
    if listed := set(_whole_numbers(value)):
        return [number in listed for number in numbers]
    if isinstance(value, dict):
        by_number = {as_int(number): settings for number, settings in value.items()}
        return [by_number.get(number) for number in numbers]
    if type(value) is int and "shared" in key:
        return [number >= depth - value for number in numbers]
    if type(value) is int and "dense" in key:
        return [number < value for number in numbers]
    return []
