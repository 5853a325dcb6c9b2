"""Build transformers' own model for a checkpoint, in float32 and with no storage behind its parameters."""

from typing import Any

from gptqkit.formats.architectures.meta_model import installed_transformers_knows, meta_module
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.model import Model

_STILL_WORKS = "`gptqkit validate`, `convert` and `verify` do not need it."
_QUOTED_CHARACTERS = 200


def build_skeleton(model: Model) -> Any:
    """The model on the meta device. Raises CannotRunError unless transformers itself has code for it."""
    skeleton = _instantiate(model)
    if skeleton.get_output_embeddings() is None or skeleton.config.is_encoder_decoder or not skeleton.can_generate():
        message = f"{model.folder.title} is a {type(skeleton).__name__}, not a causal language model."
        raise CannotRunError(message, _STILL_WORKS)
    if getattr(skeleton.config.get_text_config(), "attn_logit_softcapping", None):
        skeleton.set_attn_implementation("eager")  # the fused attention leaves the cap out
    skeleton.set_experts_implementation("eager")
    return skeleton.float().eval().requires_grad_(False)


def describe_error(error: Exception) -> str:
    """An error of transformers', short enough to quote."""
    return f"{type(error).__name__}: {str(error)[:_QUOTED_CHARACTERS]}"


def _instantiate(model: Model) -> Any:
    """Have transformers build the model, or say why it cannot."""
    title = model.folder.title
    config = model.config
    if config.is_empty:
        raise CannotRunError(f"{title} has no config.json, so it cannot be run.", "Put the model's own beside it.")
    if not installed_transformers_knows(model.model_type):
        if config.has_remote_code:
            raise _needs_remote_code(title)
        message = f"The installed transformers does not know the model_type {model.model_type!r} of {title}."
        raise CannotRunError(message, f"Upgrade it. {_STILL_WORKS}")
    try:
        return meta_module(config.with_setting("dtype", "float32").with_setting("torch_dtype", "float32").to_json())
    except Exception as error:  # model code raises what it likes on a config that it dislikes
        if config.has_remote_code:
            raise _needs_remote_code(title) from error
        raise CannotRunError(f"transformers cannot build {title} ({describe_error(error)}).", _STILL_WORKS) from error


def _needs_remote_code(title: str) -> CannotRunError:
    return CannotRunError(f"{title} needs its own code (`auto_map`), which gptqkit never runs.", _STILL_WORKS)
