"""The first release of an engine that knows a model_type."""

from collections.abc import Iterator

from gptqkit.formats.architectures.meta_model import installed_transformers_knows
from gptqkit.formats.model import Model
from gptqkit.validators.engines.profile import Objection, refused
from gptqkit.validators.engines.rules import ENGINE_TOO_OLD
from gptqkit.validators.engines.target import Target, Version, dotted

_FIRST_RELEASE: dict[str, dict[str, Version]] = {
    "transformers": {
        "llama": (4, 28),
        "mistral": (4, 34),
        "mixtral": (4, 36),
        "phi": (4, 36),
        "qwen2": (4, 37),
        "gemma": (4, 38),
        "cohere": (4, 39),
        "qwen2_moe": (4, 40),
        "phi3": (4, 41),
        "gemma2": (4, 42),
        "cohere2": (4, 48),
        "gemma3": (4, 50),
        "gemma3_text": (4, 50),
        "qwen3": (4, 51),
        "qwen3_moe": (4, 51),
        "deepseek_v3": (4, 51),
        "deepseek_v2": (4, 54),
    },
    "vllm": {
        "deepseek_v3": (0, 6, 6),
        "gemma3": (0, 8),
        "gemma3_text": (0, 8),
        "qwen3": (0, 8, 4),
        "qwen3_moe": (0, 8, 4),
    },
}


def model_type_objection(model: Model, target: Target) -> Iterator[Objection]:
    model_type, has_own_code = model.model_type, model.config.has_remote_code
    first = _FIRST_RELEASE.get(target.engine, {}).get(model_type)
    if target.engine != "transformers":
        if first and not target.since(*first):
            yield refused(ENGINE_TOO_OLD, f"it knows the model_type {model_type!r} from {dotted(first)}", "registry")
    elif has_own_code:
        return
    elif first and not target.since(*first):
        yield refused(ENGINE_TOO_OLD, f"it knows the model_type {model_type!r} from {dotted(first)}", "AutoConfig")
    elif not first and not installed_transformers_knows(model_type):
        yield refused(
            ENGINE_TOO_OLD, f"the installed release does not know the model_type {model_type!r}", "AutoConfig"
        )
