"""Qwen3-VL-MoE's dense experts, which are stacked in two orders."""

import numpy as np
import pytest
from family_cases.llama_like import EXPERTS, decoder
from support import edit_tensors, make_checkpoint, rules

import gptqkit

CONFIG = decoder("qwen3_vl_moe_text", **EXPERTS, num_experts=3, tie_word_embeddings=False).config
BLOCK = "model.layers.1.mlp.experts"


@pytest.mark.parametrize(
    ("gate_up", "down", "is_sound"),
    [
        ((3, 128, 192), (3, 96, 128), True),
        ((3, 192, 128), (3, 128, 96), True),
        ((2, 128, 192), (2, 96, 128), False),
        ((3, 128, 192), (3, 64, 128), False),
    ],
)
def test_either_order_passes_and_no_other_shape(tmp_path, gate_up, down, is_sound):
    folder = make_checkpoint(tmp_path / "model", CONFIG, group_size=32)
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.startswith(BLOCK)]:
            del tensors[name]
        tensors[f"{BLOCK}.gate_up_proj"] = np.ones(gate_up, np.float16)
        tensors[f"{BLOCK}.down_proj"] = np.ones(down, np.float16)
    assert bool(rules(gptqkit.validate(folder, headers_only=True), "error")) != is_sound
