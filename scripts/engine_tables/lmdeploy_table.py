"""Read a release of lmdeploy, which has two engines: TurboMind, and one in PyTorch that it falls back on."""

import ast

from engine_tables.history import Facts
from engine_tables.python_source import PythonSource, strings_in

_PACKED_METHODS = ("awq", "gptq", "compressed-tensors")
_EARLY_GROUP_SIZES = [128]  # an assertion, before the converter had a list for each method


def read_release(source: PythonSource) -> Facts:
    """The release's facts, by topic. `Release.get(topic, key)` gives them back."""
    converter = source.first_of("lmdeploy.turbomind.converter", "lmdeploy.turbomind.deploy.converter")
    methods = _compared_methods(source, converter)
    return {
        # Architecture: the name of the TurboMind reader for it.
        "turbomind architectures": _turbomind_architectures(source),
        "turbomind methods": dict.fromkeys(methods, True),
        "turbomind group sizes": _group_sizes(source, converter, methods),
        "pytorch architectures": dict.fromkeys(_pytorch_architectures(source), True),
        "pytorch linear methods": dict.fromkeys(_compared_methods(source, "lmdeploy.pytorch.nn.linear"), True),
        "pytorch expert methods": dict.fromkeys(_compared_methods(source, "lmdeploy.pytorch.nn.moe"), True),
        "flags": dict.fromkeys({"--trust-remote-code"} & set(strings_in(source.tree("lmdeploy.cli.utils"))), True),
        "requires": {"transformers": source.requirements.get("transformers")},
    }


def _turbomind_architectures(source: PythonSource) -> dict[str, str]:
    call = source.expression("lmdeploy.turbomind.supported_models", "SUPPORTED_ARCHS")
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}


def _pytorch_architectures(source: PythonSource) -> list[str]:
    """The keys of every `MODULE_MAP.update({...})`."""
    architectures = []
    for statement in source.tree("lmdeploy.pytorch.models.module_map").body:
        match statement:
            case ast.Expr(value=ast.Call(func=function, args=[ast.Dict(keys=keys)])):
                if ast.unparse(function) == "MODULE_MAP.update":
                    architectures += map(ast.literal_eval, keys)
    return architectures


def _compared_methods(source: PythonSource, module: str) -> set[str]:
    """The methods that the module has a branch for, as in `quant_method == 'awq'`."""
    methods = set()
    for node in ast.walk(source.tree(module)):
        match node:
            case ast.Compare(left=ast.Name(id="quant_method"), ops=[ast.Eq()], comparators=[ast.Constant(value=name)]):
                methods.add(name)
    return methods


def _group_sizes(source: PythonSource, converter: str, methods: set[str]) -> dict[str, list[int]]:
    packed = methods.intersection(_PACKED_METHODS)
    if not source.defines(converter, "_SUPPORTED_GROUP_SIZES"):
        return dict.fromkeys(packed, _EARLY_GROUP_SIZES)
    sizes = source.constant(converter, "_SUPPORTED_GROUP_SIZES")
    return {method: sorted(sizes[method]) for method in packed}
