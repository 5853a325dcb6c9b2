"""Read a release of vLLM."""

import ast
from typing import Any

from engine_tables.history import Facts
from engine_tables.python_source import Class, PythonSource, UnreadableError, strings_in

_MODELS = "vllm.model_executor.models"
_QUANTIZATION = "vllm.model_executor.layers.quantization"
# The registry's lists, by the table's word for their use. If an architecture is in several, the first counts.
_REGISTRY_LISTS = {
    "_TEXT_GENERATION_MODELS": "text",
    "_GENERATION_MODELS": "text",
    "_MULTIMODAL_MODELS": "multimodal",
    "_CONDITIONAL_GENERATION_MODELS": "multimodal",
    "_TRANSFORMERS_SUPPORTED_MODELS": "transformers",
    "_SPECULATIVE_DECODING_MODELS": "draft",
    "_EMBEDDING_MODELS": "pooling",
    "_LATE_INTERACTION_MODELS": "pooling",
    "_REWARD_MODELS": "pooling",
    "_CROSS_ENCODER_MODELS": "pooling",
    "_TOKEN_CLASSIFICATION_MODELS": "pooling",
    "_SEQUENCE_CLASSIFICATION_MODELS": "pooling",
}
_KERNEL_MODULES = (
    "vllm.model_executor.kernels.linear",
    f"{_QUANTIZATION}.kernels.mixed_precision",
    f"{_QUANTIZATION}.kernels",
)
_RENAMINGS = ("regex", "substr", "prefix", "suffix")  # in the order in which vLLM applies them
_UNREAD = "unread"


def read_release(source: PythonSource) -> Facts:
    """The release's facts, by topic. `Release.get(topic, key)` gives them back."""
    registry = source.first_of(f"{_MODELS}.registry", _MODELS)
    facts: Facts = {
        # Architecture: the last release that had it, or the plugin that now has it.
        "dropped": _optional(source, [registry], "_PREVIOUSLY_SUPPORTED_MODELS"),
        "moved to plugins": dict.fromkeys(_optional(source, [registry], "_OOT_SUPPORTED_MODELS"), True),
        # The model_types that may not run in float16.
        "no float16": dict.fromkeys(_no_float16(source), True),
        # The model_types whose config it reads with a class of its own, and so without remote code.
        "own configs": dict.fromkeys(_own_configs(source), True),
        "methods": dict.fromkeys(_quantization_methods(source), True),
        # Platform: its kernels for packed linear layers, in the order in which they are tried.
        "kernels": _kernels(source),
        "flags": dict.fromkeys(_flags(source), True),
        "requires": {name: source.requirements.get(name) for name in ("transformers", "compressed-tensors")},
    }
    return facts | _model_facts(source, registry)


def _model_facts(source: PythonSource, registry: str) -> Facts:
    """For each architecture: its use, the class that serves it, its fused modules and its renamings."""
    facts: Facts = {"architectures": {}, "classes": {}, "fused": {}, "renamings": {}}
    for list_name, use in _REGISTRY_LISTS.items():
        for architecture, (module, class_name) in _registered(source, registry, list_name).items():
            if architecture in facts["architectures"]:
                continue
            facts["architectures"][architecture] = use
            facts["classes"][architecture] = f"{module}:{class_name}"
            full_name = module if module.startswith("vllm.") else f"{_MODELS}.{module}"
            facts["fused"][architecture] = _class_fact(source, full_name, class_name, _fused)
            facts["renamings"][architecture] = _class_fact(source, full_name, class_name, _renamings)
    return facts


def _registered(source: PythonSource, registry: str, list_name: str) -> dict[str, list[str]]:
    """One of the registry's lists: each architecture's module and class, without those taken from another list."""
    if not source.defines(registry, list_name):
        return {}
    entries = source.expression(registry, list_name)
    pairs = zip(entries.keys, entries.values, strict=True)
    return {source.evaluate(registry, key): source.evaluate(registry, value) for key, value in pairs if key}


def _class_fact(source: PythonSource, module: str, class_name: str, read: Any) -> Any:
    """A fact of a model's class. None if it is empty, and "unread" if only running the code would show it."""
    try:
        model = source.constant(module, class_name)
        if not isinstance(model, Class):
            return _UNREAD
        return read(source, model) or None
    except UnreadableError:
        return _UNREAD


def _fused(source: PythonSource, model: Class) -> dict[str, list[str]]:
    """Each fused module, with the stored modules that it joins."""
    return source.attribute(model, "packed_modules_mapping")


def _renamings(source: PythonSource, model: Class) -> dict[str, dict[str, str | None]]:
    """How stored names become the engine's, by the kind of match. A name that becomes None is passed over."""
    mapper = source.attribute(model, "hf_to_vllm_mapper") or {}
    return {kind: mapper[f"orig_to_new_{kind}"] for kind in _RENAMINGS if mapper.get(f"orig_to_new_{kind}")}


def _optional(source: PythonSource, modules: list[str], name: str) -> dict[str, Any]:
    """A mapping from the first module that defines it. Empty for a release from before it."""
    for module in modules:
        if source.defines(module, name):
            return source.constant(module, name)
    return {}


def _no_float16(source: PythonSource) -> list[str]:
    return list(_optional(source, ["vllm.config.model", "vllm.config"], "_FLOAT16_NOT_SUPPORTED_MODELS"))


def _own_configs(source: PythonSource) -> list[str]:
    return _keys(source.expression("vllm.transformers_utils.config", "_CONFIG_REGISTRY"))


def _quantization_methods(source: PythonSource) -> list[str]:
    methods = source.expression(_QUANTIZATION, "QUANTIZATION_METHODS")
    if isinstance(methods, ast.Dict):
        return _keys(methods)
    return source.evaluate(_QUANTIZATION, methods)


def _keys(mapping: ast.expr) -> list[str]:
    """The literal keys of a dict, or the keywords of a call that makes one."""
    if isinstance(mapping, ast.Call):
        names = [keyword.arg for keyword in mapping.keywords if keyword.arg]
        return names + [key for keyword in mapping.keywords if not keyword.arg for key in _keys(keyword.value)]
    if isinstance(mapping, ast.Dict):
        return [key.value for key in mapping.keys if isinstance(key, ast.Constant)]
    raise UnreadableError(ast.unparse(mapping))


def _kernels(source: PythonSource) -> dict[str, list[str]]:
    """Older releases have one list for every platform, and the oldest have none."""
    for module in _KERNEL_MODULES:
        if source.defines(module, "_POSSIBLE_KERNELS"):
            listed = source.expression(module, "_POSSIBLE_KERNELS")
            break
    else:
        return {}
    if isinstance(listed, ast.List):
        return {"cuda": _kernel_names(listed), "rocm": _kernel_names(listed)}
    by_platform = {ast.unparse(key): kernels for key, kernels in zip(listed.keys, listed.values, strict=True)}
    return {name: _kernel_names(by_platform[f"PlatformEnum.{name.upper()}"]) for name in ("cuda", "rocm")}


def _kernel_names(classes: ast.List) -> list[str]:
    return [ast.unparse(kernel).removesuffix("LinearKernel") for kernel in classes.elts]


def _flags(source: PythonSource) -> list[str]:
    """Those of the flags that a printed command may use which the release has."""
    wanted = {"--dtype", "--enable-expert-parallel", "--tensor-parallel-size", "--trust-remote-code", "--quantization"}
    return sorted(wanted.intersection(strings_in(source.tree("vllm.engine.arg_utils"))))
