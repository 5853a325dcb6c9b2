"""Run dry_load.py, and add to each result what vLLM built: its kernels, its linear layers and its fused modules.

Runs in vLLM's environment, with each model in a process of its own.
Usage: python load_on_stubbed_gpus.py TOOLS CASES.json OUT.json, where TOOLS holds dry_load.py.
"""

import gc
import re
import sys

sys.path.insert(0, sys.argv[1])

import dry_load
from vllm.model_executor.layers.linear import LinearBase

build = dry_load.initialize_model
load = dry_load.load
built = []


def build_and_keep(config):
    built.append(build(config))
    return built[-1]


def load_and_describe(*case):
    gc.freeze()  # collecting what vLLM imported would take longer than the load
    result = load(*case)
    model = built[-1]
    result["fused"] = getattr(model, "packed_modules_mapping", {})
    result["kernels"] = sorted({kernel_of(module) for module in model.modules()} - {None})
    result["layers"] = {
        name: splits_of(layer) for name, layer in model.named_modules() if isinstance(layer, LinearBase)
    }
    return result


def kernel_of(module):
    """The name of the module's quantized kernel, as gptqkit gives it, or None if it has none."""
    method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
    if method is None:
        return None
    experts_backend = getattr(method, "wna16_moe_backend", None) or getattr(method, "wna16_backend", None)
    if experts_backend:
        return f"{experts_backend.value.title()} MoE"
    class_name = type(getattr(method, "kernel", None) or method).__name__
    if re.search("Unquant|KVCache", class_name):
        return None
    return re.sub("^Auto|LinearKernel$|LinearMethod$", "", class_name)


def splits_of(layer):
    """Which sides of a linear layer are divided among the ranks."""
    return {
        "splits_inputs": getattr(layer, "input_size_per_partition", layer.input_size) < layer.input_size,
        "splits_outputs": getattr(layer, "output_size_per_partition", layer.output_size) < layer.output_size,
    }


dry_load.initialize_model = build_and_keep
dry_load.load = load_and_describe
dry_load.main(*sys.argv[2:])
