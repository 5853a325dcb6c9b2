"""`validate --for`: each known trap, beside the nearest setting that works."""

import damage as d
import numpy as np
import pytest
from support import LLAMA, MIXTRAL, Q_PROJ, QWEN2, make_checkpoint, rules

import gptqkit
from gptqkit.validators.engines import verdict as verdicts

WRONG, REFUSED, SERVED = "silently wrong", "refused", "served"
EXPERT = "model.layers.0.block_sparse_moe.experts.0.w1"
NEW_ROPE = LLAMA | {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
QWEN3 = LLAMA | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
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
        d.together(
            d.add(f"{EXPERT}.bias", np.ones(512, np.float16)), d.config(model_type="novel", architectures=["Novel"])
        ),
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
    *(("plain", engine, "a100", 1, SERVED, None) for engine in verdicts.PROFILES),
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
        (edit or d.together())(make_checkpoint(root / name, **settings))
    return root


def judged(folder, engine, gpu=None, tp=None):
    report = gptqkit.validate(folder, engine=engine, gpu=gpu, tp=tp)
    return report, report.checkpoints[0].verdicts[0]


@pytest.mark.parametrize(("model", "engine", "gpu", "tp", "status", "rule"), CASES)
def test_verdict(models, model, engine, gpu, tp, status, rule):
    report, verdict = judged(models / model, engine, gpu, tp)
    assert (verdict.status, report.ok) == (status, status == SERVED), report.findings
    assert rule in rules(report, "error") if rule else verdict.kernels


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
    report, verdict = judged(models / "plain", engine, gpu)
    assert verdict.kernels == (kernel,)
    assert rules(report) == warnings


def test_working_tp_sizes(models):
    assert judged(models / "plain", "vllm", tp=3)[1].working_tp == (1, 2)
    assert judged(models / "three groups", "vllm")[1].working_tp == (1,)


def test_version_is_named_installed_or_newest(models, monkeypatch):
    folder = models / "plain"
    monkeypatch.setattr(verdicts, "_installed_version", lambda package: None)
    assert (judged(folder, "vllm")[1].version, judged(folder, "vllm")[1].version_from) == ("0.35.0", "newest known")
    monkeypatch.setattr(verdicts, "_installed_version", lambda package: "0.29.1+cu128")
    assert (judged(folder, "vllm")[1].version, judged(folder, "vllm")[1].version_from) == ("0.29.1", "installed")
    report, verdict = judged(folder, "vllm@0.99")
    assert (report.ok, rules(report), verdict.version_from) == (True, {"engine-version-unknown"}, "named")


@pytest.mark.parametrize("layout", ["marlin", "exllama", "rocm", "turbomind"])
def test_stock_vllm_refuses_kernel_layouts(models, tmp_path, layout):
    assert gptqkit.convert(models / "plain", tmp_path / "out", to=layout).ok
    assert judged(tmp_path / "out", "vllm")[1].status == REFUSED


def test_workspace_runs_only_on_the_release_that_reads_it(models, tmp_path):
    assert gptqkit.convert(models / "plain", tmp_path / "out", to="turbomind", tp=2).ok
    found = [judged(tmp_path / "out", f"lmdeploy@{version}", tp=2)[1].status for version in ("0.7.3", "0.9", "0.18")]
    assert found == [SERVED, WRONG, REFUSED]


def test_inspect_shows_the_real_settings(models):
    report = gptqkit.inspect(models / "hidden act-order")
    (group,) = report.groups
    assert (group.modules, group.bits, group.group_size, group.act_order) == (14, 4, 128, True)
    assert (report.architecture, report.bits_per_weight) == ("LlamaForCausalLM", 4.125)
    assert [verdict.engine for verdict in report.verdicts] == list(verdicts.PROFILES)
