"""Read a release of transformers. Only the auto mappings and the quantizers' registry are parsed."""

import ast
import re

from engine_tables.history import Facts
from engine_tables.python_source import PythonSource, strings_in

_AUTO = "transformers.models.auto"
# The auto classes that generate text, by their mappings. If a model_type is in several, the first counts.
_GENERATORS = {
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": "CausalLM",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES": "ImageTextToText",
    "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES": "MultimodalLM",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES": "Seq2SeqLM",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES": "SpeechSeq2Seq",
    "MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES": "Vision2Seq",
}
_TOKENIZER_NAME = r"[A-Z]\w*(?:Tokenizer|TokenizerFast|Backend)"


def read_release(source: PythonSource) -> Facts:
    """The release's facts, by topic. `Release.get(topic, key)` gives them back."""
    # An sdist keeps the package under src/, and a wheel at its root.
    code = PythonSource(source.root / "src") if (source.root / "src").is_dir() else source
    return {
        "model types": dict.fromkeys(_model_types(code), True),
        # Model type: the auto class that makes it generate text, without its `AutoModelFor`.
        "generators": _generators(code),
        # The names that `tokenizer_class` can find.
        "tokenizers": dict.fromkeys(_tokenizers(code), True),
        "methods": dict.fromkeys(_methods(code), True),
        "requires": {"tokenizers": source.requirements.get("tokenizers")},
    }


def _model_types(code: PythonSource) -> list[str]:
    modules = [module for module in (f"{_AUTO}.configuration_auto", f"{_AUTO}.auto_mappings") if code.path(module)]
    return [key for module in modules for key in _keys(code.tree(module), "CONFIG_MAPPING_NAMES")]


def _generators(code: PythonSource) -> dict[str, str]:
    tree = code.tree(f"{_AUTO}.modeling_auto")
    found: dict[str, str] = {}
    for mapping, auto_class in _GENERATORS.items():
        for model_type in _keys(tree, mapping):
            found.setdefault(model_type, auto_class)
    return found


def _tokenizers(code: PythonSource) -> set[str]:
    """Those that a model type maps to, and those that the package exports, which it falls back on."""
    names = set(strings_in(code.tree(f"{_AUTO}.tokenization_auto")))
    package = code.root / "transformers"
    for path in [package / "__init__.py", *package.glob("models/*/tokenization_*.py")]:
        names.update(re.findall(f'"({_TOKENIZER_NAME})"', path.read_text(encoding="utf-8")))
    return {name for name in names if re.fullmatch(_TOKENIZER_NAME, name)}


def _methods(code: PythonSource) -> list[str]:
    return _keys(code.tree("transformers.quantizers.auto"), "AUTO_QUANTIZER_MAPPING")


def _keys(tree: ast.Module, name: str) -> list[str]:
    """The literal keys in every statement that assigns this mapping or updates it."""
    keys = []
    for statement in tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=bound)], value=value) if bound == name:
                keys += _literal_keys(value)
            case ast.Expr(value=ast.Call(func=function) as call) if ast.unparse(function) == f"{name}.update":
                keys += _literal_keys(call)
    return keys


def _literal_keys(mapping: ast.expr) -> list[str]:
    """The keys of the dicts and of the lists of pairs in an expression."""
    keys: list[ast.expr | None] = []
    for node in ast.walk(mapping):
        if isinstance(node, ast.Dict):
            keys += node.keys
        elif isinstance(node, ast.List):
            keys += [pair.elts[0] for pair in node.elts if isinstance(pair, ast.Tuple)]
    return [key.value for key in keys if isinstance(key, ast.Constant) and isinstance(key.value, str)]
