"""The made-up checkpoints that the benchmarks run on: random weights in the shapes of real models."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

Config = dict[str, Any]

HEAD_SIZE = 128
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


def main(path: str, config: str, quantization: str) -> None:
    from gptqkit.converter.sample import write_sample

    write_sample(Path(path), json.loads(config), **json.loads(quantization))


if __name__ == "__main__":
    main(*sys.argv[1:])
