"""Write a GPTQ config from the tensors, so that it cannot disagree with them."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gptqkit import __version__
from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.carried_keys import keys_by_module
from gptqkit.formats.layouts.dense_modules import dense_expert_blocks, dense_linears
from gptqkit.formats.layouts.name_patterns import Spellings
from gptqkit.formats.model import Model

# How the model was calibrated. No tensor shows these, so they are carried over.
_CARRIED_OVER = ("damp_percent", "true_sequential")


class _Precision(NamedTuple):
    """The settings that a `dynamic` rule can give a module."""

    bits: int
    group_size: int


def gptq_config(model: Model, checkpoint_format: str) -> Json:
    """The `quantization_config` of a GPTQ checkpoint that holds this model."""
    specs = {name: linear.spec for name, linear in model.linears.items()}
    dense = dense_linears(model) + dense_expert_blocks(model)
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
    if dynamic := _dynamic_rules(model, dense, usual):
        quantization["dynamic"] = dynamic
    if in_block := _module_list(model, dense):
        quantization["modules_in_block_to_quantize"] = [in_block]
    for key in _CARRIED_OVER:
        if key in model.quantization.settings:
            quantization[key] = model.quantization.settings[key]
    quantization["meta"] = provenance(model)
    return quantization


def _usual_precision(specs: Mapping[str, Spec]) -> _Precision:
    """The top-level settings. Experts decide, since some engines give them those whatever the rules say."""
    experts = [spec for name, spec in specs.items() if roles.is_expert(name)]
    counts = Counter((spec.bits, spec.group_size) for spec in experts or specs.values())
    return _Precision(*max(counts, key=counts.__getitem__))


def _dynamic_rules(model: Model, dense: list[str], usual: _Precision) -> Json:
    """The `dynamic` rules that exclude the dense modules, and give the unusual ones their own settings."""
    carried = keys_by_module(model)  # the unknown keys that the source's rules gave to modules
    exceptions = defaultdict(list)  # by their settings as JSON text
    for name, linear in model.linears.items():
        precision = _Precision(linear.spec.bits, linear.spec.group_size)
        if precision != usual or name in carried:
            overrides = precision._asdict() | carried.get(name, {})
            exceptions[json.dumps(overrides)].append(name)
    if not dense and not exceptions:
        return {}
    everything = [*model.linears, *dense]
    spellings = Spellings(model)
    rules: Json = {f"-:{pattern}": {} for pattern in spellings.patterns(dense, everything)}
    for overrides_text, names in exceptions.items():
        for pattern in spellings.patterns(names, everything):
            rules[f"+:{pattern}"] = json.loads(overrides_text)
    return rules


def _module_list(model: Model, dense: list[str]) -> list[str]:
    """`modules_in_block_to_quantize`, where some loader needs it. vLLM builds dense whatever a list leaves out."""
    heads = [roles.leaf(name) for name in model.linears if roles.is_head(name)]
    if roles.vllm_expects_gate_up_apart(model.config.text.model_type):
        listed = _modules_in_block(model.linears, dense) or list(model.linears)
        fused = [name for name in listed if roles.leaf(name) == "gate_up_proj"]
        parts = [roles.sibling(name, part) for name in fused for part in ("gate_proj", "up_proj")]
        return list(dict.fromkeys([*listed, *parts, *heads]))
    if not _shares_a_stack(model.linears, dense):
        return []
    listed = _modules_in_block(model.linears, dense)
    return listed + heads if listed else []


def _shares_a_stack(packed: Collection[str], dense: list[str]) -> bool:
    """Whether some stack of layers has both packed and dense modules. transformers packs nothing outside it."""
    if not dense:
        return False
    dense_stacks = {roles.wildcard(name).partition("*")[0] for name in dense}
    return any(roles.wildcard(name).partition("*")[0] in dense_stacks for name in packed)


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
