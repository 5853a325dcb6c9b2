"""Whether an engine's transformers can open the tokenizer. Version 5 saves settings on which version 4 fails."""

from collections.abc import Iterator
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.model import Model
from gptqkit.formats.tokenizer.stored import TOKENIZER_CONFIG, TOKENIZER_JSON, StoredTokenizer
from gptqkit.validators.engines.objections import Objection, refused
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD
from gptqkit.validators.engines.transformers_releases import first_with, oldest_has
from gptqkit.validators.engines.version_ranges import in_releases

# It reads tokenizer.json as it is, in either version. Version 5 takes it in place of any class that it lacks.
_GENERIC_CLASS = "PreTrainedTokenizerFast"
_VERSION_4 = SpecifierSet("<5")
_WITH_NAMED_EXTRA_TOKENS = SpecifierSet(">=4.47,<5")
_EXTRA_TOKENS = "extra_special_tokens"


class _Obstacle(NamedTuple):
    """A setting on which some releases of transformers fail."""

    key: str
    releases: SpecifierSet
    reason: str
    source: str


def check_tokenizer_class(model: Model, transformers_versions: SpecifierSet | None) -> Iterator[Objection]:
    """Refuse a tokenizer that none of these releases opens. One that only some of them open gets a caution."""
    for obstacle in _obstacles(tokenizer_settings(model)):
        refusal = refused(ENGINE_CANNOT_LOAD, obstacle.reason, obstacle.source).unseen_by_load()
        yield from in_releases(refusal, obstacle.releases, transformers_versions)


def tokenizer_settings(model: Model) -> Json:
    """The content of tokenizer_config.json. A malformed one says nothing here, since a rule reports it."""
    try:
        return StoredTokenizer(model.folder).content(TOKENIZER_CONFIG)
    except CheckpointError:
        return {}


def tokenizer_needs_remote_code(model: Model, transformers_versions: SpecifierSet) -> bool:
    """Whether the tokenizer's class is in the checkpoint's own code, and not in the oldest of these releases too."""
    settings = tokenizer_settings(model)
    if not has_remote_tokenizer(settings):
        return False
    name = settings.get("tokenizer_class")
    if name is None:
        return not oldest_has("model types", model.model_type, transformers_versions)
    spellings = (str(name).removesuffix("Fast"), f"{name}Fast", str(name))
    return not any(oldest_has("tokenizers", spelling, transformers_versions) for spelling in spellings)


def cured_tokenizer_settings(model: Model, transformers_versions: SpecifierSet | None) -> Json | None:
    """The same tokenizer in settings that these releases open. None if no change is needed, or none would help."""
    if all(objection.is_caution for objection in check_tokenizer_class(model, transformers_versions)):
        return None
    if TOKENIZER_JSON not in model.folder.files:
        return None
    settings = dict(tokenizer_settings(model))
    keys = {obstacle.key for obstacle in _obstacles(settings)}
    if "tokenizer_class" in keys:
        settings["tokenizer_class"] = _GENERIC_CLASS
    if _EXTRA_TOKENS in keys and (tokens := settings.pop(_EXTRA_TOKENS)):
        listed = settings.get("additional_special_tokens") or []
        settings["additional_special_tokens"] = [*listed, *(token for token in tokens if token not in listed)]
    return settings


def _obstacles(settings: Json) -> Iterator[_Obstacle]:
    name = settings.get("tokenizer_class")
    if name is not None and not _is_in_version_4(str(name)) and not has_remote_tokenizer(settings):
        reason = f"transformers 4 has no tokenizer class {name!r}, which {TOKENIZER_CONFIG} names"
        yield _Obstacle("tokenizer_class", _VERSION_4, reason, "tokenization_auto.py")
    if isinstance(settings.get(_EXTRA_TOKENS, {}), list | None):
        reason = f"transformers 4 fails on a tokenizer whose `{_EXTRA_TOKENS}` is not an object"
        yield _Obstacle(_EXTRA_TOKENS, _WITH_NAMED_EXTRA_TOKENS, reason, "tokenization_utils_base.py")


def has_remote_tokenizer(settings: Json) -> bool:
    """Whether these tokenizer settings name a class in the checkpoint's own code."""
    auto_map = settings.get("auto_map")
    return isinstance(auto_map, list) or "AutoTokenizer" in as_object(auto_map)


def _is_in_version_4(name: str) -> bool:
    return any(first_with("tokenizers", spelling, _VERSION_4) for spelling in (name, f"{name}Fast"))
