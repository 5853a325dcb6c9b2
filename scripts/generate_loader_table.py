"""Write the table of what transformers makes of each family's config.json.

Defaults come from the config classes, and the settings that a model reads from its source code. A test fails while
the table is out of date.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
import json
import re
import textwrap
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.dataclasses import type_validator
from transformers.models.auto import modeling_auto

from gptqkit.formats.architectures.loader_table import TABLE
from gptqkit.formats.architectures.meta_model import quiet_transformers
from gptqkit.formats.architectures.setting_types import TYPE_LETTERS, TYPES_TABLE
from gptqkit.formats.architectures.settings import TOKEN_IDS, is_bookkeeping

Json = dict[str, Any]

# A value that is no family's default, to see where a config class puts it.
MARKER = 12288
# Code that has no part in the logits of a loaded language model.
NOT_INFERENCE = re.compile(
    r"_init_weights|shift_tokens_right|generate|prepare_decoder_input_ids_from_labels|.*SequenceSummary"
    r"|.*For(SequenceClassification|TokenClassification|QuestionAnswering|MultipleChoice)"
)
# transformers' shared code reads these settings for a model that calls these functions.
READ_BY_CALL = {
    "create_sliding_window_causal_mask": "sliding_window",
    "create_chunked_causal_mask": "attention_chunk_size",
}
# The attention functions read these from the module, outside the model's own file.
SHARED_ATTRIBUTES = {"is_causal", "num_key_value_groups"}


def holder_prefix(node: ast.AST) -> str | None:
    """How the table names the settings of this expression. None if it is neither a config nor its rope."""
    if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
        return None
    text = ast.unparse(node)
    if re.search(r"rope_(parameters|params|scaling)\w*(\[\w+\])?$", text):
        return "rope_parameters."
    if re.search(r"config(\(.*\))?$", text):
        return ""
    return None


@dataclasses.dataclass
class Read:
    """One place where code reads a setting, and what it takes if the setting is absent."""

    key: str
    fallback: ast.expr | None = None


def read_at(node: ast.AST) -> Read | None:
    """The read that this node is, if any: config.key, rope["key"], rope.get("key") or getattr(config, "key")."""
    match node:
        case ast.Attribute(value=holder, attr=key, ctx=ast.Load()) if holder_prefix(holder) == "":
            return Read(key)
        case ast.Subscript(value=holder, slice=ast.Constant(value=str(key))):
            rest = []
        case ast.Call(func=ast.Attribute(value=holder, attr="get"), args=[ast.Constant(value=str(key)), *rest]):
            pass
        case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[holder, ast.Constant(value=str(key)), *rest]):
            pass
        case _:
            return None
    prefix = holder_prefix(holder)
    if prefix is None:
        return None
    return Read(prefix + key, next(iter(rest), None))


def inference_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Every node below this one that can bear on logits."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.ClassDef) and NOT_INFERENCE.fullmatch(child.name):
            continue
        if is_padding_argument(node, child):
            continue
        yield child
        yield from inference_nodes(child)


def is_padding_argument(call: ast.AST, argument: ast.AST) -> bool:
    """Whether this tells a token embedding which row pads. That only keeps the row from being trained."""
    if not isinstance(call, ast.Call):
        return False
    is_embedding = re.search(r"(nn\.|Word)Embedding$", ast.unparse(call.func))
    return bool(is_embedding and re.search(r"padding_idx|pad_token_id", ast.unparse(argument)))


@functools.cache
def reads_in(folder: Path) -> list[Read]:
    """The reads in a family's model code, but for those that only fill an attribute that nothing uses."""
    nodes = []
    for file in sorted(folder.glob("modeling_*.py")):
        nodes += inference_nodes(ast.parse(file.read_text()))
    used = set(SHARED_ATTRIBUTES)
    for node in nodes:
        match node:
            case ast.Attribute(attr=name, ctx=ast.Load()) if read_at(node) is None:
                used.add(name)
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=str(name)), *_]):
                used.add(name)

    reads = []
    unused = set()
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Attribute(value=ast.Name(id="self"), attr=name)]) if name not in used:
                unused.add(node.value)
            case ast.Name(id=name) if name in READ_BY_CALL:
                reads.append(Read(READ_BY_CALL[name]))
        if node not in unused and (read := read_at(node)):
            reads.append(read)
    return reads


def fallbacks_of(reads: list[Read]) -> Json:
    """The settings that the code gives one constant value wherever they are absent."""
    written: dict[str, set[str]] = {}
    for read in reads:
        if read.fallback is not None:
            written.setdefault(read.key, set()).add(ast.unparse(read.fallback))
    fallbacks = {}
    for key, texts in sorted(written.items()):
        if len(texts) > 1:
            continue
        try:
            fallbacks[key] = ast.literal_eval(texts.pop())
        except ValueError:
            continue  # it is computed
    return fallbacks


def own_methods(config_class: type) -> list[ast.AST]:
    """The code by which a config class fills itself in, without its checks."""
    methods = []
    for name in ("__post_init__", "convert_rope_params_to_dict"):
        method = getattr(config_class, name)
        if method is not getattr(transformers.PreTrainedConfig, name):
            methods.append(ast.parse(textwrap.dedent(inspect.getsource(method))))
    return methods


def methods_read(config_class: type, keys: set[str]) -> list[ast.AST]:
    """The config class's own properties and methods among the names that a model reads."""
    methods = []
    for key in keys:
        member = getattr(config_class, key, None)
        function = getattr(member, "fget", member)
        if inspect.isfunction(function) and not hasattr(transformers.PreTrainedConfig, key):
            methods.append(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return methods


def inputs_of(methods: list[ast.AST]) -> set[str]:
    """The settings from which a config class derives others."""
    inputs = set()
    for method in methods:
        for node in ast.walk(method):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), attr=key, ctx=ast.Load()):
                    inputs.add(key)
                case ast.Call(func=ast.Attribute(value=ast.Name(id="kwargs")), args=[ast.Constant(value=key), *_]):
                    inputs.add(key)
                case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=key), *_]):
                    inputs.add(key)
    return inputs


def defaults_of(config_class: type) -> Json:
    """The declared defaults. One that the class derives from other settings is null."""
    common = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    defaults = {}
    for field in dataclasses.fields(config_class):
        if field.name in common or is_bookkeeping(field.name):
            continue
        if field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    return defaults


def built(config_class: type, **settings: Any) -> Any:
    """The config of these settings, or None if the class refuses them."""
    try:
        return config_class(**settings)
    except Exception:  # each class raises what it likes
        return None


def rope_from(config_class: type, **settings: Any) -> Json:
    return dict(getattr(built(config_class, **settings), "rope_parameters", None) or {})


def rope_facts(config_class: type, methods: list[ast.AST]) -> Json:
    """What the class takes for rotary settings that are absent."""
    if "rope_parameters" not in defaults_of(config_class):
        return {}
    local = rope_from(config_class, rope_local_base_freq=MARKER).get("sliding_attention") or {}
    if local.get("rope_theta") == MARKER:
        by_layer_type = rope_from(config_class)
        return {
            "rope_defaults": {"rope_theta": by_layer_type["full_attention"]["rope_theta"]},
            "local_theta": by_layer_type["sliding_attention"]["rope_theta"],
        }
    plain = rope_from(config_class, rope_parameters={"rope_type": "default"})
    defaults = {key: plain[key] for key in ("rope_theta", "partial_rotary_factor") if plain.get(key) is not None}
    unstated = rope_from(config_class, rope_theta=MARKER)
    if unstated == plain | {"rope_theta": MARKER}:
        unstated = {}
    return {
        "rope_defaults": defaults,
        # Sorted, since some config classes take their layer types from a set.
        "unstated_rope": {key: unstated[key] for key in sorted(unstated) if unstated[key] != MARKER},
        "has_usual_rope": not any("rope" in ast.unparse(method) for method in methods),
    }


def parts_of(config_class: type) -> dict[str, str]:
    """The model_type that each nested config has unless it names its own."""
    return {key: spec.model_type for key, spec in config_class.sub_configs_defaults.items() if spec.model_type}


def entry_of(config_class: type) -> Json:
    """One family's line of the table, without what is empty."""
    reads = reads_in(Path(inspect.getfile(config_class)).parent)
    aliases = config_class.attribute_map
    read_keys = {aliases.get(read.key, read.key) for read in reads}
    read_keys |= inputs_of(methods_read(config_class, read_keys))
    methods = own_methods(config_class)
    text = getattr(built(config_class, vocab_size=MARKER), "text_config", None)
    fallbacks = fallbacks_of(reads)
    entry = {
        "defaults": defaults_of(config_class),
        "aliases": aliases,
        "parts": parts_of(config_class),
        "takes_flat_text": getattr(text, "vocab_size", None) == MARKER,
        "reads": sorted(key for key in read_keys if not is_bookkeeping(key)),
        "inputs": sorted(inputs_of(methods) - read_keys),
        "fallbacks": {key: fallbacks[key] for key in fallbacks if key not in TOKEN_IDS and not is_bookkeeping(key)},
        **rope_facts(config_class, methods),
    }
    return {key: value for key, value in entry.items() if value}


def config_classes() -> dict[str, type]:
    """Every language model's config class, and those of its parts, by model_type."""
    model_types = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    classes = {name: transformers.CONFIG_MAPPING[name] for name in sorted(model_types)}
    waiting = list(classes.values())
    while waiting:
        for spec in waiting.pop().sub_configs_defaults.values():
            if not spec.model_type or spec.model_type in classes:
                continue
            part = spec.config_class
            if not issubclass(part, transformers.PreTrainedConfig):
                part = transformers.CONFIG_MAPPING[spec.model_type]
            classes[spec.model_type] = part
            waiting.append(part)
    return classes


def literals_in(annotation: Any) -> list[Any]:
    """The values that a type annotation lists, at any depth."""
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [value for inner in typing.get_args(annotation) for value in literals_in(inner)]


def letters_of(field: dataclasses.Field[Any]) -> str:
    """The JSON types of which the field takes some value."""
    letters = set()
    for value in (*(json_type() for json_type in TYPE_LETTERS), *literals_in(field.type)):
        with contextlib.suppress(TypeError):
            type_validator(field.name, value, field.type)
            letters.add(TYPE_LETTERS[type(value)])
    # An empty object or list says nothing about a type that needs certain items.
    if re.search(r"Parameters|dict|Dict|Config", str(field.type)):
        letters.add(TYPE_LETTERS[dict])
    if re.search(r"list|tuple|Sequence", str(field.type)):
        letters.add(TYPE_LETTERS[list])
    return "".join(sorted(letters))


def types_of(config_class: type) -> Json:
    """The JSON types of each of the class's own settings that it checks."""
    common = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    checked = config_class.__validators__.keys() - common
    return {field.name: letters_of(field) for field in dataclasses.fields(config_class) if field.name in checked}


def table_text(entry: Callable[[type], Json] = entry_of) -> str:
    """A table as JSON, with a line for each family."""
    with quiet_transformers():
        entries = {name: entry(config_class) for name, config_class in sorted(config_classes().items())}
    lines = [f'"{name}":{json.dumps(entry, separators=(",", ":"))}' for name, entry in entries.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(table_text())
    TYPES_TABLE.write_text(table_text(types_of))
