"""What changed in config.json, as the family's loader would use it."""

from collections.abc import Iterator
from typing import Any

from gptqkit.formats.architectures import roles
from gptqkit.formats.config import CONFIG, ModelConfig
from gptqkit.formats.containers.json_file import as_object
from gptqkit.formats.dtypes import name_of
from gptqkit.validators.baseline.records import Change, Gap, changed_value
from gptqkit.validators.baseline.release import Release
from gptqkit.validators.proof.settings import compare_settings

# Less of any of these is less of a model.
_CAPACITIES = frozenset(
    {
        *("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", "max_sequence_length"),
        *("model_max_length", "factor", "vocab_size", "num_hidden_layers", "n_layer", "num_layers", "depth"),
        *("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"),
        *("num_experts", "num_local_experts", "n_routed_experts"),
    }
)
_WINDOW = "sliding_window"


def changed_settings(old: Release, new: Release) -> Iterator[Change | Gap]:
    """Each setting that differs. One that was only written out, or left to an equal default, does not."""
    before = old.model.config
    after = new.model.config
    if before.is_empty or after.is_empty:
        if not after.is_empty:
            yield Gap("settings", f"{old.folder.title} has no {CONFIG} that can be read.")
        return
    for fault in compare_settings(before, after, padded=()).faults:
        key = fault.cause
        was = fault.data["first"]
        now = fault.data["second"]
        is_dropped = fault.is_error and _is_stated(key, before) and not _is_stated(key, after)
        yield changed_value("settings", is_dropped or _is_less(key, was, now), key, CONFIG, was, now)
    if before.dtype != after.dtype:
        yield changed_value("settings", False, "dtype", CONFIG, name_of(before.dtype), name_of(after.dtype))


def _is_less(key: str, was: Any, now: Any) -> bool:
    name = roles.leaf(key)
    if name == _WINDOW:  # with no window, attention reaches everywhere
        return isinstance(now, int) and (not isinstance(was, int) or now < was)
    if name not in _CAPACITIES or not isinstance(was, int | float):
        return False
    return (now if isinstance(now, int | float) else 0) < was


def _is_stated(key: str, config: ModelConfig) -> bool:
    """Whether the config gives the setting a value, under whichever parent its generation of transformers chose."""
    return _holds(config.as_written(), roles.leaf(key))


def _holds(settings: Any, name: str) -> bool:
    level = as_object(settings)
    return level.get(name) is not None or any(_holds(value, name) for value in level.values())
