"""Build transformers' own model for a checkpoint, in float32 and with no storage behind its parameters."""

from typing import Any

from gptqkit.formats.architectures.meta_model import installed_transformers_knows, meta_module
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.model import Model

_STILL_WORKS = "The commands `validate`, `convert` and `verify` do not need it."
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
    if _is_listed_wrapper(model.config):
        _keep_text_path(skeleton)
    return skeleton.float().eval().requires_grad_(False)


def _is_listed_wrapper(config: ModelConfig) -> bool:
    """Whether it is a multimodal family whose text is known to pass through the decoder and the head alone."""
    return config.family.build is not None and config.decoder_family is not config.family


def _keep_text_path(skeleton: Any) -> None:
    """Take out the towers and projectors, so that their weights are neither needed nor read."""
    names = {module: name for name, module in skeleton.named_modules()}
    decoder, _, _ = names[skeleton.get_input_embeddings()].rpartition(".")
    _remove_all_but(skeleton, "", (decoder, names[skeleton.get_output_embeddings()]))


def _remove_all_but(module: Any, prefix: str, kept: tuple[str, ...]) -> None:
    """Remove from a module, whose members' names begin with `prefix`, all that does not lead to the kept ones."""
    for leaf, member in [*module.named_children(), *module.named_parameters(recurse=False)]:
        name = prefix + leaf
        if any(wanted.startswith(f"{name}.") for wanted in kept):
            _remove_all_but(member, f"{name}.", kept)
        elif name not in kept:
            setattr(module, leaf, None)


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
        return meta_module(_settings_to_build(config))
    except Exception as error:  # model code raises what it likes on a config that it dislikes
        if config.has_remote_code:
            raise _needs_remote_code(title) from error
        raise CannotRunError(f"transformers cannot build {title} ({describe_error(error)}).", _STILL_WORKS) from error


def _settings_to_build(config: ModelConfig) -> Json:
    """The config in float32. If a wrapper's config names its decoder's class, that class takes `text_config`."""
    config = config.with_setting("dtype", "float32").with_setting("torch_dtype", "float32")
    if _is_listed_wrapper(config) and config.text is not config and str(config.architecture).endswith("ForCausalLM"):
        return config.text.to_json() | {
            "model_type": config.decoder_family.model_type,
            "architectures": [config.architecture],
            "tie_word_embeddings": config.ties_embeddings,
        }
    return config.to_json()


def _needs_remote_code(title: str) -> CannotRunError:
    return CannotRunError(f"{title} needs its own code (`auto_map`), which gptqkit never runs.", _STILL_WORKS)
