"""The ways in which the sweep quantizes a model, and the label that each producer writes for them."""

import re
from typing import NamedTuple

# What each producer can write.
SCHEMES_BY_LABEL = {
    "gptq": ("sym", "asym", "act-order", "mixed"),
    "auto-round": ("sym", "asym", "mixed"),
    "compressed-tensors": ("sym", "asym", "act-order", "mixed"),
    "awq": ("asym",),
}
SCHEMES = SCHEMES_BY_LABEL["gptq"]
BITS = 4
WIDE_BITS = 8  # of some modules in a mixed scheme


class Recipe(NamedTuple):
    label: str
    scheme: str
    group_size: int

    @property
    def sym(self):
        return self.scheme != "asym"

    @property
    def act_order(self):
        return self.scheme == "act-order"

    def __str__(self):
        return f"{self.label}-{self.scheme}-g{self.group_size}"


class Modules(NamedTuple):
    """A model's linear modules, by what a recipe does with them."""

    packed: list[str]
    wide: list[str]  # those of the packed that have 8 bits
    dense_in_layers: list[str]  # routers and the like
    dense_elsewhere: list[str]  # towers and projectors, but not the head
    layers: str  # the name of the decoder's list of layers


def label_for(recipe, modules):
    """The quantization_config that the recipe's producer writes."""
    return _WRITERS[recipe.label](recipe, modules)


def _gptqmodel(recipe, modules):
    label = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        "bits": BITS,
        "group_size": recipe.group_size,
        "sym": recipe.sym,
        "desc_act": recipe.act_order,
        "lm_head": False,
        "pack_dtype": "int32",
        "meta": {"quantizer": ["gptqmodel:7.7.0"], "static_groups": False, "true_sequential": True},
    }
    if modules.wide:
        label["dynamic"] = {f"+:{pattern}": {"bits": WIDE_BITS} for pattern in _patterns(modules.wide)}
    return label


def _auto_round(recipe, modules):
    label = {
        "quant_method": "auto-round",
        "autoround_version": "0.16.1",
        "packing_format": "auto_round:auto_gptq" if recipe.sym else "auto_round:auto_awq",
        "data_type": "int",
        "bits": BITS,
        "group_size": recipe.group_size,
        "sym": recipe.sym,
        "block_name_to_quantize": modules.layers,
    }
    exceptions = {module: {"bits": 16, "data_type": "float"} for module in modules.dense_in_layers}
    exceptions |= {module: {"bits": WIDE_BITS} for module in modules.wide}
    if exceptions:
        label["extra_config"] = exceptions
    return label


def _llm_compressor(recipe, modules):
    def group(targets, bits):
        weights = {
            "type": "int",
            "num_bits": bits,
            "strategy": "group",
            "group_size": recipe.group_size,
            "symmetric": recipe.sym,
            "actorder": "group" if recipe.act_order else None,
            "dynamic": False,
            "observer": "memoryless_minmax",
        }
        return {"format": "pack-quantized", "targets": targets, "weights": weights, "input_activations": None}

    groups = {"group_0": group(["Linear"], BITS)}
    if modules.wide:
        groups["group_1"] = group([f"re:{pattern}" for pattern in _patterns(modules.wide)], WIDE_BITS)
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [*modules.dense_elsewhere, *modules.dense_in_layers, "lm_head"],
        "kv_cache_scheme": None,
    }


def _auto_awq(recipe, modules):
    # A router is not listed, since its name `gate` would match `gate_proj` too.
    dense = modules.dense_elsewhere + [name for name in modules.dense_in_layers if not name.endswith(".gate")]
    blocks = sorted({re.sub(r"\.\d+\..*", "", name) for name in dense if name not in modules.dense_in_layers})
    leaves = sorted({re.sub(r".*?\.\d+\.", "", name, count=1) for name in dense if name in modules.dense_in_layers})
    return {
        "quant_method": "awq",
        "version": "gemm",
        "bits": BITS,
        "group_size": recipe.group_size,
        "zero_point": True,
        "modules_to_not_convert": blocks + leaves or None,
    }


def _patterns(modules):
    """Expressions that match these modules in any layer, as a person would write them."""
    patterns = set()
    for module in modules:
        pattern = re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(module))
        patterns.add(f"{pattern}$")
    return sorted(patterns)


_WRITERS = {"gptq": _gptqmodel, "auto-round": _auto_round, "compressed-tensors": _llm_compressor, "awq": _auto_awq}
