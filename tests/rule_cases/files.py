"""Damage to a checkpoint's files, its index and its receipt."""

import damage as d
import numpy as np
from rule_cases.case import CONFIG, Damage, Sound
from support import Q_PROJ

FIRST_SHARD, SECOND_SHARD = d.SHARDS
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"
WEB_PAGE = b"<!DOCTYPE html><title>Sign in</title>"
OUTSIDE = "../other/model.safetensors"
NORM = "model.norm.weight"

DAMAGE = {
    "data cut short": Damage(d.rewrite(d.FILE, lambda data: data[:-100]), "shard-corrupt", "truncated", NORM),
    "header cut short": Damage(
        d.rewrite(d.FILE, lambda data: data[:100]), "shard-corrupt", "header truncated", data={"bytes": 100}
    ),
    "an LFS pointer": Damage(d.write(d.FILE, LFS_POINTER), "shard-corrupt", "LFS pointer"),
    "a web page": Damage(d.write(d.FILE, WEB_PAGE), "shard-corrupt", "web page"),
    "an empty file": Damage(d.write(d.FILE, b""), "shard-corrupt", "empty"),
    "a shard is gone": Damage(
        d.together(d.sharded, d.remove(SECOND_SHARD)), "shard-missing", "absent", file=SECOND_SHARD
    ),
    "the index leaves the folder": Damage(
        d.together(d.sharded, d.index({"x": OUTSIDE})), "shard-missing", "outside", file=OUTSIDE
    ),
    "no weights at all": Damage(d.remove(d.FILE), "shard-missing", "no weights", file=None),
    "the index names an absent tensor": Damage(
        d.together(d.sharded, d.index({"ghost": FIRST_SHARD})),
        "index-stale",
        "tensor lost",
        "ghost",
        file=d.INDEX,
        data={"listed_in": FIRST_SHARD},
    ),
    "another model's index": Damage(
        d.write(d.INDEX, {"weight_map": {"x": FIRST_SHARD}}), "index-stale", "another model's", file=d.INDEX
    ),
    "a tensor in two shards": Damage(
        d.together(d.sharded, d.stored_in_both_shards(NORM)),
        "duplicate-tensor",
        "different values",
        NORM,
        file=SECOND_SHARD,
        data={"other_file": FIRST_SHARD},
    ),
    "a module both packed and dense": Damage(
        d.add(f"{Q_PROJ}.weight", np.ones((256, 256), np.float16)),
        "duplicate-tensor",
        "packed and dense",
        f"{Q_PROJ}.weight",
    ),
    "a stray weights file": Damage(
        d.together(d.sharded, d.write("old.safetensors", b"")), "file-stray", "not read", file="old.safetensors"
    ),
    "a custom file name": Damage(
        d.move(d.FILE, "4bit.safetensors"), "file-layout", "custom name", file="4bit.safetensors"
    ),
    "pickled weights": Damage(d.pickled, "file-layout", "pickle", file="pytorch_model.bin"),
    "no metadata": Damage(d.without_metadata, "metadata-missing"),
    "a pickle that runs code": Damage(d.pickle_that_runs_code, "pickle-unsafe", "code", file="pytorch_model.bin"),
    "another quantization method": Damage(
        d.label(quant_method="bitsandbytes"),
        "format-unsupported",
        "unknown method",
        file=CONFIG,
        data={"quant_method": "bitsandbytes"},
    ),
    "a billion layers": Damage(d.config(num_hidden_layers=10**9), "limit-exceeded", "num_hidden_layers", file=CONFIG),
    "a bit flipped after conversion": Damage(
        d.together(d.converted("marlin"), d.flip_last_bit(d.FILE)), "receipt-mismatch", "sha256"
    ),
    "a file grown after conversion": Damage(
        d.together(d.converted("marlin"), d.rewrite(CONFIG, lambda data: data + b"\n")),
        "receipt-mismatch",
        "size",
        file=CONFIG,
    ),
}

SOUND = {
    "modules split across shards": Sound(d.sharded, base="act-order"),
    "training arguments": Sound(d.write("training_args.bin", b"not weights")),
}
