"""Every family, by model_type."""

from importlib import import_module

from gptqkit.formats.architectures.family import Family

# The modules of families/. Each lists its own in FAMILIES.
_MODULES = (
    "baichuan",
    "chatglm",
    "cohere",
    "deepseek",
    "falcon",
    "gemma",
    "gemma4",
    "gemma_vl",
    "glm",
    "gpt2",
    "gpt_neox",
    "gpt_oss",
    "granite",
    "internlm",
    "llama",
    "llama4",
    "llama4_vl",
    "llava",
    "minicpm",
    "mixtral",
    "olmo",
    "opt",
    "phi",
    "qwen",
    "qwen1",
    "qwen_hybrid",
    "qwen_vl",
    "smollm",
    "starcoder",
    "yi",
)

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for name in _MODULES
    for family in import_module(f"gptqkit.formats.architectures.families.{name}").FAMILIES
}
_BY_REMOTE_CLASS = {family.class_prefix.lower(): family for family in FAMILIES.values() if family.remote_code}
# transformers runs these model_types with another family's code, and saves them with that one's class and keys.
_SAVED_AS = {"internlm3": FAMILIES["llama"]}
_UNLISTED = Family("", "", build=None)


def family_of(model_type: str, architecture: str | None = None) -> Family:
    """The family, or for any other model_type one with the usual names and no blueprint."""
    if not model_type and architecture:
        return _BY_REMOTE_CLASS.get(architecture.removesuffix("ForCausalLM").lower(), _UNLISTED)
    other = _SAVED_AS.get(model_type)
    if other and str(architecture).startswith(other.class_prefix):
        return other
    return FAMILIES.get(model_type, _UNLISTED)
