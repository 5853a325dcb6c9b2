"""The names of an adapter's files, and how to tell its folder from a model's."""

import shlex

from gptqkit.formats.adapters.rules import ADAPTER_AS_SOURCE
from gptqkit.formats.containers.json_file import read_object
from gptqkit.formats.faults import CheckpointError, unreadable
from gptqkit.formats.file_names import WORKSPACE_FOLDER, is_weights
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.sources.weight_names import NOT_THE_MODEL

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# In the order in which PEFT and vLLM look for them.
WEIGHTS_NAMES = (ADAPTER_WEIGHTS, "adapter_model.bin", "adapter_model.pt")
# Where in its output a conversion puts the adapter that it carries.
CARRIED_FOLDER = "adapter"
# Older adapters keep the embeddings of added tokens here.
_ADDED_EMBEDDINGS = "new_embeddings"


def refuse_adapter_as_model(folder: Folder) -> None:
    """Raise CheckpointError if what was given as a model is only an adapter."""
    if not _is_only_an_adapter(folder):
        return
    flag = f"--adapter {shlex.quote(folder.title)}"
    if base := _base_model(folder):
        message = f"{folder.title} is a PEFT adapter for {base}, and not a model."
        fix = (
            f"Give the model as the source, or a quantized copy of it: `gptqkit validate {shlex.quote(base)} {flag}`."
            " `convert` takes --adapter too."
        )
    else:
        message = f"{folder.title} is a PEFT adapter, and not a model."
        fix = f"Give `validate` or `convert` the model that it was trained on as the source, and add `{flag}`."
    raise unreadable(ADAPTER_AS_SOURCE, message, fix=fix, cause="an adapter")


def _is_only_an_adapter(folder: Folder) -> bool:
    own = (ADAPTER_CONFIG, *WEIGHTS_NAMES)
    if folder.chosen:
        return folder.chosen in own
    if folder.files.keys().isdisjoint(own) or any(name.startswith(WORKSPACE_FOLDER) for name in folder.files):
        return False
    weights = [name for name in folder.files if "/" not in name and is_weights(name)]
    return all(name.startswith((*NOT_THE_MODEL, _ADDED_EMBEDDINGS)) for name in weights)


def _base_model(folder: Folder) -> str | None:
    """The model that the adapter's config names, if it can be read."""
    if ADAPTER_CONFIG not in folder.files:
        return None
    try:
        base = read_object(folder.files[ADAPTER_CONFIG]).get("base_model_name_or_path")
    except CheckpointError:
        return None
    return base if isinstance(base, str) and base.isprintable() else None
