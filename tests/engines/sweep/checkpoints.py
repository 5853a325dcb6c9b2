"""Write the sweep's tiny checkpoints, with NumPy and the safetensors library: none of gptqkit's code."""

import re
import shutil
from functools import cache

import numpy as np
from engines.sweep.recipes import BITS, WIDE_BITS, Modules, label_for
from support import SHARED, load, pack, quantize, read_json, unpack, write_checkpoint

_TOKENIZER_SOURCE = SHARED / "checkpoints" / "gptqmodel-llama-4bit-g128-sym"
_IN_LAYER = re.compile(r"(.*\b(?:layers|h))\.\d+\.")
_TOWER = re.compile(r"visual|vision|audio|projector|connector")
_NOT_LINEAR = re.compile(r"embed(?!.*proj)|norm|\.wte$|\.wpe$|lm_head$")
_LEFT_DENSE = re.compile(r"\.(gate|wg|shared_expert_gate|router(\.\w+)?|in_proj_(a|b|ba)|linear_attn\.[ab]_proj)$")
_ATTENTION_OUTPUT = re.compile(r"(attn|attention)\.(o_proj|out_proj|c_proj|dense)$")
_EXPERTS_INPUTS_FIRST = ("gpt_oss", "llama4_text", "qwen3_vl_moe")
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # of the eight columns in a word


def write_dense(path, model_type):
    """The model as transformers saves it."""
    from engines.sweep.dense_models import describe  # imports torch, which a folder that is built does not need

    config, shapes = describe(model_type)
    _write(path, {name: _dense_values(name, tuple(shape)) for name, shape in shapes.items()}, config)


def write_packed(path, dense_folder, recipe):
    """The dense model with its decoder's projections packed, and its experts apart."""
    config = read_json(dense_folder / "config.json")
    tensors = _with_experts_apart(load(dense_folder), config)
    modules = _linear_modules(tensors, recipe)
    for module in modules.packed:
        outputs, inputs = tensors.pop(f"{module}.weight").shape
        if config["model_type"] == "gpt2":  # its dense weights are [K, N]
            inputs, outputs = outputs, inputs
        bits = WIDE_BITS if module in modules.wide else BITS
        for part, values in _packed_parts(inputs, outputs, bits, recipe).items():
            tensors[f"{module}.{part}"] = values
    _write(path, tensors, config | {"quantization_config": label_for(recipe, modules)})


def _write(path, tensors, config):
    write_checkpoint(path, tensors, config)
    shutil.copyfile(_TOKENIZER_SOURCE / "tokenizer.json", path / "tokenizer.json")
    (path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


@cache
def _noise(shape):
    return 0.05 * np.random.default_rng(0).standard_normal(shape, np.float32)


def _dense_values(name, shape):
    centre = 1 if "norm" in name else 0
    return np.asarray(_noise(shape) + centre, np.float16)


def _linear_modules(tensors, recipe):
    """Sort the linear modules as a quantizer does. A mixed scheme keeps more bits where attention ends."""
    matrices = [name for name, values in sorted(tensors.items()) if name.endswith(".weight") and values.ndim == 2]
    packed = []
    dense_in_layers = []
    dense_elsewhere = []
    for module in (name.removesuffix(".weight") for name in matrices):
        if _NOT_LINEAR.search(module):
            continue
        if _TOWER.search(module) or not _IN_LAYER.match(module):
            dense_elsewhere.append(module)
        elif _LEFT_DENSE.search(module) or any(size % 32 for size in tensors[f"{module}.weight"].shape):
            dense_in_layers.append(module)
        else:
            packed.append(module)
    wide = [module for module in packed if recipe.scheme == "mixed" and _ATTENTION_OUTPUT.search(module)]
    return Modules(packed, wide, dense_in_layers, dense_elsewhere, layers=_IN_LAYER.match(packed[0])[1])


def _with_experts_apart(tensors, config):
    """Give each expert of a stack its own three projections, as the quantizers do. Only the shapes matter here."""
    for stack in [name.removesuffix(".gate_up_proj") for name in tensors if name.endswith("experts.gate_up_proj")]:
        del tensors[f"{stack}.gate_up_proj"]
        down = tensors.pop(f"{stack}.down_proj")
        if config["model_type"] in _EXPERTS_INPUTS_FIRST:
            down = down.swapaxes(1, 2)
        has_biases = tensors.pop(f"{stack}.down_proj_bias", None) is not None
        tensors.pop(f"{stack}.gate_up_proj_bias", None)
        for number, weight in enumerate(down):
            for leaf, values in {"gate_proj": weight.T, "up_proj": weight.T, "down_proj": weight}.items():
                tensors[f"{stack}.{number}.{leaf}.weight"] = values
                if has_biases:
                    tensors[f"{stack}.{number}.{leaf}.bias"] = values[:, 0]
    return tensors


@cache
def _packed_parts(inputs, outputs, bits, recipe):
    """The tensors of one module, in its producer's layout. Modules of one shape share their values and their order."""
    order = np.random.default_rng(inputs).permutation(inputs) if recipe.act_order else None
    is_gptq = recipe.label == "gptq" or (recipe.label == "auto-round" and recipe.sym)
    parts = quantize(_noise((inputs, outputs)), bits, recipe.group_size, recipe.sym, order, v2=not is_gptq)
    if recipe.label == "compressed-tensors":
        return _as_compressed_tensors(parts, recipe)
    if not is_gptq:
        return _as_awq(parts)
    if recipe.label == "auto-round":
        del parts["g_idx"]
    return parts


def _as_compressed_tensors(gptq, recipe):
    shape = [gptq["scales"].shape[1], len(gptq["g_idx"])]
    parts = {"weight_packed": gptq["qweight"].T, "weight_scale": gptq["scales"].T, "weight_shape": np.array(shape)}
    if not recipe.sym:
        parts["weight_zero_point"] = gptq["qzeros"].T
    if recipe.act_order:
        parts["weight_g_idx"] = gptq["g_idx"]
    return parts


def _as_awq(gptq):
    def packed_along_outputs(values):
        interleaved = values.reshape(len(values), -1, len(_AWQ_ORDER))[:, :, _AWQ_ORDER].reshape(values.shape)
        return pack(interleaved.T, BITS).T

    codes = unpack(gptq["qweight"], BITS)
    zeros = unpack(np.ascontiguousarray(gptq["qzeros"].T), BITS).T
    return {"qweight": packed_along_outputs(codes), "qzeros": packed_along_outputs(zeros), "scales": gptq["scales"]}
