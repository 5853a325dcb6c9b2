"""`convert --for`: the rewrites that it picks, their exactness, and that `verify` catches each one done by half."""

import damage as d
import numpy as np
import pytest
from support import (
    DAMAGED,
    DOWN,
    LLAMA,
    MIXTRAL,
    PHI3,
    Q_PROJ,
    QWEN2,
    edit_json,
    kinds,
    load,
    make_checkpoint,
    read_json,
    rules,
    shared_names,
)

import gptqkit
from gptqkit.converter.sample import write_sample

GATE, UP, GATE_UP = (f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "gate_up"))
MOE = "model.layers.0.block_sparse_moe"
ODD_WIDTH = LLAMA | {"intermediate_size": 384}
GROUPS_OF_96 = {"config": LLAMA | {"hidden_size": 384, "intermediate_size": 768}, "group_size": 96}
BIASED_MLP = {"mlp_bias": True}
VLLM, LMDEPLOY = {"engine": "vllm"}, {"engine": "lmdeploy"}


def only_downs_shuffled(folder):
    def shuffle(tensors):
        for number, name in enumerate(name for name in tensors if name.endswith(("down_proj.g_idx", "w2.g_idx"))):
            tensors[name] = np.random.default_rng(number).permutation(tensors[name])

    d.together(d.tensors(shuffle), d.label(desc_act=True))(folder)


def split_gate_up(tensors):
    for name in [name for name in tensors if "gate_up_proj" in name]:
        whole = tensors.pop(name)
        halves = (whole, whole) if name.endswith("g_idx") else np.split(whole, 2, axis=1)
        tensors.update({name.replace("gate_up", x): half for x, half in zip(("gate", "up"), halves, strict=True)})


# source, edit, request, layout, rewrites
CASES = {
    "nothing needed": ({}, None, VLLM, "gptq", set()),
    "needless desc_act": ({}, d.label(desc_act=True), VLLM, "gptq", {"relabel"}),
    "v2 to v1": ({"v2": True}, None, LMDEPLOY, "gptq", {"relabel"}),
    "asymmetric": ({"sym": False}, None, VLLM, "awq", set()),
    "asymmetric for lmdeploy": ({"sym": False}, None, LMDEPLOY, "awq", set()),
    "2 bits": ({"bits": 2, "sym": False}, None, VLLM, "gptq", {"widen"}),
    "3 bits": ({"bits": 3, "sym": False}, None, VLLM, "gptq", {"widen"}),
    "one group": ({"group_size": -1}, None, LMDEPLOY, "gptq", {"split-groups"}),
    "groups of 256": ({"group_size": 256}, None, VLLM, "gptq", {"split-groups"}),
    "groups of 96": (GROUPS_OF_96, None, VLLM, "gptq", {"split-groups"}),
    "cut group": ({"config": ODD_WIDTH}, None, VLLM | {"tp": 2}, "gptq", {"split-groups"}),
    "short last group": ({"config": QWEN2 | {"intermediate_size": 488}}, None, VLLM, "gptq", {"pad"}),
    "padded with biases": (
        {"config": LLAMA | BIASED_MLP | {"intermediate_size": 488}, "sym": False}, None, VLLM, "awq", {"pad"},
    ),
    "padded experts": ({"config": MIXTRAL | {"intermediate_size": 488}}, None, VLLM, "gptq", {"pad"}),
    "fold": ({"config": LLAMA | BIASED_MLP}, only_downs_shuffled, VLLM, "gptq", {"fold"}),
    "fold experts": ({"config": MIXTRAL}, only_downs_shuffled, VLLM, "gptq", {"fold"}),
    "fold a fused gate_up": ({"config": PHI3}, only_downs_shuffled, VLLM, "gptq", {"fold"}),
    "fused parts differ": (
        {}, d.together(d.packed(UP, bits=8, group_size=64), d.label(dynamic={UP: {"bits": 8, "group_size": 64}})),
        VLLM, "gptq", {"widen", "split-groups"},
    ),
    "packed router": (
        {"config": MIXTRAL | {"num_local_experts": 8}}, d.packed(f"{MOE}.gate"), VLLM, "gptq", {"store-dense"},
    ),
    "packed head": ({}, d.together(d.packed("lm_head"), d.label(lm_head=True)), LMDEPLOY, "gptq", {"store-dense"}),
    "one dense expert": ({"config": MIXTRAL}, d.unpacked(f"{MOE}.experts.1.w2"), VLLM, "gptq", {"store-dense"}),
    "zero bias": ({}, d.add(f"{Q_PROJ}.bias", np.zeros(256, np.float16)), VLLM, "gptq", {"drop-inert"}),
    "Mixtral's names": ({"config": MIXTRAL}, d.GPTQMODEL_NAMES, VLLM, "gptq", {"rename"}),
    "Phi-3's names": ({"config": PHI3}, d.tensors(split_gate_up), VLLM, "gptq", {"rename"}),
    "pickle": ({}, d.pickled, {"engine": "exllamav2"}, "gptq", {"relabel"}),
    "layout at TP 2": ({"config": ODD_WIDTH}, None, {"to": "marlin", "tp": 2}, "marlin", {"split-groups"}),
    "layout needs rows in order": ({}, only_downs_shuffled, {"to": "turbomind", "tp": 2}, "turbomind", {"fold"}),
    "layout needs 4 bits": ({"bits": 3}, None, {"to": "rocm"}, "rocm", {"widen"}),
    "act-order dense": ({"act_order": True}, None, VLLM | {"act_order": "dense"}, "gptq", {"fold", "store-dense"}),
    "act-order plugin": ({"act_order": True}, None, VLLM | {"act_order": "plugin"}, "gptq", {"fold"}),
}  # fmt: skip


def rewritten(tmp_path, case):
    settings, edit, request, *_ = CASES[case]
    source = make_checkpoint(tmp_path / "source", **settings)
    (edit or d.together())(source)
    report = gptqkit.convert(source, tmp_path / "out", **request)
    assert report.ok, report.findings
    return source, tmp_path / "out", report


def logits(folder):
    import torch
    from transformers import AutoModelForCausalLM

    dense = folder.with_name(f"{folder.name}-dense")
    assert gptqkit.convert(folder, dense, to="dense", dtype="float32", ignore=["module-list-mismatch"]).ok
    model, loading = AutoModelForCausalLM.from_pretrained(dense, output_loading_info=True)
    assert not any(loading.values())
    with torch.no_grad():
        return model(torch.arange(24)[None] * 5).logits.numpy()


@pytest.mark.parametrize("case", CASES)
def test_smallest_rewrite_keeps_the_function(tmp_path, case):
    *_, request, layout, expected = CASES[case]
    source, out, report = rewritten(tmp_path, case)
    assert (report.layout, kinds(report)) == (layout, expected)
    rounds = "store-dense" in expected
    assert report.proof.verdict == ("equal after one rounding" if rounds else "equal")
    assert gptqkit.verify(source, out).ok
    if "engine" in request:
        assert gptqkit.validate(out, engine=report.verdict.engine, tp=request.get("tp")).ok
        assert str(out) in report.command
        assert report.already_served == (case in ("nothing needed", "zero bias"))
    np.testing.assert_allclose(logits(out), logits(source), atol=5e-3 if rounds else 2e-5)


def test_known_case_pads_29568_to_29696(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 29568, "num_hidden_layers": 1, "num_attention_heads": 8}
    write_sample(tmp_path / "source", LLAMA | sizes)
    report = gptqkit.convert(tmp_path / "source", tmp_path / "out", engine="vllm", tp=8, dry_run=True)
    assert [rewrite.detail for rewrite in report.rewrites] == ["intermediate_size from 29568 to 29696"]
    assert not (tmp_path / "out").exists()


def test_dry_run_gives_the_outputs_size(tmp_path):
    source, out, _ = rewritten(tmp_path, "3 bits")
    planned = gptqkit.convert(source, tmp_path / "planned", engine="vllm", dry_run=True)
    assert planned.output_bytes == sum(path.stat().st_size for path in out.iterdir() if path.name != "gptqkit.json")


@pytest.mark.parametrize(("engine", "modes"), [("vllm", 3), ("lmdeploy", 1)])
def test_real_act_order_needs_a_choice(tmp_path, engine, modes):
    report = gptqkit.convert(make_checkpoint(tmp_path / "source", act_order=True), tmp_path / "out", engine=engine)
    assert rules(report, "error") == {"act-order-unsupported"}
    assert len({choice.bytes for choice in report.choices}) == modes
    assert all(f"--act-order {choice.act_order}" in report.findings[0].fix for choice in report.choices)


def test_requantized_output_is_never_called_equal(tmp_path):
    source = make_checkpoint(tmp_path / "source", act_order=True)
    report = gptqkit.convert(source, tmp_path / "out", engine="vllm", act_order="requantize")
    assert (report.proof.verdict, rules(report)) == ("lossy", {"lossy-conversion"})
    assert len(report.proof.losses) == 12
    assert all(0 < loss.relative_error < 0.01 for loss in report.proof.losses)
    assert not gptqkit.verify(source, tmp_path / "out").ok
    np.testing.assert_allclose(logits(tmp_path / "out"), logits(source), atol=0.15)


@pytest.mark.parametrize(
    ("settings", "edit"),
    [
        ({}, d.label(bits=8, group_size=32)),
        ({"sym": False}, d.label(sym=True)),
        ({"act_order": True}, d.label(desc_act=False)),
        ({"v2": True}, d.label(checkpoint_format="gptq")),
        ({}, d.label(dynamic={"-:.*down_proj": {}})),
    ],
)
def test_wrong_label_is_corrected_and_said(tmp_path, settings, edit):
    truthful, source = (make_checkpoint(tmp_path / name, **settings) for name in ("truthful", "source"))
    edit(source)
    assert not gptqkit.convert(source, tmp_path / "out", to="marlin").ok
    assert rules(gptqkit.convert(source, tmp_path / "out", to="gptq")) == {"label-corrected"}
    assert gptqkit.verify(truthful, tmp_path / "out").ok


def test_two_readings_are_refused_until_a_flag_decides(tmp_path):
    truthful, source = (make_checkpoint(tmp_path / name, sym=False, v2=True) for name in ("truthful", "source"))
    d.label(checkpoint_format="gptq")(source)
    options = {"to": "gptq", "zero_rule": "plain"}
    assert "--zero-format v2" in gptqkit.convert(source, tmp_path / "out", **options).findings[0].fix
    assert gptqkit.convert(source, tmp_path / "out", zero_format="v2", **options).ok
    assert gptqkit.verify(truthful, tmp_path / "out").ok


def test_layout_says_which_kernel_builds_would_misread_it(tmp_path):
    report = gptqkit.convert(make_checkpoint(tmp_path / "source", bits=8), tmp_path / "out", to="exllama")
    assert (report.ok, rules(report)) == (True, {"layout-caveat"})


def restored(*prefixes):
    def edit(out):
        source = load(out.with_name("source"))
        d.tensors(lambda x: x.update({name: source[name] for name in source if name.startswith(prefixes)}))(out)

    return edit


HALF_DONE = [
    ("fold", restored(GATE), "weights-differ"),
    ("fold", restored(f"{UP}.bias"), "weights-differ"),
    ("fold", restored(GATE, UP), "weights-differ"),
    ("fold", restored(f"{DOWN}.qweight"), "weights-differ"),
    ("fold experts", restored(f"{MOE}.experts.2.w3"), "weights-differ"),
    ("short last group", d.assign(f"{DOWN}.qweight", (-1, 0), 1), "padding-not-zero"),
    ("short last group", d.assign(f"{UP}.scales", (0, -1), 1), "padding-not-zero"),
    ("padded with biases", d.assign(f"{UP}.bias", -1, 1), "padding-not-zero"),
    ("short last group", d.config(intermediate_size=488), "weights-differ"),
    ("cut group", d.replace(f"{DOWN}.scales", lambda x: np.tile(x[::2], (2, 1))), "weights-differ"),
    ("3 bits", d.replace(f"{DOWN}.scales", lambda x: x / 2), "weights-differ"),
    ("v2 to v1", restored(f"{DOWN}.qzeros"), "weights-differ"),
    ("zero bias", d.add(f"{Q_PROJ}.bias", np.ones(256, np.float16)), "weights-differ"),
    ("Mixtral's names", d.rename((".w1.", ".x."), (".w3.", ".w1."), (".x.", ".w3.")), "weights-differ"),
    ("Phi-3's names", d.replace(f"{GATE_UP}.qweight", lambda x: np.roll(x, 512, 1)), "weights-differ"),
    ("act-order dense", d.assign(f"{Q_PROJ}.weight", (0, 0), 1), "weights-differ"),
]  # fmt: skip


@pytest.mark.parametrize(("case", "undo", "rule"), HALF_DONE)
def test_rewrite_done_by_half_is_caught(tmp_path, case, undo, rule):
    source, out, _ = rewritten(tmp_path, case)
    (out / "gptqkit.json").unlink()
    undo(out)
    assert rule in rules(gptqkit.verify(source, out), "error")


@pytest.mark.parametrize(
    "lie",
    [
        lambda receipt: receipt["rewrites"].clear(),
        lambda receipt: receipt["rewrites"].append({"kind": "pad"}),
        lambda receipt: receipt["compared"].update(verdict="equal"),
        lambda receipt: receipt["compared"].update(weights=1),
        lambda receipt: receipt.update(layout="marlin"),
    ],
)
def test_receipt_that_lies_is_caught(tmp_path, lie):
    source, out, _ = rewritten(tmp_path, "act-order dense")
    with edit_json(out / "gptqkit.json") as receipt:
        lie(receipt)
    assert rules(gptqkit.verify(source, out), "error") == {"receipt-mismatch"}


@pytest.mark.parametrize("name", [name for name in shared_names("checkpoints") if name not in DAMAGED])
def test_real_checkpoint_is_rescued_or_its_limit_is_named(shared, tmp_path, name):
    source = shared / "checkpoints" / name
    for engine in ("vllm", "lmdeploy", "exllamav2", "transformers"):
        report = gptqkit.convert(source, tmp_path / engine, engine=engine, act_order="dense")
        if report.ok:
            assert gptqkit.validate(tmp_path / engine, engine=engine).ok
            assert read_json(tmp_path / engine / "gptqkit.json")["compared"]["verdict"].startswith("equal")
        else:
            assert engine != "vllm", report.findings
            assert rules(report, "error") <= {"scheme-unsupported", "engine-cannot-load", "engine-defect"}
