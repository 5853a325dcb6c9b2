"""List the linear layers that vLLM builds for each checkpoint, on one of two ranks.

Usage: python layers_in_vllm.py TOOLS OUT.json FOLDER..., where TOOLS holds dry_load.py.
"""

import json
import sys
from pathlib import Path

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
    result = load(*case)
    model = built[-1]
    result["fused"] = model.packed_modules_mapping
    result["layers"] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase):
            result["layers"][name] = {
                "splits_inputs": getattr(layer, "input_size_per_partition", layer.input_size) < layer.input_size,
                "splits_outputs": getattr(layer, "output_size_per_partition", layer.output_size) < layer.output_size,
            }
    return result


dry_load.initialize_model = build_and_keep
dry_load.load = load_and_describe
out = Path(sys.argv[2])
cases = out.with_name("cases.json")
cases.write_text(json.dumps([[folder, "sm80", 2] for folder in sys.argv[3:]]))
dry_load.main(cases, out)
