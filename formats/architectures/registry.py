"""Every family, by model_type."""

from importlib import import_module

from gptqkit.formats.architectures.family import Family

# The modules of families/. Each lists its own in FAMILIES.
_MODULES = (
    "cohere",
    "deepseek",
    "gemma",
    "gpt2",
    "gpt_oss",
    "llama",
    "mixtral",
    "opt",
    "phi",
    "qwen",
)

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for name in _MODULES
    for family in import_module(f"gptqkit.formats.architectures.families.{name}").FAMILIES
}
_UNLISTED = Family("", "", build=None)


def family_of(model_type: str) -> Family:
    """The family, or for any other model_type one with the usual names and no blueprint."""
    return FAMILIES.get(model_type, _UNLISTED)
