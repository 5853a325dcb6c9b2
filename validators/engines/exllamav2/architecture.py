"""Whether exllamav2 has a model's architecture. It loads any that it lacks as Llama, with only a printed warning."""

from collections.abc import Iterator

from gptqkit.formats.model import Model
from gptqkit.validators.engines.objections import Objection, refused, unknown, wrong
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD
from gptqkit.validators.engines.tables import Release

_SOURCE = "architecture.py"
_LLAMA = "LlamaForCausalLM"
_FIRST_LAYER = "model.layers.0."


def check_architecture(model: Model, release: Release) -> Iterator[Objection]:
    """Require the modules that it looks for, and doubt an architecture that it only takes for Llama."""
    architecture = model.config.architecture
    if architecture is None:
        yield refused(ENGINE_CANNOT_LOAD, "exllamav2 needs `architectures` in the config, which has none", "config.py")
    elif not release.has("architectures", architecture):
        yield _taken_for_llama(model, release, architecture).from_table()
    elif missing := _missing_module(model, release, architecture):
        yield refused(ENGINE_CANNOT_LOAD, f"exllamav2 needs {missing}, which is absent", "config.py").from_table()


def _taken_for_llama(model: Model, release: Release, architecture: str) -> Objection:
    lead = f"exllamav2 lacks the architecture {architecture} and loads the model as Llama"
    if missing := _missing_module(model, release, _LLAMA):
        return refused(ENGINE_CANNOT_LOAD, f"{lead}, whose {missing} the checkpoint lacks", _SOURCE)
    read = tuple(f"{_FIRST_LAYER}{names[0]}." for names in release.get("layer modules", _LLAMA))
    for name in model.tensors:
        if name.startswith(_FIRST_LAYER) and name.endswith(".weight") and not name.startswith(read):
            return wrong(ENGINE_CANNOT_LOAD, f"{lead}, which has no {name}", _SOURCE)
    return unknown(f"{lead}, whose tensors fit but which may compute something else", _SOURCE)


def _missing_module(model: Model, release: Release, architecture: str) -> str | None:
    """A module of the first layer that it needs under one of several names, and finds under none."""
    prefix = release.get("prefixes", architecture) or ""
    if release.has("renames tensors", architecture) and not prefix:
        return None  # the table's names are not the stored ones
    for names in release.get("layer modules", architecture):
        spellings: list[str] = [prefix + _FIRST_LAYER + name.replace("*", "0") for name in names]
        if not any(name in model.linears or f"{name}.weight" in model.tensors for name in spellings):
            return spellings[0]
    return None
