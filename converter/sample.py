"""A made-up Llama checkpoint in plain GPTQ, for the demo and the benchmarks."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from gptqkit.converter.shards import DEFAULT_SHARD_SIZE, lay_out, parse_size
from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.table import build_blueprint
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dtypes import FLOAT16, Array, Shape
from gptqkit.formats.layer import Groups, Layer, Spec, in_order
from gptqkit.formats.layouts.registry import LAYOUTS
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.tensor import ComputedTensor, row_ranges

SMALL_LLAMA: Json = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}


def write_sample(
    path: Path, config: Json, bits: int = 4, group_size: int = 128, symmetric: bool = True, act_order: bool = False
) -> None:
    """Random weights, the same on every run."""
    blueprint = build_blueprint(ModelConfig(config))
    assert blueprint is not None
    model, shapes = (
        Model(Folder("sample", {}), LAYOUTS["gptq"], ModelConfig(config), QuantizationConfig()),
        dict(blueprint.tensors),
    )
    for name, (inputs, outputs, *_) in blueprint.projections.items():
        if roles.is_head(name) or roles.is_router(name):
            shapes[f"{name}.weight"] = (outputs, inputs)
        else:
            spec = Spec(bits, inputs, outputs, group_size, FLOAT16, symmetric, act_order)
            groups = partial(_groups, name, spec)
            model.linears[name] = Linear(name, spec, groups, partial(_layer, name, spec), lambda part: None)
    model.tensors = {name: ComputedTensor(FLOAT16, x, None, partial(_values, name, x)) for name, x in shapes.items()}
    encoding = LAYOUTS["gptq"].encode(model, 1)
    shards, index = lay_out(encoding, parse_size(DEFAULT_SHARD_SIZE))
    for shard in shards:
        shard.create(path)
        shard.write(shard.jobs, path)
    for name, content in (encoding.documents | index).items():
        (path / name).write_bytes(content)


def _random(name: str) -> np.random.Generator:
    return np.random.default_rng(list(name.encode()))


def _groups(name: str, spec: Spec) -> Groups:
    scales = _random(name).uniform(0.002, 0.008, (spec.groups, spec.outputs)).astype(FLOAT16)
    g_idx = in_order(spec.inputs, spec.group_size)
    zeros = None if spec.symmetric else _random(name).integers(1, 1 << spec.bits, scales.shape, np.int16)
    return Groups(scales, zeros, _random(roles.fused_name(name)).permutation(g_idx) if spec.act_order else g_idx)


def _layer(name: str, spec: Spec) -> Layer:
    scales, zeros, g_idx, *_ = _groups(name, spec)
    codes = _random(name).integers(0, 1 << 32, (spec.inputs * spec.bits // 32, spec.outputs), np.uint32)
    return Layer(spec.bits, codes, scales, zeros, g_idx)


def _values(name: str, shape: Shape) -> Iterator[Array]:
    random = _random(name)
    for start, stop in row_ranges(shape):
        noise = 0.02 * random.standard_normal((stop - start, *shape[1:]), np.float32)
        yield (noise + (len(shape) == 1)).astype(FLOAT16)
