"""Find the model's config and every copy of its quantization settings."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from gptqkit.formats.config import CONFIG, ModelConfig
from gptqkit.formats.containers.json_file import Json, as_object, read_object
from gptqkit.formats.containers.weight_files import SETTING_TENSORS, StoredWeights
from gptqkit.formats.faults import CONFIG_INVALID, Fault, unreadable
from gptqkit.formats.quantization_auto_round import EARLY_METHOD, METHODS, quantized_blocks
from gptqkit.formats.quantization_config import Producer, QuantizationConfig
from gptqkit.formats.quantization_keys import normalise, stated_format
from gptqkit.formats.quantization_unknown import UnknownKey, find_unknown_keys, pack_methods
from gptqkit.formats.rule import FIX_BY_RELABELLING, InEngines, Rule, Topic
from gptqkit.formats.sources.folder import Folder

CONFIG_CONFLICT = Rule(
    "config-conflict",
    "error",
    Topic.CONFIG,
    explanation="Two copies of the quantization settings disagree. Engines read different copies.",
    why=(
        "Quantizers write their settings both into config.json and into a file of their own, such as"
        " quantize_config.json. If only one is edited, a model that works in one engine fails or is misread in another."
    ),
    example="`group_size` is 128 in config.json and 64 in quantize_config.json.",
    fix=FIX_BY_RELABELLING,
    in_engines=InEngines.MISREAD,
)

# Where the settings may stand, each list from the highest rank down. config.json outranks the other files.
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
# The settings that old producers put in a safetensors header, by their key there.
_SETTING_METADATA = {"gptq_bits": "bits", "gptq_group_size": "group_size", "gptq_desc_act": "desc_act"}

_COMPARED_KEYS = ("quant_method", "bits", "group_size", "sym", "desc_act", "lm_head", "dynamic", "pack_dtype")
_FORMAT_KEYS = ("checkpoint_format", "format")
_FORMAT = "format"
_SHOWN_CHARACTERS = 80


class Configs(NamedTuple):
    """What a checkpoint's config files say."""

    config: ModelConfig  # config.json without its quantization settings
    quantization: QuantizationConfig
    conflicts: list[Fault]  # where the copies of those settings disagree


class _Claim(NamedTuple):
    """One file's value for one setting."""

    file: str
    key: str
    value: object


def read_config(folder: Folder) -> Configs:
    """Read config.json and the quantization files. Any of them may be absent."""
    stated = read_object(folder.files[CONFIG]) if CONFIG in folder.files else {}
    copies: dict[str, Json] = {}
    embedded = _embedded_copies(stated)
    if embedded:
        copies[CONFIG] = embedded[0]
    for name in QUANTIZATION_FILES:
        if name in folder.files:
            copies[name] = read_object(folder.files[name])

    normalised = {name: normalise(copy, name) for name, copy in copies.items()}
    merged: Json = {}
    for settings in reversed(normalised.values()):
        merged |= settings
    every_copy = [*copies.items(), *((CONFIG, outranked) for outranked in embedded[1:])]
    quantization = QuantizationConfig(
        merged,
        copies,
        unknown_keys=find_unknown_keys(every_copy),
        pack_methods=pack_methods(copy for _, copy in every_copy),
    )
    if quantization.head_is_in_extra_config:
        quantization = replace(quantization, settings=merged | {"lm_head": True})
    conflicts = _conflicts(normalised) + _unknown_key_conflicts(quantization.unknown_keys)
    return Configs(_without_quantization(stated), quantization, conflicts)


def _embedded_copies(config: Json) -> list[Json]:
    """The copies of the quantization settings in config.json: those at its top level, then those in `text_config`."""
    copies = []
    for holder in (config, as_object(config.get("text_config"))):
        for key in _QUANTIZATION_KEYS:
            copy = holder.get(key)
            if copy is None:
                continue
            if not isinstance(copy, dict):
                message = f"`{key}` is not a JSON object."
                raise unreadable(CONFIG_INVALID, message, CONFIG, cause=f"mistyped {key}", data={"key": key})
            if copy:
                copies.append(copy)
    return copies


def _without_quantization(config: Json) -> ModelConfig:
    def rest_of(holder: Json) -> Json:
        return {key: value for key, value in holder.items() if key not in _QUANTIZATION_KEYS}

    rest = rest_of(config)
    if isinstance(rest.get("text_config"), dict):
        rest["text_config"] = rest_of(rest["text_config"])
    return ModelConfig(rest)


def _conflicts(copies: dict[str, Json]) -> list[Fault]:
    """One fault for each setting on which the normalised copies disagree."""
    symmetric = all(settings.get("sym", True) for settings in copies.values())
    faults = []
    for setting, (first, *others) in sorted(_claims(copies).items()):
        dissenting = [claim for claim in others if claim.value != first.value]
        if dissenting:
            # Shapes settle every other setting. Nothing certain settles an asymmetric file's format.
            settled = setting != _FORMAT or symmetric
            faults.append(_conflict(setting, first, dissenting[0], settled))
    return faults


def _unknown_key_conflicts(keys: tuple[UnknownKey, ...]) -> list[Fault]:
    """One fault for each unknown key that has two values. No tensor shows which is true."""
    firsts: dict[str, _Claim] = {}
    faults = []
    for key in keys:
        claim = _Claim(key.file, key.name, key.value)
        first = firsts.setdefault(key.name, claim)
        if first is not claim:
            fault = _conflict(key.name, first, claim, settled=False)
            faults.append(replace(fault, fix="Make them agree."))
    return faults


def _claims(copies: dict[str, Json]) -> dict[str, list[_Claim]]:
    """What the copies say of each setting that must agree."""
    copies = {file: _with_true_method(settings) for file, settings in copies.items()}
    # Only GPTQ has formats that look alike.
    all_gptq = all(settings.get("quant_method", "gptq") == "gptq" for settings in copies.values())
    claims = defaultdict(list)
    for file, settings in copies.items():
        for key in _COMPARED_KEYS:
            if key in settings:
                claims[key].append(_Claim(file, key, settings[key]))
        if all_gptq:
            claims[_FORMAT] += _format_claims(file, settings)
    return claims


def _with_true_method(settings: Json) -> Json:
    """AutoRound 0.2's GPTQ export has `gptq` in one copy, and its own name with no `backend` in the other."""
    if settings.get("quant_method") == EARLY_METHOD and "backend" not in settings:
        return settings | {"quant_method": "gptq"}
    return settings


def _format_claims(file: str, settings: Json) -> list[_Claim]:
    """A GPTQ copy's format, once for each key that gives it. To name none is to claim v1."""
    claims = [_Claim(file, key, settings[key]) for key in _FORMAT_KEYS if key in settings]
    return claims or [_Claim(file, _FORMAT, stated_format(settings) or "gptq")]


def _conflict(setting: str, first: _Claim, other: _Claim, settled: bool) -> Fault:
    return Fault(
        CONFIG_CONFLICT,
        f"`{other.key}` is {_shown(other.value)} here, but `{first.key}` is {_shown(first.value)} in {first.file}.",
        other.file,
        fix=None if settled else "Make them agree, or say which is true with `--zero-format v1` or `--zero-format v2`.",
        config_only=settled,
        cause=setting,
        data={"key": other.key, "value": other.value, "other_file": first.file, "other_value": first.value},
    )


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)[:_SHOWN_CHARACTERS]


def completed(quantization: QuantizationConfig, weights: StoredWeights, headers_only: bool) -> QuantizationConfig:
    """Return the config with what the weights files add: settings that no copy gives, the producer and blocks."""
    metadata: dict[str, str] = {}
    for entries in weights.metadata.values():
        metadata |= entries

    stored: Json = {setting: metadata[key] for key, setting in _SETTING_METADATA.items() if key in metadata}
    for name, tensor in weights.setting_tensors.items():
        if tensor.shape in ((), (1,)) and not headers_only:
            stored[SETTING_TENSORS[name]] = tensor.read().item()

    first_file = next(iter(weights.metadata), None)
    settings = normalise(stored, first_file) | quantization.settings
    blocks = quantized_blocks(settings, weights.tensors)
    return replace(quantization, settings=settings, producer=find_producer(settings, metadata), blocks=blocks)


def find_producer(settings: Json, metadata: dict[str, str]) -> Producer:
    """Tell the producer by its marks in the settings and in the safetensors headers' metadata."""
    versions = _quantizer_versions(settings)
    if "gptqmodel" in versions:
        return Producer("gptqmodel", versions["gptqmodel"])
    if (
        "autoround_version" in settings
        or settings.get("provider") == "auto-round"
        or settings.get("quant_method") in METHODS
    ):
        return Producer("auto-round", str(settings.get("autoround_version", "")))
    if "auto_gptq_version" in metadata or "auto_gptq" in versions:
        return Producer("auto-gptq", metadata.get("auto_gptq_version") or versions.get("auto_gptq", ""))
    if settings.get("quant_method") == "compressed-tensors" and "version" in settings:
        return Producer("compressed-tensors", settings["version"])
    if versions:
        name = next(iter(versions))
        return Producer(name, versions[name])
    return Producer()


def _quantizer_versions(settings: Json) -> dict[str, str]:
    """Each tool's version, from `meta.quantizer`: one "name:version", or a list of them."""
    marks = as_object(settings.get("meta")).get("quantizer")
    if not isinstance(marks, list):
        marks = [marks]
    versions = {}
    for mark in filter(None, marks):
        name, _, version = str(mark).lower().partition(":")
        versions[name] = version
    return versions
