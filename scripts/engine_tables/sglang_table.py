"""Read a release of SGLang."""

import ast
import re
from collections.abc import Callable, Iterator
from typing import Any

from engine_tables.history import Facts
from engine_tables.python_source import Call, Class, PythonSource, UnreadableError

_MODELS = "sglang.srt.models"
_QUANTIZATION = "sglang.srt.layers.quantization"
_RENAMINGS = ("substr", "prefix", "suffix")  # in the order in which SGLang applies them
_UNREAD = "unread"
_MODEL_TYPE = re.compile(r'^    model_type(?:: str)? = "([\w-]+)"', re.MULTILINE)
# Before 0.5, only the server's extra asked for transformers.
_TRANSFORMERS = re.compile(r"^Requires-Dist: transformers([=<>][^;\n]*)", re.MULTILINE)


def read_release(source: PythonSource) -> Facts:
    """The release's facts, by topic. `Release.get(topic, key)` gives them back."""
    facts: Facts = {
        # Architecture: the file of its class.
        "architectures": {},
        "fused": {},
        "renamings": {},
        # Method: "any" GPU, or only "rocm".
        "methods": _methods(source),
        # The model_types whose config it reads with a class of its own.
        "own configs": dict.fromkeys(_own_configs(source), True),
        "requires": {"transformers": _transformers(source)},
    }
    for model in _entry_classes(source):
        facts["architectures"][model.name] = f"{model.module.removeprefix(f'{_MODELS}.')}.py"
        facts["fused"][model.name] = _class_fact(source, model, _fused)
        facts["renamings"][model.name] = _class_fact(source, model, _renamings)
    return facts


def _entry_classes(source: PythonSource) -> Iterator[Class]:
    """The classes that the registry finds: those that a module of the models' package names as `EntryClass`."""
    for path in sorted(source.root.joinpath(*_MODELS.split(".")).glob("*.py")):
        module = f"{_MODELS}.{path.stem}"
        if source.defines(module, "EntryClass"):
            entry = source.constant(module, "EntryClass")
            yield from entry if isinstance(entry, list) else [entry]


def _class_fact(source: PythonSource, model: Class, read: Callable[[PythonSource, Class], Any]) -> Any:
    """A fact of a model's class. None if it is empty, and "unread" if only running the code would show it."""
    try:
        return read(source, model) or None
    except UnreadableError:
        return _UNREAD


def _fused(source: PythonSource, model: Class) -> dict[str, list[str]]:
    """Each fused module, with the stored modules that it joins."""
    return source.attribute(model, "packed_modules_mapping")


def _renamings(source: PythonSource, model: Class) -> dict[str, dict[str, str | None]]:
    """How it renames the modules that a quantization config lists, by the kind of match."""
    mapper = source.attribute(model, "hf_to_sglang_mapper") or Call()
    return {kind: mapper[f"orig_to_new_{kind}"] for kind in _RENAMINGS if mapper.get(f"orig_to_new_{kind}")}


def _methods(source: PythonSource) -> dict[str, str]:
    """The quantization methods that it has on NVIDIA's and AMD's GPUs."""
    methods = {}
    for name in ("BASE_QUANTIZATION_METHODS", "VLLM_QUANTIZATION_METHODS"):
        if source.defines(_QUANTIZATION, name):
            methods |= dict.fromkeys(_dict_keys(source.expression(_QUANTIZATION, name)), "any")
    for statement in source.tree(_QUANTIZATION).body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "is_hip()":
            methods |= dict.fromkeys(_dict_keys(statement), "rocm")
    return methods


def _dict_keys(code: ast.AST) -> list[str]:
    """The literal keys of every dict in a piece of code."""
    dicts = [node for node in ast.walk(code) if isinstance(node, ast.Dict)]
    return [key.value for node in dicts for key in node.keys if isinstance(key, ast.Constant)]


def _own_configs(source: PythonSource) -> list[str]:
    files = source.root.glob("sglang/srt/configs/*.py")
    return [model_type for path in files for model_type in _MODEL_TYPE.findall(path.read_text(encoding="utf-8"))]


def _transformers(source: PythonSource) -> str:
    (metadata,) = source.root.glob("*.dist-info/METADATA")
    return _TRANSFORMERS.findall(metadata.read_text(encoding="utf-8"))[0]
