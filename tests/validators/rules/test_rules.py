"""Each rule of `validate` fires on its damage, and stays silent on the nearest sound checkpoint."""

import re

import damage as d
import numpy as np
import pytest
from support import BFLOAT16, DOWN, LLAMA, MIXTRAL, Q_PROJ, QWEN2, ROOT, copy_of, load, make_checkpoint, rules

import gptqkit
from gptqkit.validators.rules.catalogue import RULES

K_PROJ, UP = "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.up_proj"
MOE = "model.layers.0.block_sparse_moe"
BASES = {
    "llama": {},
    "asymmetric": {"sym": False},
    "v2": {"v2": True},
    "asymmetric v2": {"sym": False, "v2": True},
    "act-order": {"act_order": True},
    "qwen2": {"config": QWEN2},
    "tied": {"config": LLAMA | {"tie_word_embeddings": True}},
    "mixtral": {"config": MIXTRAL | {"num_local_experts": 8, "intermediate_size": 128}},
}
BY_GPTQMODEL = d.label(meta={"quantizer": ["gptqmodel:7.7.0"]})
ONE_ALL_ONES_FIELD = d.assign(f"{Q_PROJ}.qzeros", (0, 0), 0x777777F7)
SMEARED = d.assign(f"{Q_PROJ}.qzeros", (0, 0), np.uint32(0xFFFFF777).view(np.int32))
ZERO_WEIGHTS = np.uint32(0x88888888).view(np.int32)
TINY_BFLOAT16_SCALES = d.replace(f"{Q_PROJ}.scales", lambda scales: (scales.astype(np.float32) * 1e-7).astype(BFLOAT16))
COPY_EMBEDDING = d.tensors(lambda x: x.update({"lm_head.weight": x["model.embed_tokens.weight"]}))
ALL_DOWNS_DENSE = d.together(d.unpacked(DOWN), d.unpacked(DOWN.replace(".0.", ".1.")))
QKV_IN_8_BITS = d.together(*(d.packed(f"model.layers.0.self_attn.{x}_proj", bits=8) for x in "qkv"))
RULE_FOR_STORED_NAMES = d.label(dynamic={r".*\.0\..*\.[qkv]_proj": {"bits": 8}})


def without_metadata(folder):
    from safetensors.numpy import save_file

    save_file(load(folder), folder / d.FILE)


def duplicated(folder):
    second = load(folder / d.SHARDS[1])
    name, values = next(iter(load(folder / d.SHARDS[0]).items()))
    d.save(second | {name: values + 1}, folder / d.SHARDS[1])


# rule, base, damage, a word that the finding must hold
FIRES = [
    ("shard-corrupt", "llama", d.rewrite(d.FILE, lambda data: data[:-100]), "truncated"),
    ("shard-corrupt", "llama", d.rewrite(d.FILE, lambda data: data[:100]), "truncated"),
    ("shard-corrupt", "llama", d.write(d.FILE, b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "LFS"),
    ("shard-corrupt", "llama", d.write(d.FILE, b"<!DOCTYPE html><title>Sign in</title>"), "HTML"),
    ("shard-corrupt", "llama", d.write(d.FILE, b""), "empty"),
    ("shard-missing", "llama", d.together(d.sharded, d.remove(d.SHARDS[1])), d.SHARDS[1]),
    ("shard-missing", "llama", d.together(d.sharded, d.index({"x": "../other/model.safetensors"})), "outside"),
    ("shard-missing", "llama", d.remove(d.FILE), "no .safetensors"),
    ("index-stale", "llama", d.together(d.sharded, d.index({"ghost": d.SHARDS[0]})), "ghost"),
    ("index-stale", "llama", d.write(d.INDEX, {"weight_map": {"x": d.SHARDS[0]}}), "another model"),
    ("duplicate-tensor", "llama", d.together(d.sharded, duplicated), "different values"),
    ("duplicate-tensor", "llama", d.add(f"{Q_PROJ}.weight", np.ones((256, 256), np.float16)), "packed and dense"),
    ("file-stray", "llama", d.together(d.sharded, d.write("old.safetensors", b"")), "old.safetensors"),
    ("file-layout", "llama", lambda folder: (folder / d.FILE).rename(folder / "4bit.safetensors"), "4bit"),
    ("file-layout", "llama", d.pickled, "pickle"),
    ("metadata-missing", "llama", without_metadata, "format"),
    ("pickle-unsafe", "llama", d.pickle_that_runs_code, "run code"),
    ("format-unsupported", "llama", d.label(quant_method="bitsandbytes"), "bitsandbytes"),
    ("limit-exceeded", "llama", d.config(num_hidden_layers=10**9), "num_hidden_layers"),
    ("config-missing", "llama", d.together(d.label_in_own_file(False), d.remove("config.json")), "config.json"),
    ("config-invalid", "llama", d.rewrite("config.json", lambda data: data[:-1]), "not valid JSON"),
    ("config-invalid", "llama", d.label(bits="four"), "`bits`"),
    ("config-conflict", "llama", d.label_in_own_file(True, group_size=64), "`group_size` is 64"),
    ("config-location", "llama", d.label_in_own_file(False), "quantization_config"),
    ("config-tensor-mismatch", "llama", d.label(bits=8), "`bits` is 8 in config.json, but the tensors imply 4"),
    ("config-tensor-mismatch", "llama", d.label(group_size=64), "`group_size` is 64 .* imply 128"),
    ("config-tensor-mismatch", "asymmetric", d.label(sym=True), "`sym` is true .* imply false"),
    ("config-tensor-mismatch", "act-order", d.label(desc_act=False), "`desc_act` is false .* imply true"),
    ("config-tensor-mismatch", "llama", d.label(dynamic={r".*down_proj": {"bits": 8}}), "dynamic rule"),
    ("config-tensor-mismatch", "llama", d.config(intermediate_size=640), "`intermediate_size` is 640 .* imply 512"),
    ("config-tensor-mismatch", "llama", d.config(num_hidden_layers=1), "`num_hidden_layers` is 1 .* imply 2"),
    ("config-tensor-mismatch", "llama", d.config(vocab_size=130), "`vocab_size`"),
    ("config-tensor-mismatch", "llama", d.label(quant_method="awq"), "GPTQ's shape"),
    ("module-list-mismatch", "llama", d.label(modules_in_block_to_quantize=[["self_attn.q_proj"]]), "module list"),
    ("module-list-mismatch", "llama", d.label(dynamic={r"-:.*down_proj": {}}), "`dynamic`"),
    ("module-list-mismatch", "llama", d.unpacked(DOWN), "neighbours"),
    ("module-unlisted", "llama", ALL_DOWNS_DENSE, "down_proj"),
    ("dynamic-rules", "llama", d.together(QKV_IN_8_BITS, RULE_FOR_STORED_NAMES), "qkv"),
    ("packing-mismatch", "llama", d.replace(f"{Q_PROJ}.scales", lambda x: x[:, :-8]), "q_proj.scales"),
    ("packing-mismatch", "llama", d.replace(f"{Q_PROJ}.qzeros", lambda x: x[:1]), "q_proj.qzeros"),
    ("packing-mismatch", "llama", d.replace(f"{Q_PROJ}.g_idx", lambda x: x[:-8]), "q_proj.g_idx"),
    ("packing-mismatch", "llama", d.replace(f"{Q_PROJ}.qweight", lambda x: x.astype(np.float32)), "cast to float"),
    ("bad-scales", "llama", d.assign(f"{Q_PROJ}.scales", (1, 5), np.nan), r"\[1, 5\] is NaN"),
    ("bad-scales", "llama", d.assign(f"{Q_PROJ}.scales", (1, 5), np.inf), "inf"),
    ("bad-scales", "llama", d.assign(f"{Q_PROJ}.scales", ..., 0), "Every scale"),
    ("bad-scales", "llama", d.assign(f"{Q_PROJ}.scales", 1, 0), "codes vary"),
    ("scale-underflow", "llama", d.assign(f"{Q_PROJ}.scales", (1, 5), 0), "1 of 512"),
    ("scale-range", "llama", TINY_BFLOAT16_SCALES, "zero in float16"),
    ("scale-range", "llama", d.assign(f"{Q_PROJ}.scales", (0, 0), 60000), "beyond"),
    ("dtype-mismatch", "llama", d.together(TINY_BFLOAT16_SCALES, d.config(dtype="bfloat16")), "zero in float16"),
    ("bad-payload", "llama", d.assign(f"{Q_PROJ}.qweight", ..., 0), "blank"),
    ("bad-payload", "llama", d.assign(f"{Q_PROJ}.qweight", ..., ZERO_WEIGHTS), "constant"),
    ("bad-payload", "llama", d.assign(f"{Q_PROJ}.qweight", slice(20, None), 0), "stretch"),
    ("bad-payload", "asymmetric", d.assign(f"{Q_PROJ}.qzeros", ..., 0), "zero points are blank"),
    ("non-finite-weight", "llama", d.assign("model.norm.weight", 3, np.nan), r"\[3\] is NaN"),
    ("zero-convention", "v2", d.label(checkpoint_format="gptq"), "says v1"),
    ("zero-convention", "llama", d.label(checkpoint_format="gptq_v2"), "says v2"),
    ("zero-convention", "asymmetric v2", d.label(checkpoint_format="gptq"), "look like v2"),
    ("zero-convention", "asymmetric", d.label(checkpoint_format="gptq_v2"), "look like v1"),
    ("zero-wrap", "asymmetric", SMEARED, "overwrote"),
    ("zero-rule-needed", "asymmetric", ONE_ALL_ONES_FIELD, "producer is unknown"),
    ("zero-ambiguous", "asymmetric", d.together(ONE_ALL_ONES_FIELD, BY_GPTQMODEL), "carry"),
    ("g-idx-invalid", "llama", d.assign(f"{Q_PROJ}.g_idx", 5, 2), r"g_idx\[5\] is 2"),
    ("g-idx-invalid", "llama", d.assign(f"{Q_PROJ}.g_idx", 5, -1), "out of range"),
    ("g-idx-invalid", "llama", d.assign(f"{Q_PROJ}.g_idx", ..., 0), "all zeros"),
    ("g-idx-invalid", "llama", d.assign(f"{DOWN}.g_idx", 200, 2), "rows"),
    ("g-idx-invalid", "act-order", d.drop(f"{Q_PROJ}.g_idx"), "order of its rows is lost"),
    ("g-idx-invalid", "act-order", d.together(d.replace(f"{K_PROJ}.g_idx", np.flip), BY_GPTQMODEL), "share an input"),
    ("desc-act-needless", "llama", d.label(desc_act=True), "in order"),
    ("fused-mixed", "act-order", d.replace(f"{K_PROJ}.g_idx", np.flip), "share an input"),
    ("fused-mixed", "llama", d.together(d.packed(UP, bits=8), d.label(dynamic={UP: {"bits": 8}})), "up_proj"),
    ("missing-tensor", "llama", d.drop("model.layers.1."), "layers.1"),
    ("missing-tensor", "llama", d.drop(f"{Q_PROJ}.scales"), "q_proj.scales"),
    ("missing-tensor", "llama", d.drop("model.norm"), "model.norm.weight"),
    ("missing-tensor", "mixtral", d.drop(f"{MOE}.experts.7."), "experts.7"),
    ("missing-tensor", "llama", d.rename(("model.layers.", "base.model.layers.")), "renamed"),
    ("tensor-unexpected", "llama", d.add("model.extra.weight", np.ones(4, np.float16)), "model.extra"),
    ("bias-mismatch", "qwen2", d.drop(f"{Q_PROJ}.bias"), "no file holds it"),
    ("bias-mismatch", "llama", d.add(f"{Q_PROJ}.bias", np.ones(256, np.float16)), "not zero"),
    ("bias-unused", "llama", d.add(f"{Q_PROJ}.bias", np.zeros(256, np.float16)), "all zeros"),
    ("lm-head-tie", "llama", d.drop("lm_head"), "no head"),
    ("lm-head-tie", "llama", d.config(tie_word_embeddings=True), "differs"),
    ("lm-head-tie", "llama", d.packed("lm_head"), "`lm_head` is not true"),
    ("lm-head-tie", "llama", d.label(lm_head=True), "not packed"),
    ("expert-unquantized", "mixtral", d.unpacked(f"{MOE}.experts.1.w2"), "experts.1.w2"),
    ("router-quantized", "mixtral", d.packed(f"{MOE}.gate"), "gate"),
    ("module-renamed", "mixtral", d.GPTQMODEL_NAMES, "block_sparse_moe"),
    ("tokenizer-mismatch", "llama", d.tokenizer(128), "id 128"),
    ("tokenizer-spare-token", "llama", d.tokenizer(127, {"<pad>": 128}), "<pad>"),
    ("check-skipped", "llama", d.config(model_type="unheard-of", architectures=["Novel"]), "unheard-of"),
]  # fmt: skip
SOUND = {
    **{name: (name, d.together()) for name in BASES},
    "modules split across shards": ("act-order", d.sharded),
    "two copies of the settings that agree": ("llama", d.label_in_own_file(True)),
    "no g_idx": ("llama", d.tensors(lambda x: [x.pop(name) for name in list(x) if name.endswith("g_idx")])),
    "symmetric data labelled asymmetric": ("llama", d.label(sym=False)),
    "negative scales": ("llama", d.replace(f"{Q_PROJ}.scales", np.negative)),
    "bfloat16 scales": ("llama", d.replace(f"{Q_PROJ}.scales", lambda x: x.astype(BFLOAT16))),
    "a pruned output": (
        "llama",
        d.together(d.assign(f"{UP}.scales", (..., 3), 0), d.assign(f"{UP}.qweight", (..., 3), ZERO_WEIGHTS)),
    ),
    "a v2 zero point of 15": ("asymmetric v2", ONE_ALL_ONES_FIELD),
    "a declared bias of zeros": ("qwen2", d.assign(f"{Q_PROJ}.bias", ..., 0)),
    "a tied head stored as well": ("tied", COPY_EMBEDDING),
    "a packed head that is declared": ("llama", d.together(d.packed("lm_head"), d.label(lm_head=True))),
    "excluded dense modules": ("llama", d.together(ALL_DOWNS_DENSE, d.label(dynamic={r"-:.*down_proj": {}}))),
    "mixed bits by rule": ("llama", d.together(QKV_IN_8_BITS, d.label(dynamic={r".*\.0\..*[qkv]_proj": {"bits": 8}}))),
    "a dense vision tower": ("llama", d.add("visual.blocks.0.mlp.fc1.weight", np.ones((8, 8), np.float16))),
    "a dense draft layer": (
        "llama",
        d.together(
            d.add("model.layers.2.mlp.up_proj.weight", np.ones((8, 8), np.float16)),
            d.config(num_nextn_predict_layers=1),
        ),
    ),
    "rotary buffers": ("llama", d.add("model.layers.0.self_attn.rotary_emb.inv_freq", np.ones(32, np.float32))),
    "spare embedding rows": ("llama", d.tokenizer(100, {"<pad>": 127})),
    "training arguments": ("llama", d.write("training_args.bin", b"not weights")),
}


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    bases = {name: make_checkpoint(root / name, **settings) for name, settings in BASES.items()}

    def make(base, edit):
        folder = copy_of(bases[base], tmp_path_factory.mktemp("case") / "model")
        edit(folder)
        return folder

    return make


@pytest.mark.parametrize(("rule", "base", "edit", "words"), FIRES, ids=[f"{x[0]}: {x[3]}" for x in FIRES])
def test_rule_fires(edited, rule, base, edit, words):
    folder = edited(base, edit)
    report = gptqkit.validate(folder)
    found = [f"{x.file} {x.tensor} {x.message}" for x in report.findings if x.rule == rule and x.fix]
    assert any(re.search(words, text) for text in found), report.findings
    assert not (folder / "ran").exists()
    if RULES[rule].severity == "error":
        assert not report.ok
        assert rule in rules(gptqkit.convert(folder, folder.with_name("out"), to="exllama")) or rule == "config-missing"
    elif rule != "expert-unquantized":  # which its config also misdescribes
        assert report.ok, report.findings


@pytest.mark.parametrize("name", SOUND)
def test_no_rule_fires(edited, name):
    folder = edited(*SOUND[name])
    assert gptqkit.validate(folder, strict=True).findings == ()
    assert gptqkit.convert(folder, folder.with_name("out"), to="exllama").ok


def test_every_rule_is_named_by_a_test():
    text = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [rule for rule in RULES if f'"{rule}"' not in text] == []


def test_like_findings_fold_into_one(edited):
    folder = edited("mixtral", d.tensors(lambda x: [x[n].fill(np.nan) for n in x if n.endswith("w1.scales")]))
    (finding,) = gptqkit.validate(folder).findings
    assert (finding.count, finding.tensor) == (8, f"{MOE}.experts.0.w1.scales")


def test_select_ignore_and_strict(edited):
    folder = edited("llama", d.together(d.assign("model.norm.weight", 3, np.nan), d.label(desc_act=True)))
    assert rules(gptqkit.validate(folder, select=["desc"])) == {"desc-act-needless"}
    assert gptqkit.validate(folder, ignore=["non-finite-weight"]).ok
    assert not gptqkit.validate(folder, ignore=["non-finite-weight"], strict=True).ok
    with pytest.raises(gptqkit.CannotRunError, match="Did you mean bad-scales"):
        gptqkit.validate(folder, ignore=["bad-scalez"])


def test_convert_goes_on_past_an_ignored_rule_and_records_it(edited):
    folder = edited("llama", d.assign("model.norm.weight", 3, np.nan))
    assert gptqkit.convert(folder, folder.with_name("out"), to="marlin", ignore=["non-finite-weight"]).ok
    assert '"non-finite-weight"' in (folder.with_name("out") / "gptqkit.json").read_text()


def test_headers_only_says_what_it_skipped(edited):
    report = gptqkit.validate(edited("llama", d.assign(f"{Q_PROJ}.scales", ..., np.nan)), headers_only=True)
    assert (report.ok, rules(report)) == (True, {"check-skipped"})
    assert "scales" in report.checkpoints[0].skipped


def test_every_reason_is_listed_at_once(edited):
    edit = d.together(d.drop("model.norm"), d.assign(f"{DOWN}.scales", ..., np.nan), d.label(bits=8))
    folder = edited("act-order", edit)
    found = rules(gptqkit.convert(folder, folder.with_name("out"), to="awq"), "error")
    assert found == {"missing-tensor", "bad-scales", "config-tensor-mismatch", "layout-unsupported"}


@pytest.mark.parametrize("layout", ["marlin", "turbomind"])
def test_converted_folder_is_checked_against_its_receipt(edited, layout):
    out = edited("llama", d.together()).with_name("out")
    assert gptqkit.convert(out.with_name("model"), out, to=layout).ok
    assert gptqkit.validate(out, strict=True).ok
    weights = max((path for path in out.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    d.rewrite(weights, lambda data: data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])(out)
    assert rules(gptqkit.validate(out)) == {"receipt-mismatch"}
