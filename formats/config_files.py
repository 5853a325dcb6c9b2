"""Find the model's config and every copy of its quantization settings."""

from gptqkit.formats.config import CONFIG, ModelConfig
from gptqkit.formats.containers.json_file import Json, as_object, read_object
from gptqkit.formats.containers.weight_files import Weights
from gptqkit.formats.faults import CONFIG_INVALID, Fault, unreadable
from gptqkit.formats.quantization_config import Producer, QuantizationConfig, normalise, stated_format
from gptqkit.formats.rule import FIX_BY_RELABELLING, InEngines, Rule, Topic
from gptqkit.formats.sources.folder import Folder

CONFIG_CONFLICT = Rule(
    "config-conflict",
    "error",
    Topic.CONFIG,
    explanation="Two copies of the quantization settings disagree. Engines read different copies.",
    fix=FIX_BY_RELABELLING,
    in_engines=InEngines.MISREAD,
)


QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
_LABEL_KEYS = ("quantization_config", "compression_config")
_COMPARED = ("quant_method", "bits", "group_size", "sym", "desc_act", "lm_head", "dynamic", "pack_dtype")
_SETTING_TENSORS = {"gptq_bits": "bits", "gptq_groupsize": "group_size", "gptq_sym": "sym"}


def read_config(folder: Folder) -> tuple[ModelConfig, QuantizationConfig, list[Fault]]:
    """config.json without its quantization settings, those settings, and where their copies disagree."""
    config = read_object(folder.files[CONFIG]) if CONFIG in folder.files else {}
    copies: dict[str, Json] = {}
    for holder in (config, as_object(config.get("text_config"))):
        for key in _LABEL_KEYS:
            copy = holder.pop(key, None)
            if copy is not None and not isinstance(copy, dict):
                raise unreadable(CONFIG_INVALID, f"`{key}` is not a JSON object.", CONFIG)
            if copy:
                copies.setdefault(CONFIG, copy)
    copies |= {name: read_object(folder.files[name]) for name in QUANTIZATION_FILES if name in folder.files}
    normalised = {name: normalise(copy, name) for name, copy in copies.items()}
    settings: Json = {}
    for copy in reversed(normalised.values()):
        settings |= copy
    return ModelConfig(config), QuantizationConfig(settings, copies), _conflicts(normalised)


def _conflicts(copies: dict[str, Json]) -> list[Fault]:
    claims: dict[str, list[tuple[str, str, object]]] = {}
    for file, settings in copies.items():
        for key in settings.keys() & set(_COMPARED):
            claims.setdefault(key, []).append((file, key, settings[key]))
        for key in ("checkpoint_format", "format"):
            if key in settings:
                claims.setdefault("format", []).append((file, key, settings[key]))
        if settings.get("quant_method", "gptq") == "gptq" and not settings.keys() & {"checkpoint_format", "format"}:
            claims.setdefault("format", []).append((file, "format", stated_format(settings) or "gptq"))
    faults = []
    for topic, ((first_file, first_key, first), *others) in sorted(claims.items()):
        if topic == "format" and any(copy.get("quant_method", "gptq") != "gptq" for copy in copies.values()):
            continue
        for file, key, value in others:
            if value != first:
                message = f"`{key}` is {_shown(value)} here, but `{first_key}` is {_shown(first)} in {first_file}."
                # Shapes settle every other setting. Nothing certain settles an asymmetric file's format.
                settled = topic != "format" or all(copy.get("sym", True) for copy in copies.values())
                fix = None if settled else "Make them agree, or say which is true with --zero-format v1 or v2."
                faults.append(Fault(CONFIG_CONFLICT, message, file, fix=fix, config_only=settled))
                break
    return faults


def _shown(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)[:80]


def complete_label(label: QuantizationConfig, weights: Weights, headers_only: bool) -> None:
    """Add what the weights files say: settings that no config gives, and the producer's mark."""
    metadata = {key: value for entries in weights.metadata.values() for key, value in entries.items()}
    inside: Json = {
        key[5:]: metadata[key] for key in ("gptq_bits", "gptq_group_size", "gptq_desc_act") if key in metadata
    }
    for name, key in _SETTING_TENSORS.items():
        tensor = weights.tensors.pop(name, None)
        if tensor is not None and tensor.shape in ((), (1,)) and not headers_only:
            inside[key] = tensor.read().item()
    label.settings = normalise(inside, next(iter(weights.metadata), None)) | label.settings
    label.producer = _producer(label.settings, metadata)


def _producer(settings: Json, metadata: dict[str, str]) -> Producer:
    marks = as_object(settings.get("meta")).get("quantizer")
    pairs = [str(mark).lower().partition(":") for mark in (marks if isinstance(marks, list) else [marks]) if mark]
    versions = {name: version for name, _, version in pairs}
    if "gptqmodel" in versions:
        return Producer("gptqmodel", versions["gptqmodel"])
    if "autoround_version" in settings or settings.get("provider") == "auto-round":
        return Producer("auto-round", str(settings.get("autoround_version", "")))
    if "auto_gptq_version" in metadata or "auto_gptq" in versions:
        return Producer("auto-gptq", metadata.get("auto_gptq_version") or versions.get("auto_gptq", ""))
    if settings.get("quant_method") == "compressed-tensors" and "version" in settings:
        return Producer("compressed-tensors", settings["version"])
    return Producer(*next(iter(versions.items()), (None, "")))
