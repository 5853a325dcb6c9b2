"""`validate --for`: each known trap, beside the nearest setting that works."""

from dataclasses import replace

import damage as d
import numpy as np
import pytest
from support import LLAMA, MIXTRAL, Q_PROJ, QWEN2, audit_of, make_checkpoint, rules

import gptqkit
from gptqkit.formats.kernels.reasons import Limit
from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.registry import ENGINES
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.verdict import judge
from gptqkit.validators.engines.vllm.profile import Vllm

SERVED = "served"
REFUSED = "refused"
WRONG = "silently wrong"
EXPERT = "model.layers.0.block_sparse_moe.experts.0.w1"
NEW_ROPE = LLAMA | {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
QWEN3 = LLAMA | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
# No table forbids its experts a bias, and engines run it with Mixtral's code.
NOVEL_ON_MIXTRAL = {
    "model_type": "novel",
    "architectures": ["Novel", "MixtralForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_novel.NovelConfig"},
}
# The settings of each model, and the damage then done to it.
MODELS = {
    "plain": ({}, None),
    "three groups": ({"config": LLAMA | {"intermediate_size": 384}}, None),
    "act-order": ({"act_order": True}, None),
    "hidden act-order": ({"act_order": True}, d.label(desc_act=False)),
    "asymmetric": ({"sym": False}, None),
    "3 bits": ({"bits": 3}, None),
    "8 bits": ({"bits": 8}, None),
    "v2": ({"v2": True}, None),
    "groups of 16": ({"group_size": 16}, None),
    "groups of 96": ({"config": LLAMA | {"hidden_size": 384, "intermediate_size": 768}, "group_size": 96}, None),
    "zero bias": ({}, d.add(f"{Q_PROJ}.bias", np.zeros(256, np.float16))),
    "declared zero bias": ({"config": QWEN2}, d.assign(f"{Q_PROJ}.bias", ..., 0)),
    "mixtral": ({"config": MIXTRAL}, None),
    "narrow mixtral": ({"config": MIXTRAL | {"intermediate_size": 256}}, None),
    "renamed mixtral": ({"config": MIXTRAL}, d.GPTQMODEL_NAMES),
    "expert bias": (
        {"config": MIXTRAL},
        d.together(d.add(f"{EXPERT}.bias", np.ones(512, np.float16)), d.config(**NOVEL_ON_MIXTRAL)),
    ),
    "gpt-oss": ({"config": MIXTRAL}, d.config(model_type="gpt_oss", architectures=["GptOssForCausalLM"])),
    "qwen3": ({"config": QWEN3}, None),
    "qwen3 with biases": ({"config": QWEN3 | {"attention_bias": True}}, None),
    "unknown type": ({}, d.config(model_type="novel", architectures=["Novel"])),
    "new rope": ({"config": NEW_ROPE}, None),
    "NaN": ({}, d.assign(f"{Q_PROJ}.scales", (0, 0), np.nan)),
}
# model, engine, GPU, TP, verdict, the error's rule
CASES = [
    *(("plain", engine, "a100", 1, SERVED, None) for engine in ENGINES),
    ("plain", "vllm", "a100", 2, SERVED, None),
    ("plain", "vllm", "a100", 3, REFUSED, "tp-misaligned"),
    ("plain", "vllm", "v100", 1, REFUSED, "engine-cannot-load"),
    ("plain", "lmdeploy", "mi300x", 1, REFUSED, "engine-cannot-load"),
    ("three groups", "vllm", "a100", 1, SERVED, None),
    ("three groups", "vllm", "a100", 2, WRONG, "tp-misaligned"),
    ("three groups", "vllm@0.6.4", "v100", 2, REFUSED, "tp-misaligned"),
    ("act-order", "vllm@0.29", "a100", 2, SERVED, None),
    ("act-order", "vllm@0.30", "a100", 1, REFUSED, "act-order-unsupported"),
    ("act-order", "vllm@0.6.4", "mi300x", 1, SERVED, None),
    ("act-order", "vllm@0.6.4", "mi300x", 2, WRONG, "act-order-unsupported"),
    ("act-order", "lmdeploy", "a100", 1, REFUSED, "act-order-unsupported"),
    ("act-order", "exllamav2", "a100", 1, SERVED, None),
    ("hidden act-order", "vllm", "a100", 1, WRONG, "act-order-unsupported"),
    ("hidden act-order", "lmdeploy", "a100", 1, WRONG, "act-order-unsupported"),
    ("asymmetric", "vllm@0.21", "a100", 1, SERVED, None),
    ("asymmetric", "vllm@0.22", "a100", 1, REFUSED, "scheme-unsupported"),
    ("asymmetric", "sglang", "a100", 1, REFUSED, "scheme-unsupported"),
    ("3 bits", "vllm", "a100", 1, REFUSED, "scheme-unsupported"),
    ("8 bits", "vllm", "a100", 1, SERVED, None),
    ("8 bits", "lmdeploy@0.18", "a100", 1, WRONG, "scheme-unsupported"),
    ("v2", "vllm", "a100", 1, SERVED, None),
    ("v2", "vllm@0.6.4", "v100", 1, WRONG, "scheme-unsupported"),
    ("v2", "lmdeploy@0.7.3", "a100", 1, WRONG, "scheme-unsupported"),
    ("v2", "lmdeploy@0.18", "a100", 1, WRONG, "scheme-unsupported"),
    ("groups of 16", "exllamav2", "a100", 1, WRONG, "scheme-unsupported"),
    ("groups of 96", "exllamav2", "a100", 1, WRONG, "scheme-unsupported"),
    ("groups of 96", "vllm@0.6.4", "a100", 1, WRONG, "scheme-unsupported"),
    ("zero bias", "vllm@0.4.0", "a100", 1, REFUSED, "engine-cannot-load"),
    ("zero bias", "vllm", "a100", 1, SERVED, None),
    ("declared zero bias", "exllamav2", "a100", 1, REFUSED, "engine-cannot-load"),
    ("mixtral", "vllm", "a100", 2, SERVED, None),
    ("mixtral", "transformers@5.25", "a100", 1, WRONG, "engine-defect"),
    ("narrow mixtral", "vllm", "a100", 1, SERVED, None),
    ("narrow mixtral", "vllm", "a100", 2, WRONG, "engine-defect"),
    ("renamed mixtral", "vllm", "a100", 1, REFUSED, "engine-cannot-load"),
    ("expert bias", "vllm", "a100", 1, SERVED, None),
    ("expert bias", "vllm", "mi300x", 1, WRONG, "engine-defect"),
    ("gpt-oss", "vllm", "a100", 1, WRONG, "engine-defect"),
    ("qwen3", "transformers@4.50", "a100", 1, REFUSED, "engine-too-old"),
    ("qwen3", "transformers@4.51", "a100", 1, SERVED, None),
    ("qwen3", "vllm", "a100", 1, SERVED, None),
    ("qwen3 with biases", "vllm", "a100", 1, WRONG, "engine-defect"),
    ("unknown type", "transformers", "a100", 1, REFUSED, "engine-too-old"),
    ("new rope", "transformers@4.57", "a100", 1, WRONG, "engine-too-old"),
    ("new rope", "transformers@5.0", "a100", 1, SERVED, None),
    ("new rope", "vllm@0.11", "a100", 1, WRONG, "engine-too-old"),
    ("NaN", "vllm", "a100", 1, WRONG, "bad-scales"),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, (settings, edit) in MODELS.items():
        folder = make_checkpoint(root / name, **settings)
        if edit:
            edit(folder)
    return root


def verdict_in(report):
    (verdict,) = report.checkpoints[0].verdicts
    return verdict


def verdict_on(folder, engine, tp=None):
    return verdict_in(gptqkit.validate(folder, engine=engine, tp=tp))


def engine_faults(folder, engine, tp=None):
    audit = audit_of(folder)
    _, faults = judge(ModelSummary(audit.model, audit.blueprint), parse_target(engine, tp=tp))
    return faults


@pytest.mark.parametrize(("model", "engine", "gpu", "tp", "status", "rule"), CASES)
def test_verdict(models, model, engine, gpu, tp, status, rule):
    report = gptqkit.validate(models / model, engine=engine, gpu=gpu, tp=tp)
    verdict = verdict_in(report)
    assert (verdict.status, report.ok) == (status, status == SERVED), report.findings
    if status == SERVED:
        assert verdict.kernels
    else:
        assert rule in rules(report, "error")


@pytest.mark.parametrize(
    ("model", "engine", "tp", "module", "status", "modules", "limit"),
    [
        ("three groups", "vllm@0.35", 2, "model.layers.0.mlp.down_proj", WRONG, 2, Limit.CUT_BY_RANKS),
        ("narrow mixtral", "vllm@0.35", 2, EXPERT, WRONG, 9, Limit.GROUP_SIZE),
        ("3 bits", "vllm@0.35", 1, "model.layers.0.mlp.down_proj", REFUSED, 14, Limit.BITS),
        ("asymmetric", "sglang@1.0", 1, "model.layers.0.mlp.down_proj", REFUSED, 14, Limit.ASYMMETRIC),
        ("groups of 16", "lmdeploy@0.18", 1, "model.layers.0.mlp.down_proj", REFUSED, 14, Limit.GROUP_SIZE),
        ("declared zero bias", "exllamav2@0.3", 1, Q_PROJ, REFUSED, 1, Limit.OTHER),
    ],
)
def test_one_fault_stands_at_the_first_module_and_counts_all(models, model, engine, tp, module, status, modules, limit):
    (error,) = [fault for fault in engine_faults(models / model, engine, tp) if fault.is_error]
    assert (error.file, error.tensor) == ("model.safetensors", f"{module}.qweight")
    assert (error.data["status"], error.data["modules"], error.data["limit"]) == (status, modules, limit)


def test_the_same_objection_from_several_releases_stays_apart(models):
    releases = ["vllm@0.30", "vllm@0.31", "vllm@0.32", "vllm@0.33"]
    findings = gptqkit.validate(models / "act-order", engine=releases).findings
    assert [finding.count for finding in findings if finding.rule == "act-order-unsupported"] == [1, 1, 1, 1]


def test_a_change_in_vllm_leaves_sglang_alone(models, monkeypatch):
    folder = models / "act-order"
    model = audit_of(folder).model
    features = Vllm(ModelSummary(model, None), parse_target("vllm@0.29")).features
    monkeypatch.setattr(Vllm, "features", replace(features, act_order=False))
    assert verdict_on(folder, "vllm@0.29").status == REFUSED
    assert verdict_on(folder, "sglang@1.0.1").status == SERVED


@pytest.mark.parametrize(
    ("engine", "gpu", "kernel", "warnings"),
    [
        ("vllm", "sm80", "Marlin", set()),
        ("vllm", "H100", "Machete", set()),
        ("vllm", "gfx942", "TritonW4A16", set()),
        ("vllm", "rx7900xtx", "RDNA3W4A16", set()),
        ("vllm", "gfx1201", "RDNAHybridW4A16", {"engine-suspect"}),
        ("vllm@0.6.4", "v100", "Exllama", {"fp16-overflow"}),
    ],
)
def test_kernel_and_its_warnings(models, engine, gpu, kernel, warnings):
    report = gptqkit.validate(models / "plain", engine=engine, gpu=gpu)
    verdict = verdict_in(report)
    assert verdict.kernels == (kernel,)
    assert rules(report) == warnings


def test_working_tp_sizes(models):
    assert verdict_on(models / "plain", "vllm", tp=3).working_tp == (1, 2)
    assert verdict_on(models / "three groups", "vllm").working_tp == (1,)


@pytest.mark.parametrize(("version", "known"), [("0.99", False), ("0.35.9", True), ("0.6.0", True), ("0.5", False)])
def test_a_version_outside_the_profile_is_only_a_warning(models, version, known):
    report = gptqkit.validate(models / "plain", engine=f"vllm@{version}")
    verdict = verdict_in(report)
    assert (report.ok, verdict.version, verdict.version_from) == (True, version, "named")
    assert rules(report) == (set() if known else {"engine-version-unknown"})
    assert verdict.status == ("served" if known else "unknown")


@pytest.mark.parametrize("layout", ["marlin", "exllama", "rocm", "turbomind"])
def test_stock_vllm_refuses_kernel_layouts(models, tmp_path, layout):
    assert gptqkit.convert(models / "plain", tmp_path / "out", to=layout).ok
    assert verdict_on(tmp_path / "out", "vllm").status == REFUSED


def test_workspace_runs_only_on_the_release_that_reads_it(models, tmp_path):
    assert gptqkit.convert(models / "plain", tmp_path / "out", to="turbomind", tp=2).ok
    found = [verdict_on(tmp_path / "out", f"lmdeploy@{version}", tp=2).status for version in ("0.7.3", "0.9", "0.18")]
    assert found == [SERVED, WRONG, REFUSED]


def test_inspect_shows_the_real_settings(models):
    report = gptqkit.inspect(models / "hidden act-order")
    (group,) = report.groups
    assert (group.modules, group.bits, group.group_size, group.act_order) == (14, 4, 128, True)
    assert (report.architecture, report.bits_per_weight) == ("LlamaForCausalLM", 4.125)
    assert [verdict.engine for verdict in report.verdicts] == list(ENGINES)
