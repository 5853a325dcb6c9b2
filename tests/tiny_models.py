"""Tiny models that transformers builds and runs, quantized and read by support.py: none of gptqkit's code.

The folders are made once and shared, so copy one before changing it.
"""

import copy
import json
import re
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from support import dequantize, load, quantize, read_json, write_checkpoint

GROUP_SIZE = 32
_CLIPPING_BOUND = 100.0
_TOKENS = 12
_FIRST_TOKEN = 10  # above the special ids of the tiny configs
_LAYER_WEIGHT = re.compile(r"(.*\b(?:layers|h)\.\d+\..*)\.weight")
_TOWER = re.compile(r"visual|vision|audio|projector")
_LEFT_DENSE = re.compile(r"\.(gate|shared_expert_gate|router(\.\w+)?|in_proj_(a|b|ba))$")
_PACKED_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_EXPERTS_INPUTS_FIRST = ("gpt_oss", "llama4", "llama4_text")
_WITH_OWN_INPUT = ("o_proj", "out_proj", "dense", "down_proj", "w2", "c_proj", "fc2", "dense_4h_to_h")


def dense_folder(case):
    """The model of a Tiny as transformers saves it, in float16."""
    return _dense_folder(json.dumps(case.config))


def quantized_folder(case, act_order=False, group_size=GROUP_SIZE, sym=True):
    """The same model with its decoder's projections in 4-bit plain GPTQ, and its experts apart."""
    return _quantized_folder(json.dumps(case.config), act_order, group_size, sym)


def logits(folder):
    """What transformers computes in float32 from a plain-GPTQ or dense folder, for a fixed text."""
    with torch.no_grad():
        tokens = torch.arange(_FIRST_TOKEN, _FIRST_TOKEN + _TOKENS)[None]
        return loaded_model(folder)(input_ids=tokens, use_cache=False).logits[0].numpy()


def loaded_model(folder):
    """The folder as a dense transformers model in float32. No tensor may be missing."""
    config = read_json(folder / "config.json")
    is_v2 = config.pop("quantization_config", {}).get("checkpoint_format") == "gptq_v2"
    tensors = _dequantized(load(folder), config, is_v2)
    tensors = _with_experts_stacked(tensors, config)
    weights = {name: torch.from_numpy(np.array(values, np.float32, order="C")) for name, values in tensors.items()}
    parsed = _parsed(config)
    model, loading = _class_of(parsed).from_pretrained(
        None, config=parsed, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    assert not loading["missing_keys"], loading
    return model.eval()


# Making


@cache
def _workspace():
    """A folder that lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="tiny-models-")


def _new_path():
    return Path(tempfile.mkdtemp(dir=_workspace().name)) / "model"


@cache
def _dense_folder(config_text):
    parsed = _parsed(json.loads(config_text))
    torch.manual_seed(0)
    model = _class_of(parsed)._from_config(parsed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.08)
            else:  # norms and biases begin constant, which would hide a wrong order
                parameter += 0.2 * torch.randn_like(parameter)
        for buffer in model.buffers():
            if buffer.is_floating_point():  # clipping bounds begin infinite, and training makes them finite
                buffer.nan_to_num_(posinf=_CLIPPING_BOUND, neginf=-_CLIPPING_BOUND)
    path = _new_path()
    model.half().save_pretrained(path)
    return path


@cache
def _quantized_folder(config_text, act_order, group_size, sym):
    dense = _dense_folder(config_text)
    config = read_json(dense / "config.json")
    tensors = _with_experts_apart(load(dense), config)
    random = np.random.default_rng(0)
    orders = {}
    for module in _projections(tensors):
        weight = tensors.pop(f"{module}.weight").astype(np.float32)
        if not _is_conv1d(config):
            weight = weight.T
        order = None
        if act_order:  # modules that read the same input share an order, as they do from a real quantizer
            block, _, leaf = module.rpartition(".")
            order = orders.setdefault((block, leaf in _WITH_OWN_INPUT, len(weight)), random.permutation(len(weight)))
        for part, values in quantize(weight, 4, group_size, sym, order).items():
            tensors[f"{module}.{part}"] = values
    config["quantization_config"] = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": group_size,
        "sym": sym,
        "desc_act": act_order,
        "checkpoint_format": "gptq",
    }
    return write_checkpoint(_new_path(), tensors, config)


def _projections(tensors):
    """The linear modules of the decoder's layers that a quantizer packs."""
    modules = []
    for name, values in sorted(tensors.items()):
        match = _LAYER_WEIGHT.fullmatch(name)
        if not match or values.ndim != 2 or _TOWER.search(name) or _LEFT_DENSE.search(match[1]):
            continue
        if "norm" not in name:
            modules.append(match[1])
    return modules


def _parsed(config):
    transformers.logging.disable_progress_bar()
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))


def _class_of(parsed):
    if parsed.architectures:
        return getattr(transformers, parsed.architectures[0])
    if type(parsed) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(parsed)]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(parsed)]


def _is_conv1d(config):
    """Whether the family keeps its dense weights as [K, N]."""
    return config["model_type"] == "gpt2"


# Reading


def _dequantized(tensors, config, is_v2):
    """The tensors with a dense weight in place of each packed module."""
    dense = {name: values for name, values in tensors.items() if name.rpartition(".")[2] not in _PACKED_PARTS}
    for module in (name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")):
        weight = dequantize(tensors, module, is_v2)
        dense[f"{module}.weight"] = weight if _is_conv1d(config) else weight.T
    return dense


# Experts


def _with_experts_apart(tensors, config):
    """Give each expert of a stack its own gate_proj, up_proj and down_proj, as GPTQModel does."""
    tensors = dict(tensors)
    hidden = config.get("text_config", config).get("hidden_size")
    for stack in [name.removesuffix(".gate_up_proj") for name in tensors if name.endswith("experts.gate_up_proj")]:
        gate_up = tensors.pop(f"{stack}.gate_up_proj")
        down = tensors.pop(f"{stack}.down_proj")
        if config["model_type"] in _EXPERTS_INPUTS_FIRST or gate_up.shape[2] != hidden:
            gate_up = gate_up.swapaxes(1, 2)
            down = down.swapaxes(1, 2)
        parts = {"down_proj.weight": down}
        parts["gate_proj.weight"], parts["up_proj.weight"] = _gate_and_up(gate_up, config)
        if f"{stack}.down_proj_bias" in tensors:
            biases = tensors.pop(f"{stack}.gate_up_proj_bias")
            parts["gate_proj.bias"], parts["up_proj.bias"] = _gate_and_up(biases, config)
            parts["down_proj.bias"] = tensors.pop(f"{stack}.down_proj_bias")
        for part, experts in parts.items():
            for number, values in enumerate(experts):
                tensors[f"{stack}.{number}.{part}"] = values
    return tensors


def _gate_and_up(fused, config):
    """Views of the two halves of [experts, 2 * width, ...]. gpt-oss alternates their channels."""
    if config["model_type"] == "gpt_oss":
        return fused[:, 0::2], fused[:, 1::2]
    return np.split(fused, 2, axis=1)


def _with_experts_stacked(tensors, config):
    """The inverse of `_with_experts_apart`. transformers holds every family's experts in stacks."""
    tensors = dict(tensors)

    def take(stack, part):
        experts = []
        while f"{stack}.{len(experts)}.{part}" in tensors:
            experts.append(tensors.pop(f"{stack}.{len(experts)}.{part}"))
        return np.stack(experts)

    def take_fused(stack, part):
        gate = take(stack, f"gate_proj.{part}")
        fused = np.concatenate([gate, gate], axis=1)
        gate_half, up_half = _gate_and_up(fused, config)
        gate_half[:] = gate
        up_half[:] = take(stack, f"up_proj.{part}")
        return fused

    first = ".0.gate_proj.weight"
    for stack in [name.removesuffix(first) for name in tensors if name.endswith(f"experts{first}")]:
        weights = {"gate_up_proj": take_fused(stack, "weight"), "down_proj": take(stack, "down_proj.weight")}
        for part, values in weights.items():
            is_inputs_first = config["model_type"] in _EXPERTS_INPUTS_FIRST
            tensors[f"{stack}.{part}"] = values.swapaxes(1, 2) if is_inputs_first else values
        if f"{stack}.0.down_proj.bias" in tensors:
            tensors[f"{stack}.gate_up_proj_bias"] = take_fused(stack, "bias")
            tensors[f"{stack}.down_proj_bias"] = take(stack, "down_proj.bias")
    return tensors
