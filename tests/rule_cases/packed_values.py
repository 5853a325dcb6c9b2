"""Damage to a module's codes, scales, zero points and g_idx, and to the values of plain tensors."""

import damage as d
import numpy as np
from rule_cases.case import K_PROJ, UP, Damage, Sound
from support import BFLOAT16, DOWN, Q_PROJ

CODES, ZEROS, SCALES, G_IDX = (f"{Q_PROJ}.{part}" for part in d.PARTS)
NORM = "model.norm.weight"
WORKSPACE_CONFIG = "triton_models/weights/config.yaml"
# Eight codes at the midpoint.
ZERO_WEIGHTS = np.uint32(0x88888888).view(np.int32)

BY_GPTQMODEL = d.label(meta={"quantizer": ["gptqmodel:7.7.0"]})
CALLED_V1 = d.label(checkpoint_format="gptq")
CALLED_V2 = d.label(checkpoint_format="gptq_v2")
ONE_ALL_ONES_FIELD = d.assign(ZEROS, (0, 0), 0x777777F7)
FIVE_SMEARED_FIELDS = d.assign(ZEROS, (0, 0), np.uint32(0xFFFFF777).view(np.int32))
TINY_BFLOAT16_SCALES = d.replace(SCALES, lambda scales: (scales.astype(np.float32) * 1e-7).astype(BFLOAT16))
K_PROJ_IN_ANOTHER_ORDER = d.replace(f"{K_PROJ}.g_idx", np.flip)

SHAPES = {
    "scales too narrow": Damage(
        d.replace(SCALES, lambda scales: scales[:, :-8]),
        "packing-mismatch",
        "scales: outputs",
        SCALES,
        data={"shape": [2, 248]},
    ),
    "too few zero points": Damage(
        d.replace(ZEROS, lambda zeros: zeros[:1]), "packing-mismatch", "qzeros: groups", ZEROS, data={"shape": [1, 32]}
    ),
    "g_idx too short": Damage(
        d.replace(G_IDX, lambda g_idx: g_idx[:-8]), "packing-mismatch", "g_idx: inputs", G_IDX, data={"shape": [248]}
    ),
    "codes cast to float": Damage(
        d.replace(CODES, lambda codes: codes.astype(np.float32)), "packing-mismatch", "not integers", CODES
    ),
    "a bias of another length": Damage(
        d.replace(f"{Q_PROJ}.bias", lambda bias: bias[:-8]),
        "packing-mismatch",
        "bias shape",
        f"{Q_PROJ}.bias",
        data={"shape": (248,), "outputs": 256},
        base="qwen2",
    ),
    "a scale in Marlin's padding": Damage(
        d.together(d.converted("marlin"), d.assign(f"{DOWN}.marlin_scales", (-1, 0), 1)),
        "padding-not-zero",
        "tile padding",
        f"{DOWN}.marlin_scales",
        base="narrow MLP",
    ),
    "a workspace with two rope bases": Damage(
        d.together(
            d.converted("turbomind"),
            d.rewrite(WORKSPACE_CONFIG, lambda text: text.replace(b"rope_theta: 10000.0", b"rope_theta: 50000.0")),
        ),
        "workspace-invalid",
        "config.yaml: rope_theta",
        file=WORKSPACE_CONFIG,
        data={"expected": 10000.0},
    ),
}

SCALE_VALUES = {
    "a NaN scale": Damage(d.assign(SCALES, (1, 5), np.nan), "bad-scales", "NaN", SCALES, data={"position": [1, 5]}),
    "an infinite scale": Damage(
        d.assign(SCALES, (1, 5), np.inf), "bad-scales", "inf", SCALES, data={"position": [1, 5]}
    ),
    "every scale zero": Damage(d.assign(SCALES, ..., 0), "bad-scales", "all zero", SCALES),
    "a row of zero scales": Damage(
        d.assign(SCALES, 1, 0), "bad-scales", "zero under varied codes", SCALES, data={"lost": 256, "scales": 512}
    ),
    "one zero scale": Damage(
        d.assign(SCALES, (1, 5), 0),
        "scale-underflow",
        "zero under varied codes",
        SCALES,
        data={"lost": 1, "scales": 512},
    ),
    "scales too small for float16": Damage(
        TINY_BFLOAT16_SCALES, "scale-range", "underflow", SCALES, data={"lost": 512}
    ),
    "a scale too large for float16": Damage(
        d.assign(SCALES, (0, 0), 60000), "scale-range", "overflow", SCALES, data={"largest": 60000}
    ),
    "small scales in a bfloat16 model": Damage(
        d.together(TINY_BFLOAT16_SCALES, d.config(dtype="bfloat16")),
        "dtype-mismatch",
        "underflow",
        SCALES,
        data={"lost": 512},
    ),
}

PAYLOAD = {
    "blank codes": Damage(d.assign(CODES, ..., 0), "bad-payload", "blank codes", CODES),
    "constant codes": Damage(
        d.assign(CODES, ..., ZERO_WEIGHTS), "bad-payload", "constant codes", CODES, data={"word": 0x88888888}
    ),
    "a blank stretch of codes": Damage(
        d.assign(CODES, slice(20, None), 0), "bad-payload", "blank stretch", CODES, data={"position": [160, 0]}
    ),
    "blank zero points": Damage(d.assign(ZEROS, ..., 0), "bad-payload", "blank zero points", ZEROS, base="asymmetric"),
    "a NaN in a norm": Damage(d.assign(NORM, 3, np.nan), "non-finite-weight", "NaN", NORM, data={"position": [3]}),
}

ZERO_POINTS = {
    "symmetric v2 called v1": Damage(
        CALLED_V1,
        "zero-convention",
        "checkpoint_format",
        f"{DOWN}.qzeros",
        base="v2",
        data={"stated": "v1", "found": "v2"},
    ),
    "symmetric v1 called v2": Damage(
        CALLED_V2, "zero-convention", "checkpoint_format", f"{DOWN}.qzeros", data={"stated": "v2", "found": "v1"}
    ),
    "asymmetric v2 called v1": Damage(
        CALLED_V1,
        "zero-convention",
        "weights off centre",
        f"{DOWN}.qzeros",
        data={"stated": "v1", "found": "v2"},
        base="asymmetric v2",
    ),
    "asymmetric v1 called v2": Damage(
        CALLED_V2,
        "zero-convention",
        "weights off centre",
        f"{DOWN}.qzeros",
        data={"stated": "v2", "found": "v1"},
        base="asymmetric",
    ),
    "smeared zero points": Damage(
        FIVE_SMEARED_FIELDS, "zero-wrap", tensor=ZEROS, data={"fields": 5}, base="asymmetric"
    ),
    "an all-ones field of an unknown producer": Damage(
        ONE_ALL_ONES_FIELD, "zero-rule-needed", tensor=ZEROS, data={"fields": 1, "zero_rule": None}, base="asymmetric"
    ),
    "an all-ones field of GPTQModel": Damage(
        d.together(ONE_ALL_ONES_FIELD, BY_GPTQMODEL),
        "zero-ambiguous",
        tensor=ZEROS,
        data={"fields": 1, "zero_rule": "carry"},
        base="asymmetric",
    ),
}

ROW_ORDER = {
    "a group past the last": Damage(
        d.assign(G_IDX, 5, 2), "g-idx-invalid", "out of range", G_IDX, data={"row": 5, "group": 2}
    ),
    "a negative group": Damage(
        d.assign(G_IDX, 5, -1), "g-idx-invalid", "out of range", G_IDX, data={"row": 5, "group": -1}
    ),
    "blank g_idx": Damage(d.assign(G_IDX, ..., 0), "g-idx-invalid", "all zero", G_IDX),
    "uneven groups": Damage(
        d.assign(f"{DOWN}.g_idx", 200, 2),
        "g-idx-invalid",
        "uneven groups",
        f"{DOWN}.g_idx",
        data={"group": 1, "rows": 127},
    ),
    "act-order without g_idx": Damage(d.drop(G_IDX), "g-idx-invalid", "absent", CODES, base="act-order"),
    "two orders from a producer that shares one": Damage(
        d.together(K_PROJ_IN_ANOTHER_ORDER, BY_GPTQMODEL),
        "g-idx-invalid",
        "order not shared",
        G_IDX,
        data={"unlike": K_PROJ},
        base="act-order",
    ),
    "two orders in a fused layer": Damage(
        K_PROJ_IN_ANOTHER_ORDER, "fused-mixed", "order not shared", G_IDX, data={"unlike": K_PROJ}, base="act-order"
    ),
    "two bit widths in a fused layer": Damage(
        d.together(d.packed(UP, bits=8), d.label(dynamic={UP: {"bits": 8}})),
        "fused-mixed",
        "bits or group size",
        f"{UP}.qweight",
        data={"bits": 8, "unlike": "model.layers.0.mlp.gate_proj"},
    ),
    "a dense part in a fused layer": Damage(
        d.together(d.unpacked(UP), d.label(dynamic={f"-:{UP}": {}})), "fused-mixed", "partly dense", f"{UP}.weight"
    ),
}

DAMAGE = SHAPES | SCALE_VALUES | PAYLOAD | ZERO_POINTS | ROW_ORDER

SOUND = {
    "no g_idx": Sound(d.drop_part("g_idx")),
    "negative scales": Sound(d.replace(SCALES, np.negative)),
    "bfloat16 scales": Sound(d.replace(SCALES, lambda scales: scales.astype(BFLOAT16))),
    "a pruned output": Sound(
        d.together(d.assign(f"{UP}.scales", (..., 3), 0), d.assign(f"{UP}.qweight", (..., 3), ZERO_WEIGHTS))
    ),
    "a v2 zero point of 15": Sound(ONE_ALL_ONES_FIELD, base="asymmetric v2"),
}
