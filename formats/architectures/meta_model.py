"""Build a model from transformers' own code, with no storage behind its tensors."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gptqkit.formats.architectures.registry import family_of
from gptqkit.formats.containers.json_file import Json

# These would make transformers fetch or run code that is not its own.
_LEFT_OUT = ("auto_map", "attn_implementation")


def installed_transformers_knows(model_type: str) -> bool:
    """Whether transformers has code for the model_type. Asking takes seconds, so listed families are spared that."""
    family = family_of(model_type)
    if family.build:
        return not family.remote_code
    if not model_type:
        return False
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return model_type in CONFIG_MAPPING_NAMES


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back transformers' logs and warnings, which would mix with the report."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(level)


def parsed_config(config: Json) -> Any:
    """The config as transformers' own class for its model_type loads it."""
    import transformers

    model_type = config["model_type"]
    if model_type == "mistral" and "layer_types" in config:  # as AutoConfig does
        model_type = "ministral"
    config_class = transformers.CONFIG_MAPPING[model_type]
    declared = config_class.__dataclass_fields__
    settings = {"model_type": model_type}
    for key, value in config.items():
        is_private = key.startswith("_") and key not in declared
        if key not in _LEFT_OUT and not is_private:
            settings.setdefault(key, value)
    return config_class.from_dict(_with_special_floats(settings))


def meta_module(config: Json) -> Any:
    """The model on the meta device. Only transformers' own classes are used, never remote code."""
    import torch
    import transformers

    parsed = parsed_config(config)
    with torch.device("meta"):
        if not config.get("architectures"):
            return transformers.AutoModelForCausalLM.from_config(parsed, trust_remote_code=False)
        name = str(config["architectures"][0])
        named: Any = getattr(transformers, name, None)
        if transformers.PreTrainedModel not in getattr(named, "__mro__", ()):
            raise ValueError(f"transformers has no class {name}")
        return named._from_config(parsed)


def _with_special_floats(value: Any) -> Any:
    """Decode the floats that JSON lacks. transformers saves infinity as {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [_with_special_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _with_special_floats(item) for key, item in value.items()}
