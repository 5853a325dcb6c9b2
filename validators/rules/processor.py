"""Check that a model which takes images or sound comes with the settings that turn them into tensors."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.json_file import Json, as_object, read_object
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.model import Model
from gptqkit.formats.rule import Rule, Topic
from gptqkit.formats.sources.folder import File

PROCESSOR_MISSING = Rule(
    "processor-missing",
    "error",
    Topic.PUBLISHING,
    explanation="The model takes images or sound, but no file says how to prepare them.",
    fix="Copy preprocessor_config.json and processor_config.json from the base model, whichever of them it has.",
    why=(
        "Quantizers often save only the weights and the tokenizer. Engines load the processor when they start,"
        " so whoever downloads the model gets an error before the first request."
    ),
    example="A quantized Qwen3-VL holds its vision tower, but `AutoProcessor` finds no image processor beside it.",
)

# transformers 4 saves an image processor or a feature extractor in a file of its own.
_OWN_FILE = "preprocessor_config.json"
# transformers 5 nests each in this file, where transformers 4 keeps only the settings of the whole.
_SHARED_FILE = "processor_config.json"
# With Mistral's own config, engines take the processor from the tokenizer's file.
_MISTRAL_FILES = frozenset({"params.json", "tekken.json"})
_PROCESSOR_CODE = re.compile(r"(.*_)?(image_processing|vision_processing|feature_extraction)(_.*)?\.py")


class _Input(NamedTuple):
    """Something other than text that a model may take."""

    name: str
    settings: tuple[str, ...]  # a config that describes an encoder for it has one of these
    encoder: str  # a pattern that the names of that encoder's tensors hold
    sections: tuple[str, ...]  # where transformers 5 nests its settings


_INPUTS = (
    _Input("images", ("vision_config",), r"vis(ion|ual)|image|(^|\.)(vit|vpm)\.", ("image_processor",)),
    _Input(
        "sound",
        ("audio_config", "num_mel_bins"),
        r"audio|speech|(^|\.)encoder\.",
        ("feature_extractor", "audio_processor"),
    ),
)


def check_processor(model: Model, files: Mapping[str, File]) -> Iterator[Fault]:
    """Check that the `files` to be published hold a processor's settings for each encoder that the model has."""
    inputs = _inputs_of(model)
    if not inputs or _prepares_inputs_itself(model, files):
        return
    saved = {}
    for name in (_OWN_FILE, _SHARED_FILE):
        try:
            if name in files:
                saved[name] = read_object(files[name])
        except CheckpointError as error:
            yield Fault(
                PROCESSOR_MISSING, f"The processor's settings cannot be read. {error}", name, cause="unreadable"
            )
            return
    if _OWN_FILE in saved:
        return
    for each in inputs:
        if not any(as_object(saved.get(_SHARED_FILE, {}).get(section)) for section in each.sections):
            yield _missing(each, has_shared_file=_SHARED_FILE in saved)


def _missing(taken: _Input, has_shared_file: bool) -> Fault:
    if has_shared_file:
        lack = f"there is no {_OWN_FILE}, and {_SHARED_FILE} has no `{taken.sections[0]}`"
    else:
        lack = f"there is no {_OWN_FILE} or {_SHARED_FILE}"
    return Fault(PROCESSOR_MISSING, f"The model takes {taken.name}, but {lack}.", _OWN_FILE, cause=taken.name)


def _inputs_of(model: Model) -> list[_Input]:
    """The inputs whose encoder is both described and stored. A text-only export often keeps one of the two."""
    if CONFIG not in model.folder.files or _loads_only_its_decoder(model):
        return []
    config = read_object(model.folder.files[CONFIG])
    # The Omni models keep their encoders one level down.
    stated: Json = as_object(config.get("thinker_config")) | config
    names = (*model.linears, *model.tensors)
    return [
        each
        for each in _INPUTS
        if any(stated.get(key) is not None for key in each.settings)
        and any(re.search(each.encoder, name) for name in names)
    ]


def _loads_only_its_decoder(model: Model) -> bool:
    """Whether the config names the class of a wrapper's text decoder, such as Gemma3ForCausalLM."""
    config = model.config
    is_wrapper = config.text is not config or config.family.build is not None
    return is_wrapper and str(config.architecture).endswith("ForCausalLM")


def _prepares_inputs_itself(model: Model, files: Mapping[str, File]) -> bool:
    """Whether loaders may do without transformers' files, as for remote code that has no image processor's class."""
    if files.keys() >= _MISTRAL_FILES:
        return True
    is_remote = model.config.has_remote_code and model.config.family.build is None
    return is_remote and not any(_PROCESSOR_CODE.fullmatch(name) for name in files)
