"""Have vLLM build each model on the meta device, and report its parameters and the cache that its layers ask for.

Runs in vLLM's environment, with each model in a process of its own.
Usage: python measure_in_vllm.py TOOLS CASES.json OUT.json, where TOOLS holds dry_load.py.
A case is [folder, GPU, TP size, whether experts are parallel].
"""

import gc
import re
import sys
from collections import Counter
from functools import partial
from unittest import mock

sys.path.insert(0, sys.argv[1])

import dry_load
import vllm.config.model
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import MambaSpec

build = dry_load.initialize_model
load = dry_load.load
outcome = dry_load.outcome
engine_args = dry_load.EngineArgs
measured = {}


def build_and_measure(config):
    # The CPU platform forces float32 on the recurrent state. On a GPU, the model's config decides.
    config.cache_config.mamba_ssm_cache_dtype = getattr(config.model_config.hf_text_config, "mamba_ssm_dtype", "auto")
    model = build(config)
    measured["parameters"] = parameter_bytes(model)
    measured["context"] = config.model_config.get_and_verify_max_len(None)
    measured.update(cache_of(model, config))
    return model


def parameter_bytes(model):
    """The bytes of the parameters, summed over the layers. A tied one counts once."""
    sizes = Counter()
    for name, parameter in model.named_parameters():
        sizes[re.sub(r"\.\d+\.", ".*.", name)] += parameter.nbytes
    return sizes


def cache_of(model, config):
    """The bytes that a token takes, by its layers' window (0 for none), and those of a sequence's fixed state."""
    by_window = Counter()
    state = 0
    for layer in model.modules():
        if not isinstance(layer, AttentionLayerBase) or getattr(layer, "kv_sharing_target_layer_name", None):
            continue
        if (wanted := layer.get_kv_cache_config(config)) is None:
            continue
        if isinstance(wanted.spec, MambaSpec):
            state += wanted.spec.real_page_size_bytes
            continue
        # By default, a chunked layer keeps the whole context as a full one does.
        window = getattr(wanted.manager_config.params, "sliding_window", None)
        by_window[window or 0] += wanted.spec.real_page_size_bytes // wanted.spec.block_size
    return {"by_window": by_window, "state": state}


def measure(*case):
    load(*case)
    return measured


def outcome_of(case):
    gc.freeze()  # or each child spends most of its time in collecting what vLLM imported
    *where, expert_parallel = case
    dry_load.EngineArgs = partial(engine_args, enable_expert_parallel=expert_parallel)
    return outcome(where)


vllm.config.model.processor_has_attr = lambda *_, **__: False  # Pixtral's processor needs torchvision
dry_load.initialize_model = build_and_measure
dry_load.get_model_loader = mock.Mock()  # the sizes are settled before any weight is read
dry_load.meta_tensors = lambda folder: ()
dry_load.load = measure
dry_load.outcome = outcome_of
dry_load.main(*sys.argv[2:])
