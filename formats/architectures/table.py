"""The blueprint of a listed family. Tests compare each with transformers' own model."""

from collections.abc import Collection

from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.architectures.builder import Builder, UnstatedError
from gptqkit.formats.architectures.remote_code import has_other_layers
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.expert_halves import without_halved_mlps
from gptqkit.formats.model import Model

# How transformers' class names end.
_WITH_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_WITHOUT_HEAD = ("Model", "ForSequenceClassification", "ForTokenClassification")


def blueprint_of(model: Model) -> Blueprint | None:
    """The model's blueprint. None for an unlisted family, other code, or a config that leaves out its sizes."""
    dense = (name.removesuffix(".weight") for name in model.tensors)
    blueprint = build_blueprint(model.config, {*model.linears, *model.unreadable, *dense})
    return without_halved_mlps(blueprint, model)


def build_blueprint(config: ModelConfig, stored: Collection[str] = ()) -> Blueprint | None:
    """A config's blueprint. `stored`, the checkpoint's module names, picks among the family's spellings."""
    family = config.family
    if family.build is None:
        return None
    has_head = config.architecture is None or _is_class(config, _WITH_HEAD)
    if not has_head and not _is_class(config, _WITHOUT_HEAD):
        return None  # custom code that borrows the family's model_type
    builder = Builder(config, stored, has_head)
    try:
        family.build(builder)
    except UnstatedError:
        return None
    if family.remote_code and has_other_layers(builder.blueprint, stored):
        return None
    return builder.blueprint


def _is_class(config: ModelConfig, endings: tuple[str, ...]) -> bool:
    """Whether the config names one of the family's own classes. Old ones spell LLaMA in other cases."""
    own = {(config.family.class_prefix + ending).lower() for ending in endings}
    return str(config.architecture).lower() in own
