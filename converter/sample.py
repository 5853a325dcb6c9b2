"""A made-up Llama checkpoint in plain GPTQ, for the demo and the benchmarks."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from gptqkit.converter.options import DEFAULT_SHARD_SIZE
from gptqkit.converter.shards import lay_out, parse_size
from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.table import build_blueprint
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.dtypes import FLOAT16, Array, Shape
from gptqkit.formats.layer import Groups, Layer, Spec, in_order
from gptqkit.formats.layouts.gptq import GPTQ
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.tensor import ComputedTensor, Tensor, row_ranges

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
# About the sizes that a trained model has.
_SMALLEST_SCALE = 0.002
_LARGEST_SCALE = 0.008
_WEIGHT_DEVIATION = 0.02


def write_sample(
    path: Path, config: Json, bits: int = 4, group_size: int = 128, symmetric: bool = True, act_order: bool = False
) -> None:
    """Write a checkpoint for `config` with random weights, the same on every run."""
    model_config = ModelConfig(config)
    blueprint = build_blueprint(model_config)
    assert blueprint is not None, "the config is of a known family"
    linears = {}
    tensors = {name: _random_tensor(name, shape) for name, shape in blueprint.tensors.items()}
    for name, projection in blueprint.projections.items():
        if roles.is_head(name) or roles.is_router(name):
            tensors[f"{name}.weight"] = _random_tensor(f"{name}.weight", (projection.outputs, projection.inputs))
        else:
            spec = Spec(bits, projection.inputs, projection.outputs, group_size, FLOAT16, symmetric, act_order)
            linears[name] = _random_module(name, spec)
    _write(Model(Folder("sample", {}), GPTQ, model_config, QuantizationConfig(), linears, tensors), path)


def _write(model: Model, path: Path) -> None:
    """Write the model's files directly: there is no source to prove them against."""
    encoding = model.layout.encode(model, tp=1)
    shards, index = lay_out(encoding, parse_size(DEFAULT_SHARD_SIZE))
    for shard in shards:
        shard.create(path)
        for portion in shard.portions():
            shard.write(portion, path)
    for name, content in (encoding.documents | index).items():
        (path / name).write_bytes(content)


def _generator_for(name: str) -> np.random.Generator:
    """Seeded by a name, so that values do not depend on the order in which they are made."""
    return np.random.default_rng(list(name.encode()))


def _random_module(name: str, spec: Spec) -> Linear:
    groups = partial(_random_groups, name, spec)
    layer = partial(_random_layer, name, spec)
    return Linear(name, spec, groups, layer, places=lambda part: None)


def _random_groups(name: str, spec: Spec) -> Groups:
    shape = (spec.groups, spec.outputs)
    scales = _generator_for(name).uniform(_SMALLEST_SCALE, _LARGEST_SCALE, shape).astype(FLOAT16)
    zeros = None
    if not spec.symmetric:
        # From 1, since v1 cannot store a zero point of 0.
        zeros = _generator_for(name).integers(1, 1 << spec.bits, shape, np.int16)
    g_idx = in_order(spec.inputs, spec.group_size)
    if spec.act_order:
        # Modules that engines fuse have the same inputs, so a quantizer gives them the same order.
        g_idx = _generator_for(roles.fused_name(name)).permutation(g_idx)
    return Groups(scales, zeros, g_idx)


def _random_layer(name: str, spec: Spec) -> Layer:
    groups = _random_groups(name, spec)
    words = spec.inputs * spec.bits // 32
    codes = _generator_for(name).integers(0, 1 << 32, (words, spec.outputs), np.uint32)
    return Layer(spec.bits, codes, groups.scales, groups.zeros, groups.g_idx)


def _random_tensor(name: str, shape: Shape) -> Tensor:
    return ComputedTensor(FLOAT16, shape, None, partial(_random_blocks, name, shape))


def _random_blocks(name: str, shape: Shape) -> Iterator[Array]:
    generator = _generator_for(name)
    is_norm = len(shape) == 1
    mean = 1 if is_norm else 0
    for start, stop in row_ranges(shape):
        noise = _WEIGHT_DEVIATION * generator.standard_normal((stop - start, *shape[1:]), np.float32)
        yield (noise + mean).astype(FLOAT16)
