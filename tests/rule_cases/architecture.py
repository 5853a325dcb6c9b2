"""Tensors that are not those which the architecture calls for."""

import damage as d
import numpy as np
from rule_cases.case import CONFIG, MOE, Damage, Sound
from support import DOWN, Q_PROJ

MISMATCH = "config-tensor-mismatch"
BIAS = f"{Q_PROJ}.bias"
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
NORM = "model.norm.weight"
TOWER = "visual.blocks.0.mlp.fc1.weight"
UNKNOWN = d.config(model_type="novel", architectures=["Novel"], auto_map={})
SMALL_MATRIX = np.ones((8, 8), np.float16)
HEAD_COPIED_FROM_EMBEDDING = d.tensors(lambda stored: stored.update({HEAD: stored[EMBEDDING]}))
PACKED_AND_DECLARED_HEAD = d.together(d.packed("lm_head"), d.label(lm_head=True))

SIZES = {
    "the prefix that torch.compile leaves": Damage(
        d.rename(("model.", "_orig_mod.model."), ("lm_head.", "_orig_mod.lm_head.")),
        "prefix-wrong",
        "decoder",
        "_orig_mod.model.embed_tokens",
        data={"found": "_orig_mod.model.", "expected": "model."},
    ),
    "wrong intermediate_size": Damage(
        d.config(intermediate_size=640),
        MISMATCH,
        "intermediate_size",
        f"{DOWN}.qweight",
        data={"stated": 640, "found": 512},
    ),
    "wrong intermediate_size under a fused gate_up": Damage(
        d.config(intermediate_size=640),
        MISMATCH,
        "intermediate_size",
        "model.layers.0.mlp.gate_up_proj.qweight",
        data={"stated": 640, "found": 512},
        base="phi3",
    ),
    "wrong num_hidden_layers": Damage(
        d.config(num_hidden_layers=1),
        MISMATCH,
        "num_hidden_layers",
        "model.layers.1.mlp.down_proj",
        file=CONFIG,
        data={"stated": 1, "found": 2},
    ),
    "wrong vocab_size": Damage(
        d.config(vocab_size=130),
        MISMATCH,
        "embedding rows",
        EMBEDDING,
        data={"stated": (130, 256), "found": (128, 256)},
    ),
    "a short norm": Damage(
        d.replace(NORM, lambda norm: norm[:-1]),
        MISMATCH,
        "tensor shape",
        NORM,
        data={"stated": (256,), "found": (255,)},
    ),
    "a flat head": Damage(
        d.replace(HEAD, np.ravel), "packing-mismatch", "not a matrix", HEAD, data={"shape": (32768,)}
    ),
}

INVENTORY = {
    "a layer is gone": Damage(d.drop("model.layers.1."), "missing-tensor", "absent", "model.layers.1.mlp.down_proj"),
    "a module's scales are gone": Damage(
        d.drop(f"{Q_PROJ}.scales"), "missing-tensor", "part of a packed module", f"{Q_PROJ}.scales"
    ),
    "the last norm is gone": Damage(d.drop(NORM), "missing-tensor", "absent", NORM),
    "an expert is gone": Damage(
        d.drop(f"{MOE}.experts.7."), "missing-tensor", "absent", f"{MOE}.experts.7.w1", base="mixtral"
    ),
    "one module under another prefix": Damage(
        d.rename((Q_PROJ, f"base.{Q_PROJ}")),
        "missing-tensor",
        "renamed",
        Q_PROJ,
        data={"renamed_to": f"base.{Q_PROJ}"},
    ),
    "an extra tensor": Damage(
        d.add("model.extra.weight", np.ones(4, np.float16)), "tensor-unexpected", tensor="model.extra.weight"
    ),
    "a tower that the config does not declare": Damage(d.add(TOWER, SMALL_MATRIX), "tensor-unexpected", tensor=TOWER),
    "declared draft layers are gone": Damage(
        d.together(UNKNOWN, d.config(num_nextn_predict_layers=1)), "part-absent", "draft layers", file=CONFIG
    ),
    "an unknown model's last layer is gone": Damage(
        d.together(UNKNOWN, d.drop("model.layers.1.")), "missing-tensor", "a whole layer", "model.layers.1"
    ),
    "one of an unknown model's two layers has no bias": Damage(
        d.together(UNKNOWN, d.drop(BIAS)), "layer-irregular", "part of a layer", BIAS, base="qwen2"
    ),
    "an unknown architecture": Damage(
        d.config(model_type="unheard-of", architectures=["Novel"]), "check-skipped", "missing tensors", file=None
    ),
}

BIASES_AND_HEAD = {
    "a bias is gone": Damage(d.drop(BIAS), "bias-mismatch", "absent", BIAS, base="qwen2"),
    "an extra bias": Damage(d.add(BIAS, np.ones(256, np.float16)), "bias-mismatch", "not zero", BIAS),
    "an extra bias of zeros": Damage(d.add(BIAS, np.zeros(256, np.float16)), "bias-unused", "all zero", BIAS),
    "an untied head is gone": Damage(d.drop(HEAD), "lm-head-tie", "untied but absent", HEAD),
    "a tied head with its own values": Damage(
        d.config(tie_word_embeddings=True), "lm-head-tie", "tied but different", HEAD
    ),
    "a tied head that is packed": Damage(
        d.together(PACKED_AND_DECLARED_HEAD, d.config(tie_word_embeddings=True)),
        "lm-head-tie",
        "tied but packed",
        "lm_head.qweight",
    ),
    "a packed head that is not declared": Damage(
        d.packed("lm_head"), "lm-head-tie", "packed but not declared", "lm_head.qweight"
    ),
    "a declared head that is not packed": Damage(
        d.label(lm_head=True), "lm-head-tie", "declared but not packed", file=CONFIG
    ),
}

EXPERTS = {
    "one dense expert": Damage(
        d.unpacked(f"{MOE}.experts.1.w2"),
        "expert-unquantized",
        "partly dense",
        f"{MOE}.experts.1.w2.weight",
        base="mixtral",
    ),
    "a packed router": Damage(
        d.packed(f"{MOE}.gate"), "router-quantized", tensor=f"{MOE}.gate.qweight", base="mixtral"
    ),
    "GPTQModel's names for Mixtral": Damage(
        d.GPTQMODEL_NAMES,
        "module-renamed",
        "another name",
        "model.layers.0.mlp.experts.0.down_proj.qweight",
        data={"standard": f"{MOE}.experts.0.w2"},
        base="mixtral",
    ),
}

TOKENIZER = {
    "a token beyond the embedding": Damage(
        d.tokenizer(128),
        "tokenizer-mismatch",
        "beyond the embedding",
        file="tokenizer.json",
        data={"id": 128, "rows": 128},
    ),
    "a pad token beyond the embedding": Damage(
        d.tokenizer(127, {"<pad>": 128}),
        "tokenizer-spare-token",
        "beyond the embedding",
        file="tokenizer.json",
        data={"token": "<pad>"},
    ),
    "a placeholder that ends every text": Damage(
        d.together(d.write("added_tokens.json", {"<|endoftext|>": 128}), d.config(eos_token_id=128)),
        "tokenizer-mismatch",
        "beyond the embedding",
        file="added_tokens.json",
        data={"token": "<|endoftext|>"},
    ),
}

DAMAGE = SIZES | INVENTORY | BIASES_AND_HEAD | EXPERTS | TOKENIZER

SOUND = {
    "a declared bias of zeros": Sound(d.assign(BIAS, ..., 0), base="qwen2"),
    "a tied head stored as well": Sound(HEAD_COPIED_FROM_EMBEDDING, base="tied"),
    "a packed head that is declared": Sound(PACKED_AND_DECLARED_HEAD),
    "a dense draft layer": Sound(
        d.together(d.add("model.layers.2.mlp.up_proj.weight", SMALL_MATRIX), d.config(num_nextn_predict_layers=1))
    ),
    "rotary buffers": Sound(d.add("model.layers.0.self_attn.rotary_emb.inv_freq", np.ones(32, np.float32))),
    "spare embedding rows": Sound(d.tokenizer(100, {"<pad>": 127})),
}
