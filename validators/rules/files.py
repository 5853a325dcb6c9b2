"""Check that the config and the weights are in the files where loaders look for them."""

from collections.abc import Iterator

from gptqkit.formats.architectures import drafts
from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.index_file import SAFETENSORS_INDEX
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rule import FIX_BY_RELABELLING, Cure, Rule, Topic
from gptqkit.formats.sources.suffixes import PICKLE_SUFFIXES
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.rules.subject import Subject

FILE_LAYOUT = Rule(
    "file-layout",
    "warning",
    Topic.FILES,
    explanation="The weights are a pickle or have a custom name. transformers looks only for its own names.",
    why=(
        "transformers looks for model.safetensors, pytorch_model.bin, or an index that names the shards. Weights under"
        " any other name are not found, and the error says that there is no file named model.safetensors. A pickle"
        " (.bin or .pt) may be found, but can run code when it is loaded."
    ),
    example="AutoGPTQ saved the weights as gptq_model-4bit-128g.safetensors.",
    fix="`gptqkit convert SRC DST --to gptq` writes model.safetensors.",
    cured_by=Cure.ANY_CONVERSION,
)
METADATA_MISSING = Rule(
    "metadata-missing",
    "warning",
    Topic.FILES,
    explanation='A safetensors header lacks `format: "pt"`, on which transformers 4 fails.',
    why=(
        "A safetensors header may note which framework wrote the file. transformers 4 reads that note before any"
        " tensor, and stops if it is absent. The weights themselves are sound."
    ),
    example="A script saves the tensors with safetensors' save_file and passes no metadata.",
    fix="`gptqkit convert SRC DST --to gptq` writes a copy that has the entry.",
    cured_by=Cure.ANY_CONVERSION,
)
CONFIG_MISSING = Rule(
    "config-missing",
    "error",
    Topic.CONFIG,
    explanation="There is no config.json, so no engine knows what model the tensors belong to.",
    why=(
        "The weights files hold only named arrays of numbers. config.json says which architecture to build from them,"
        " with how many layers and attention heads. Engines read it first, and stop without it."
    ),
    example="Only the weights and quantize_config.json were uploaded.",
    fix="Copy config.json and the tokenizer from the model that was quantized.",
)
CONFIG_LOCATION = Rule(
    "config-location",
    "warning",
    Topic.CONFIG,
    explanation="The quantization settings are not in config.json, the only place where most engines look.",
    why=(
        "Early quantizers wrote their settings only to a file of their own. Most engines now look under"
        " `quantization_config` in config.json. One that finds nothing there takes the model for unquantized, and fails"
        " on tensors such as qweight or skips them."
    ),
    example=(
        "A model from 2023 has `bits` and `group_size` in quantize_config.json, and its config.json is that of the"
        " original model."
    ),
    fix=FIX_BY_RELABELLING,
    cured_by=Cure.ANY_CONVERSION,
)

_UNSHARDED = "model.safetensors"
_STANDARD_NAMES = frozenset({_UNSHARDED, "pytorch_model.bin"})


def check_config_files(subject: Subject) -> Iterator[Fault]:
    """Check that config.json is there, and that it has quantization settings if and only if a module is packed."""
    model = subject.model
    if CONFIG not in model.folder.files:
        yield Fault(CONFIG_MISSING, "There is no config.json.", CONFIG)
    if model.layout.is_workspace:
        return

    quantization = model.quantization
    if model.linears and not quantization.copies:
        message = "The tensors are packed, but no config has quantization settings."
        yield Fault(CONFIG_TENSOR_MISMATCH, message, CONFIG, config_only=True, cause="no quantization settings")
    elif quantization.copies and CONFIG not in quantization.copies:
        yield Fault(CONFIG_LOCATION, "config.json has no `quantization_config`.", quantization.file)

    all_dense = model.complete and not model.linears and not model.unreadable
    if model.layout.is_packed and all_dense:
        message = f"The config says {model.layout.name}, but no module is packed."
        fix = "Remove the quantization settings."
        yield Fault(CONFIG_TENSOR_MISMATCH, message, quantization.file, fix=fix, cause="nothing packed")


def check_weight_files(subject: Subject) -> Iterator[Fault]:
    """Check that the weights are safetensors files that transformers can find and open."""
    model = subject.model
    if model.layout.is_workspace:
        return
    for name, metadata in model.weight_files.items():
        if name.endswith(PICKLE_SUFFIXES):
            yield Fault(FILE_LAYOUT, "The weights are a pickle.", name, cause="pickle")
        elif "format" not in metadata:
            yield Fault(METADATA_MISSING, "The header has no `format` entry.", name)

    # A pickle is reported above, and the same conversion cures its name.
    pickled = any(name.endswith(PICKLE_SUFFIXES) for name in model.weight_files)
    if not pickled and not has_standard_names(model):
        first = next(iter(model.weight_files))
        message = "The weights file is not named model.safetensors, and no index names it."
        yield Fault(FILE_LAYOUT, message, first, cause="custom name")


def check_second_files(subject: Subject) -> Iterator[Fault]:
    """Check that transformers, which reads model.safetensors alone where there is no index, misses nothing."""
    model = subject.model
    if _UNSHARDED not in model.weight_files or SAFETENSORS_INDEX in model.folder.files:
        return
    if len(model.weight_files) == 1:
        return
    parts = subject.blueprint.parts if subject.blueprint else []
    # transformers drops draft layers wherever they lie.
    draft_roots = tuple(f"{root}." for part in parts if part.title == drafts.TITLE for root in part.roots)
    stored: dict[str, Linear | Tensor] = {**model.linears, **model.tensors}
    needed = {module.file for name, module in stored.items() if not name.startswith(draft_roots)}
    for name in model.weight_files:
        if name != _UNSHARDED and name in needed:
            message = f"No index names it, so transformers reads {_UNSHARDED} alone. vLLM and SGLang read both."
            yield Fault(FILE_LAYOUT, message, name, cause="no index")


def has_standard_names(model: Model) -> bool:
    """Whether transformers finds the weights, by one of its own file names or through an index."""
    if not model.weight_files:
        return True
    indexed = any(f"{name}.index.json" in model.folder.files for name in _STANDARD_NAMES)
    return indexed or not _STANDARD_NAMES.isdisjoint(model.weight_files)


CHECKS = (check_config_files, check_weight_files, check_second_files)
