"""The made-up checkpoints that the benchmarks run on: random weights in the shapes of real models."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

Config = dict[str, Any]

HEAD_SIZE = 128
INDEX = "model.safetensors.index.json"
LAYERS_IN_A_SHARD = 4
LLAMA_7B: Config = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "num_hidden_layers": 10,
    "vocab_size": 512,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}

FOUR_GIGABYTES = LLAMA_7B | {"num_hidden_layers": 38}
ONE_405B_LAYER = LLAMA_7B | {
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "num_hidden_layers": 1,
}


def moe_config(*, hidden: int, width: int, experts: int, layers: int) -> Config:
    """The config of a Qwen3-MoE with `experts` MLPs of `hidden` by `width` in each layer."""
    return LLAMA_7B | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": hidden,
        "num_attention_heads": hidden // HEAD_SIZE,
        "num_key_value_heads": 1,
        "moe_intermediate_size": width,
        "num_experts": experts,
        "num_experts_per_tok": 8,
        "num_hidden_layers": layers,
    }


LARGE_EXPERTS = moe_config(hidden=2048, width=768, experts=128, layers=3)
SMALL_EXPERTS = moe_config(hidden=512, width=256, experts=256, layers=16)
MANY_TENSORS = moe_config(hidden=128, width=128, experts=384, layers=61)  # as many as Kimi K2 has


def make(path: Path, config: Config = LLAMA_7B, **quantization: object) -> Path:
    """Write a GPTQ checkpoint at `path`, unless an earlier run left one there.

    Another process writes it, because a measured child's peak memory starts from its parent's.
    """
    if not (path / "config.json").exists():
        subprocess.run([sys.executable, __file__, path, json.dumps(config), json.dumps(quantization)], check=True)
    return path


def make_sharded(path: Path, config: Config, **quantization: object) -> Path:
    """As `make`, but saved as quantizers save a large model: by the safetensors library, in shards, with an index."""
    if not (path / INDEX).exists():
        make(path, config, **quantization)
        subprocess.run([sys.executable, __file__, "--shard", path], check=True)
    return path


def shard(path: Path) -> None:
    """Replace the checkpoint's one weights file by a shard for every few layers."""
    from safetensors.numpy import load_file, save_file

    single = path / "model.safetensors"
    shards: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, values in load_file(single).items():
        layer = re.search(r"layers\.(\d+)", name)
        shards[int(layer[1]) // LAYERS_IN_A_SHARD if layer else 0][name] = values
    weight_map = {}
    for number, tensors in shards.items():
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        save_file(tensors, path / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    (path / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2, sort_keys=True))
    single.unlink()


def write(path: str, config: str, quantization: str) -> None:
    from gptqkit.converter.sample import write_sample

    write_sample(Path(path), json.loads(config), **json.loads(quantization))


if __name__ == "__main__":
    if sys.argv[1] == "--shard":
        shard(Path(sys.argv[2]))
    else:
        write(*sys.argv[1:])
