"""Checkpoints whose labels vLLM reads in a way of its own, each with the verdict of some releases."""

import damage as d
import numpy as np
from support import LLAMA, edit_json, load, make_checkpoint

import gptqkit

SERVED = "served"
REFUSED = "refused"
QWEN3_MOE = LLAMA | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "head_dim": 64,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}
_MROPE = {"rope_type": "default", "mrope_section": [8, 12, 12]}
QWEN3_VL = {
    "model_type": "qwen3_vl",
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "dtype": "float16",
    "tie_word_embeddings": False,
    "text_config": LLAMA
    | {"model_type": "qwen3_vl_text", "architectures": None, "head_dim": 64, "rope_scaling": _MROPE},
    "vision_config": {
        "depth": 1,
        "num_heads": 2,
        "patch_size": 4,
        "hidden_size": 128,
        "intermediate_size": 256,
        "out_hidden_size": 256,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [],
    },
}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def each(word, change, **settings):
    """Apply a damage to every packed module with this word in its name."""

    def edit(folder):
        modules = [name.removesuffix(".qweight") for name in load(folder) if name.endswith(".qweight")]
        for module in modules:
            if word in module:
                change(module, **settings)(folder)

    return edit


def relabelled(**settings):
    """Put another label in place of GPTQ's."""

    def edit(folder):
        with edit_json(folder / "config.json") as config:
            config["quantization_config"] = {"bits": 4, "group_size": 128, "sym": True} | settings

    return edit


def auto_round(**settings):
    return relabelled(**{"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"} | settings)


def rule(pattern, **settings):
    return d.label(dynamic={pattern: settings})


def _add_tower(tensors):
    shapes = {
        "patch_embed.proj": (128, 3, 2, 4, 4),
        "blocks.0.norm1": (128,),
        "blocks.0.norm2": (128,),
        "blocks.0.attn.qkv": (384, 128),
        "blocks.0.attn.proj": (128, 128),
        "blocks.0.mlp.linear_fc1": (256, 128),
        "blocks.0.mlp.linear_fc2": (128, 256),
        "merger.norm": (128,),
        "merger.linear_fc1": (512, 512),
        "merger.linear_fc2": (256, 512),
    }
    for module, shape in shapes.items():
        tensors[f"model.visual.{module}.weight"] = np.full(shape, 0.1, np.float16)
        tensors[f"model.visual.{module}.bias"] = np.full(shape[0], 0.1, np.float16)
    tensors["model.visual.pos_embed.weight"] = np.full((16, 128), 0.1, np.float16)


DENSE_TOWER = d.tensors(_add_tower)
WIDE_DOWN = each("down_proj", d.packed, bits=8)
WIDE_EXPERTS = each("layers.1.mlp.experts", d.packed, bits=8)
DENSE_EXPERTS = each("layers.1.mlp.experts", d.unpacked)
DENSE_O = each("o_proj", d.unpacked)
PACKED_HEAD = d.packed("lm_head")
HEAD_ENTRY = {"lm_head": {"bits": 4}}
DRAFT = d.add("model.layers.2.self_attn.o_proj.weight", np.zeros((256, 256), np.float16))
DECLARED_HEAD = [PACKED_HEAD, d.label(lm_head=True)]
RULED_DOWN = [WIDE_DOWN, rule("+:.*down_proj", bits=8)]
RULED_EXPERTS = [WIDE_EXPERTS, rule(r"+:.*\.1\.mlp\.experts", bits=8)]
EXCLUDED_EXPERTS = [DENSE_EXPERTS, rule(r"-:.*\.1\.mlp\.experts")]
CT = "compressed-tensors"

# name: config, edits, and the verdict of each release
CASES = {
    "rule under the stored name": (
        QWEN3_VL,
        [DENSE_TOWER, WIDE_DOWN, rule(r"+:model\.language_model\..*down_proj", bits=8)],
        {"0.35.0": REFUSED},
    ),
    "rule under any name": (QWEN3_VL, [DENSE_TOWER, WIDE_DOWN, rule("+:.*down_proj", bits=8)], {"0.35.0": SERVED}),
    "rule for one layer of two": (LLAMA, [WIDE_DOWN, rule(r"+:.*\.0\..*down_proj", bits=8)], {"0.35.0": REFUSED}),
    "rule for experts": (
        QWEN3_MOE,
        RULED_EXPERTS,
        {"0.9.1": REFUSED, "0.9.2": SERVED, "0.35.0": SERVED},
    ),
    "unused act-order rule": (LLAMA, [rule("+:absent", desc_act=True)], {"0.29.0": SERVED, "0.35.0": REFUSED}),
    "dense without a word": (LLAMA, [DENSE_O], {"0.10.2": REFUSED, "0.11.0": SERVED, "0.35.0": SERVED}),
    "head outside the list": (
        LLAMA,
        [PACKED_HEAD, d.label(lm_head=True, modules_in_block_to_quantize=[PROJECTIONS])],
        {"0.10.2": SERVED, "0.35.0": REFUSED},
    ),
    "list with half a fused layer": (
        LLAMA,
        [d.label(modules_in_block_to_quantize=[PROJECTIONS[1:]])],
        {"0.35.0": REFUSED},
    ),
    "dense router": (QWEN3_MOE, [], {"0.10.1": REFUSED, "0.10.2": SERVED, "0.35.0": SERVED}),
    "auto-round head": (LLAMA, [PACKED_HEAD, auto_round(extra_config=HEAD_ENTRY)], {"0.35.0": SERVED}),
    "auto-round head of a wrapper": (
        QWEN3_VL,
        [
            DENSE_TOWER,
            PACKED_HEAD,
            auto_round(extra_config=HEAD_ENTRY, block_name_to_quantize="model.language_model.layers"),
        ],
        {"0.26.0": REFUSED, "0.27.0": SERVED, "0.35.0": SERVED},
    ),
    "auto-round tower without blocks": (QWEN3_VL, [DENSE_TOWER, auto_round()], {"0.34.0": REFUSED, "0.35.0": SERVED}),
    "auto-round backend": (LLAMA, [auto_round(backend="auto_round:gptq:exllamav2")], {"0.35.0": REFUSED}),
}
# name: config, edits, the layout that it is converted to, and edits of the output's label that vLLM 0.35 fails on
CONVERTED = {
    "tower, gptq": (QWEN3_VL, [DENSE_TOWER, *RULED_DOWN], "gptq", {"dynamic": {}}),
    "tower, awq": (QWEN3_VL, [DENSE_TOWER], "awq", {"modules_to_not_convert": ["visual.blocks"]}),
    "tower, ct": (QWEN3_VL, [DENSE_TOWER, *RULED_DOWN, *DECLARED_HEAD], CT, {"ignore": ["re:.*visual.blocks"]}),
    "head, gptq": (LLAMA, [DENSE_O, *DECLARED_HEAD], "gptq", {"lm_head": False}),
    "dense experts, awq": (QWEN3_MOE, EXCLUDED_EXPERTS, "awq", {"modules_to_not_convert": ["mlp.gate"]}),
    "dense experts, ct": (QWEN3_MOE, EXCLUDED_EXPERTS, CT, {"ignore": ["re:.*gate$"]}),
    "wide experts, ct": (QWEN3_MOE, RULED_EXPERTS, CT, {"ignore": []}),
}


def made(folder, config, edits):
    make_checkpoint(folder, config)
    d.together(*edits)(folder)
    return folder


def converted(root, config, edits, layout):
    report = gptqkit.convert(made(root / "source", config, edits), root / "out", to=layout)
    assert report.ok, report.findings
    return root / "out"
