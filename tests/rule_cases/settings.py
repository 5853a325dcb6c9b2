"""Damage to the config files, and quantization settings that the tensors contradict."""

import damage as d
from rule_cases.case import CONFIG, Damage, Sound
from support import DOWN, Q_PROJ

MISMATCH = "config-tensor-mismatch"
OWN_FILE = "quantize_config.json"
ALL_DOWNS_DENSE = d.together(d.unpacked(DOWN), d.unpacked("model.layers.1.mlp.down_proj"))
DOWNS_EXCLUDED = d.label(dynamic={r"-:.*down_proj": {}})
QKV_IN_8_BITS = d.together(*(d.packed(f"model.layers.0.self_attn.{part}_proj", bits=8) for part in "qkv"))
# vLLM matches qkv_proj, which only the second of these does.
RULE_FOR_STORED_NAMES = d.label(dynamic={r".*\.0\..*\.[qkv]_proj": {"bits": 8}})
RULE_FOR_FUSED_NAME_TOO = d.label(dynamic={r".*\.0\..*[qkv]_proj": {"bits": 8}})

DAMAGE = {
    "no config.json": Damage(
        d.together(d.label_in_own_file(keep=False), d.remove(CONFIG)), "config-missing", file=CONFIG
    ),
    "a rotation": Damage(d.label(rotation="hadamard"), "quantization-key-unknown", "unknown: rotation", file=CONFIG),
    "config.json cut short": Damage(
        d.rewrite(CONFIG, lambda data: data[:-1]), "config-invalid", "not JSON", file=CONFIG
    ),
    "bits in words": Damage(
        d.label(bits="four"), "config-invalid", "mistyped bits", file=CONFIG, data={"value": "four"}
    ),
    "two copies that disagree": Damage(
        d.label_in_own_file(keep=True, group_size=64),
        "config-conflict",
        "group_size",
        file=OWN_FILE,
        data={"value": 64, "other_file": CONFIG, "other_value": 128},
    ),
    "settings only in their own file": Damage(d.label_in_own_file(keep=False), "config-location", file=OWN_FILE),
    "no quantization settings": Damage(
        d.without_quantization_settings, MISMATCH, "no quantization settings", file=CONFIG
    ),
    "wrong bits": Damage(d.label(bits=8), MISMATCH, "bits", f"{Q_PROJ}.qweight", data={"stated": 8, "found": 4}),
    "wrong group size": Damage(
        d.label(group_size=64), MISMATCH, "group_size", f"{Q_PROJ}.scales", data={"stated": 64, "found": 128}
    ),
    "wrong pack_dtype": Damage(
        d.label(pack_dtype="int16"),
        MISMATCH,
        "pack_dtype",
        f"{Q_PROJ}.qweight",
        data={"stated": "int16", "found": "int32"},
    ),
    "wrong sym": Damage(
        d.label(sym=True), MISMATCH, "sym", f"{Q_PROJ}.qzeros", data={"stated": True, "found": False}, base="asymmetric"
    ),
    "one odd zero point under sym": Damage(
        d.assign(f"{Q_PROJ}.qzeros", (0, 0), 0x77777737),
        MISMATCH,
        "damaged zero points",
        f"{Q_PROJ}.qzeros",
        data={"share": 1 / 512},
    ),
    "wrong desc_act": Damage(
        d.label(desc_act=False),
        MISMATCH,
        "desc_act",
        f"{Q_PROJ}.g_idx",
        data={"stated": False, "found": True},
        base="act-order",
    ),
    "wrong bits in a dynamic rule": Damage(
        d.label(dynamic={r".*down_proj": {"bits": 8}}),
        MISMATCH,
        "bits for some modules",
        f"{DOWN}.qweight",
        data={"stated": 8, "found": 4},
    ),
    "GPTQ tensors called AWQ": Damage(d.label(quant_method="awq"), MISMATCH, "GPTQ's shapes", f"{DOWN}.qweight"),
    "a packed module off the list": Damage(
        d.label(modules_in_block_to_quantize=[["self_attn.q_proj"]]),
        "module-list-mismatch",
        "not in the module list",
        f"{DOWN}.qweight",
    ),
    "a packed module excluded": Damage(
        DOWNS_EXCLUDED, "module-list-mismatch", "excluded by dynamic", f"{DOWN}.qweight"
    ),
    "one dense module": Damage(d.unpacked(DOWN), "module-list-mismatch", "dense among packed", f"{DOWN}.weight"),
    "dense in every layer": Damage(ALL_DOWNS_DENSE, "module-unlisted", tensor=f"{DOWN}.weight"),
    "a dynamic rule that vLLM misses": Damage(
        d.together(QKV_IN_8_BITS, RULE_FOR_STORED_NAMES),
        "dynamic-rules",
        tensor="model.layers.0.self_attn.k_proj.qweight",
        data={"served": "model.layers.0.self_attn.qkv_proj"},
    ),
    "needless desc_act": Damage(d.label(desc_act=True), "desc-act-needless", tensor=f"{Q_PROJ}.g_idx"),
}

SOUND = {
    "two copies of the settings that agree": Sound(d.label_in_own_file(keep=True)),
    "symmetric data labelled asymmetric": Sound(d.label(sym=False)),
    "excluded dense modules": Sound(d.together(ALL_DOWNS_DENSE, DOWNS_EXCLUDED)),
    "mixed bits by rule": Sound(d.together(QKV_IN_8_BITS, RULE_FOR_FUSED_NAME_TOO)),
}
