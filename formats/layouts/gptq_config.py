"""Write a GPTQ config from the tensors, so that it cannot disagree with them."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gptqkit import __version__
from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.carried_keys import keys_by_module
from gptqkit.formats.model import Model

# How the model was calibrated. No tensor shows these, so they are carried over.
_CARRIED_OVER = ("damp_percent", "true_sequential")
# The names of a wrapped decoder's layers, and those of its head. An engine matches `dynamic` against its own.
_WRAPPED_SPELLINGS = (
    ("model.language_model.layers.", "language_model.model.layers.", "model.layers."),
    ("lm_head", "language_model.lm_head"),
)


class _Precision(NamedTuple):
    """The settings that a `dynamic` rule can give a module."""

    bits: int
    group_size: int


def unpacked_weights(model: Model) -> dict[str, int]:
    """Every module that has a plain `weight`, with that tensor's number of dimensions."""
    weights = {}
    for name, tensor in model.tensors.items():
        if name.endswith(".weight"):
            weights[name.removesuffix(".weight")] = len(tensor.shape)
    return weights


def dense_modules(model: Model) -> list[str]:
    """Unpacked modules that an engine would otherwise expect packed: the matrices in numbered blocks, but routers."""
    matrices = (module for module, dimensions in unpacked_weights(model).items() if dimensions == 2)
    return [module for module in matrices if "*" in roles.wildcard(module) and not roles.is_router(module)]


def gptq_config(model: Model, checkpoint_format: str) -> Json:
    """The `quantization_config` of a GPTQ checkpoint that holds this model."""
    specs = {name: linear.spec for name, linear in model.linears.items()}
    dense = dense_modules(model)
    usual = _usual_precision(specs)
    quantization: Json = {
        "quant_method": "gptq",
        "checkpoint_format": checkpoint_format,
        "format": checkpoint_format,
        "bits": usual.bits,
        "group_size": usual.group_size,
        # `sym: false` is true of a symmetric layer too, so one flag serves all.
        "sym": all(spec.symmetric for spec in specs.values()),
        "desc_act": any(spec.act_order for spec in specs.values()),
        "lm_head": any(map(roles.is_head, specs)),
    }
    if dynamic := _dynamic_rules(specs, dense, usual, keys_by_module(model)):
        quantization["dynamic"] = _under_every_spelling(dynamic, model)
    if in_block := _module_list(model, dense):
        quantization["modules_in_block_to_quantize"] = [in_block]
    for key in _CARRIED_OVER:
        if key in model.quantization.settings:
            quantization[key] = model.quantization.settings[key]
    quantization["meta"] = provenance(model)
    return quantization


def _usual_precision(specs: Mapping[str, Spec]) -> _Precision:
    """The top-level settings. Experts decide, since some engines give them those whatever the rules say."""
    experts = [spec for name, spec in specs.items() if roles.expert_of(name)]
    counts = Counter((spec.bits, spec.group_size) for spec in experts or specs.values())
    return _Precision(*max(counts, key=counts.__getitem__))


def _dynamic_rules(specs: Mapping[str, Spec], dense: list[str], usual: _Precision, carried: Mapping[str, Json]) -> Json:
    """The `dynamic` rules that exclude the dense modules, and give the unusual ones their own settings.

    `carried` has the unknown keys that the source's rules gave to modules.
    """
    exceptions = defaultdict(list)  # by their settings as JSON text
    for name, spec in specs.items():
        precision = _Precision(spec.bits, spec.group_size)
        if precision != usual or name in carried:
            overrides = precision._asdict() | carried.get(name, {})
            exceptions[json.dumps(overrides)].append(name)
    everything = [*specs, *dense]
    rules: Json = {f"-:{pattern}": {} for pattern in name_patterns(dense, everything)}
    for overrides_text, names in exceptions.items():
        for pattern in name_patterns(names, everything):
            rules[f"+:{pattern}"] = json.loads(overrides_text)
    return rules


def _under_every_spelling(rules: Json, model: Model) -> Json:
    """Widen the rules for a decoder that is or was in a wrapper, since engines rename its modules as they load."""
    config = model.config
    names = [*model.linears, *model.tensors]
    is_wrapper = config.text is not config or config.family.decoder is not None
    if not is_wrapper and not any("language_model." in name for name in model.linears):
        return rules
    for spellings in _WRAPPED_SPELLINGS:
        in_use = [spelling for spelling in spellings if any(name.startswith(spelling) for name in names)]
        if len(in_use) != 1:  # with two, they are different modules
            continue
        stored = f":{re.escape(in_use[0])}"
        either = f":(?:{'|'.join(map(re.escape, spellings))})"
        rules = {rule.replace(stored, either, 1): overrides for rule, overrides in rules.items()}
    return rules


def _module_list(model: Model, dense: list[str]) -> list[str]:
    """`modules_in_block_to_quantize`, where some loader needs it."""
    if not roles.vllm_expects_gate_up_apart(model.decoder_type):
        return _modules_in_block(model.linears, dense) if dense else []
    in_block = _modules_in_block(model.linears, dense)
    fused = [name for name in in_block if roles.leaf(name) == "gate_up_proj"]
    return in_block + [roles.sibling(name, part) for name in fused for part in ("gate_proj", "up_proj")]


def _modules_in_block(packed: Collection[str], dense: list[str]) -> list[str]:
    """The packed modules' names within a block, or nothing if no such list would be true.

    transformers knows no `dynamic`, but takes this list, which can only name a module in every layer at once.
    """
    wildcards = {roles.wildcard(name) for name in packed if not roles.is_head(name)}
    if not wildcards.isdisjoint(map(roles.wildcard, dense)):
        return []
    if any(wildcard.count("*") != 1 for wildcard in wildcards):
        return []
    in_block = sorted({wildcard.partition("*.")[2] for wildcard in wildcards})
    # Loaders match these as substrings.
    if any(fragment in name for name in dense for fragment in in_block):
        return []
    return in_block


def provenance(model: Model) -> Json:
    """The config's `meta`. The quantizer stays on record: GPTQModel loads asymmetric v1 only with its own mark."""
    producer = model.quantization.producer
    quantizer = as_object(model.quantization.settings.get("meta")).get("quantizer")
    if not quantizer and producer.name:
        quantizer = [f"{producer.name}:{producer.version}"]
    meta: Json = {"quantizer": quantizer} if quantizer else {}
    meta["packer"] = f"gptqkit:{__version__}"
    return meta


class _Around(NamedTuple):
    """What stands on either side of the last number in a module's name."""

    before: str
    after: str


def name_patterns(modules: Collection[str], everything: Collection[str]) -> list[str]:
    r"""Anchored patterns for these modules and no others, under their own names and those that engines fuse them to.

    Every number becomes \d+ if that takes in no other module. Failing that the last number does, or else it is listed.
    """
    if not modules:
        return []
    names, others = _with_fused_names(set(modules), everything)
    wildcards_of_others = {roles.wildcard(name) for name in others}
    surroundings_of_others = {_split_at_last_number(name)[0] for name in others}
    patterns = set()
    last_numbers: dict[_Around, list[str]] = defaultdict(list)
    for name in names:
        wildcard = roles.wildcard(name)
        if wildcard in wildcards_of_others:
            around, number = _split_at_last_number(name)
            last_numbers[around].append(number)
        else:
            patterns.add(re.escape(wildcard).replace(r"\*", r"\d+") + "$")
    for around, numbers in last_numbers.items():
        middle = _any_of(numbers) if around in surroundings_of_others else r"\d+"
        patterns.add(re.escape(around.before) + middle + re.escape(around.after) + "$")
    return sorted(patterns)


def _with_fused_names(chosen: set[str], everything: Collection[str]) -> tuple[set[str], set[str]]:
    """The names to match and the names to miss. A fused layer's is matched only if all its members are chosen."""
    names = set(chosen)
    others = set(everything) - chosen
    for served, members in roles.group_by_served_name(everything).items():
        if chosen.issuperset(members):
            names.update(roles.names_in_engines(served))
        else:
            others.update(roles.names_in_engines(served))
    return names, others


def _split_at_last_number(name: str) -> tuple[_Around, str]:
    match = re.fullmatch(r"(.*\.)(\d+)(\..*)", name)
    if match is None:
        return _Around(name, ""), ""
    return _Around(match[1], match[3]), match[2]


def _any_of(numbers: list[str]) -> str:
    """A pattern for these numbers, in their order."""
    if len(numbers) == 1:
        return numbers[0]
    in_order = sorted(numbers, key=lambda number: (len(number), number))
    return f"(?:{'|'.join(in_order)})"
