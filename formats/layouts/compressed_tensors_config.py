"""The compressed-tensors config: the features of it that we cannot read, and the one that we write."""

import re
from collections import defaultdict
from typing import NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.faults import FORMAT_UNSUPPORTED, unreadable
from gptqkit.formats.layer import ONE_GROUP
from gptqkit.formats.layouts.dense_modules import dense_expert_blocks, dense_heads, dense_linears, dense_routers
from gptqkit.formats.layouts.name_patterns import Spellings, mixer_endings
from gptqkit.formats.layouts.packed_embedding import is_embedding
from gptqkit.formats.model import Model
from gptqkit.formats.quantization_config import QuantizationConfig

_FORMAT = "pack-quantized"


def refuse_unsupported_features(quantization: QuantizationConfig) -> None:
    """Raise if the config uses a feature that makes the packed weights alone an incomplete account of the model."""
    if features := _unsupported_features(quantization.settings):
        message = f"The compressed-tensors config has {', '.join(features)}."
        data = {"features": features}
        raise unreadable(FORMAT_UNSUPPORTED, message, quantization.file, cause="compressed-tensors feature", data=data)


def _unsupported_features(settings: Json) -> list[str]:
    groups = [as_object(group) for group in as_object(settings.get("config_groups")).values()]
    features = []
    if {str(group.get("format") or settings.get("format")) for group in groups} != {_FORMAT}:
        features.append(f"a format other than {_FORMAT}")
    if any(as_object(group.get("weights")).get("type", "int") != "int" for group in groups):
        features.append("weights that are not integers")
    if any(group.get("input_activations") or group.get("output_activations") for group in groups):
        features.append("quantized activations")
    if settings.get("kv_cache_scheme"):
        features.append("a quantized KV cache")
    if settings.get("transform_config"):
        features.append("transforms")
    if as_object(settings.get("sparsity_config")).get("format") not in (None, "dense"):
        features.append("sparse storage")
    return features


class _GroupSettings(NamedTuple):
    """What the modules of one config group share."""

    bits: int
    group_size: int
    symmetric: bool
    act_order: bool


def compressed_tensors_config(model: Model) -> Json:
    """The `quantization_config` of a compressed-tensors checkpoint that holds this model."""
    members = defaultdict(list)
    for name, linear in model.linears.items():
        spec = linear.spec
        members[_GroupSettings(spec.bits, spec.group_size, spec.symmetric, spec.act_order)].append(name)
    ignored = _ignored_modules(model)
    everything = [*model.linears, *ignored]
    spellings = Spellings(model)
    largest_first = sorted(members, key=lambda settings: len(members[settings]), reverse=True)
    groups: Json = {}
    for number, settings in enumerate(largest_first):
        names = members[settings]
        if number == 0:
            # "Linear" takes whatever no other group names. In vLLM the head and the embedding are no Linear.
            named = [name for name in names if roles.is_head(name) or is_embedding(name)]
            targets = ["Linear", *_targets(spellings, named, everything)]
        else:
            targets = _targets(spellings, names, everything)
        groups[f"group_{number}"] = _config_group(settings, targets)
    # A whole name matches only as it is spelled, so patterns follow for the modules that loaders spell otherwise.
    respelled = [name for name in ignored if spellings.vary or ".experts" in name]
    mixers = [f"re:.*{re.escape(ending)}$" for ending in mixer_endings(model, ignored)]
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored + _targets(spellings, respelled, everything) + mixers,
    }


def _ignored_modules(model: Model) -> list[str]:
    """The unpacked modules that the target "Linear" would otherwise take."""
    ignored = dense_linears(model) + dense_expert_blocks(model) + dense_routers(model) + dense_heads(model)
    # A tied head has no tensor, but is a Linear all the same.
    if not any(map(roles.is_head, [*ignored, *model.linears])):
        ignored.append("lm_head")
    return ignored


def _targets(spellings: Spellings, names: list[str], everything: list[str]) -> list[str]:
    return [f"re:{pattern}" for pattern in spellings.patterns(names, everything)]


def _config_group(settings: _GroupSettings, targets: list[str]) -> Json:
    by_channel = settings.group_size == ONE_GROUP
    return {
        "targets": targets,
        "format": _FORMAT,
        "input_activations": None,
        "output_activations": None,
        "weights": {
            "type": "int",
            "num_bits": settings.bits,
            "strategy": "channel" if by_channel else "group",
            "group_size": None if by_channel else settings.group_size,
            "symmetric": settings.symmetric,
            "dynamic": False,
            "actorder": "group" if settings.act_order else None,
        },
    }
