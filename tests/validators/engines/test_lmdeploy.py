"""lmdeploy's verdicts, each beside the nearest release or setting that gives another."""

import damage as d
import pytest
from support import DOWN, LLAMA, MIXTRAL, audit_of, edit_json, make_checkpoint

import gptqkit
from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.registry import profile_of
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import EngineOptions

MISTRAL = LLAMA | {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
COMPRESSED = d.converted("compressed-tensors")
AWQ = d.converted("awq")


def without_group_format(folder):
    with edit_json(folder / "config.json") as config:
        del config["quantization_config"]["config_groups"]["group_0"]["format"]


MODELS = {
    "auto-round": ({}, d.label(quant_method="auto-round", packing_format="auto_round:auto_gptq")),
    "compressed": ({}, COMPRESSED),
    "compressed in groups of 32": ({"group_size": 32}, COMPRESSED),
    "compressed in act-order": ({"act_order": True}, COMPRESSED),
    "group without format": ({}, d.together(COMPRESSED, without_group_format)),
    "awq": ({}, AWQ),
    "awq in capitals": ({}, d.together(AWQ, d.label(version="GEMM"))),
    "mistral": ({"config": MISTRAL}, d.unchanged),
    "mistral in awq": ({"config": MISTRAL, "group_size": 64}, AWQ),
    "narrow heads": ({"config": LLAMA | {"num_attention_heads": 8, "num_key_value_heads": 4}}, d.unchanged),
    "dense projection": ({}, d.together(d.unpacked(DOWN), d.label(dynamic={f"-:{DOWN}": {}}))),
    "packed head": ({}, d.together(d.packed("lm_head"), d.label(lm_head=True))),
    "made up": ({}, d.config(architectures=["MadeUpForCausalLM"])),
}
CASES = [
    ("auto-round", "0.18", "refused"),
    ("compressed", "0.11.1", "refused"),
    ("compressed", "0.12.0", "served"),
    ("compressed in groups of 32", "0.12.2", "refused"),
    ("compressed in groups of 32", "0.12.3", "served"),
    ("compressed in act-order", "0.18", "silently wrong"),
    ("group without format", "0.18", "refused"),
    ("awq", "0.18", "served"),
    ("awq in capitals", "0.18", "refused"),
    ("mistral", "0.13", "served"),
    ("mistral", "0.14", "refused"),
    ("mistral in awq", "0.13", "refused"),
    ("mistral in awq", "0.14", "served"),
    ("narrow heads", "0.13", "refused"),
    ("dense projection", "0.13", "refused"),
    ("dense projection", "0.14", "served"),
    ("packed head", "0.13", "refused"),
    ("packed head", "0.18", "unknown"),
    ("made up", "0.18", "refused"),
]


def status_of(folder, release, **options):
    (verdict,) = gptqkit.validate(folder, engine=f"lmdeploy@{release}", **options).checkpoints[0].verdicts
    return verdict.status


def command_for(folder, release, tp=1, expert_parallel=False):
    audit = audit_of(folder)
    target = parse_target(f"lmdeploy@{release}", tp=tp, options=EngineOptions(expert_parallel=expert_parallel))
    return profile_of("lmdeploy")(ModelSummary(audit.model, audit.blueprint), target).command("model")


@pytest.mark.parametrize(("model", "release", "status"), CASES)
def test_verdict(tmp_path, model, release, status):
    settings, edit = MODELS[model]
    folder = make_checkpoint(tmp_path / "model", **settings)
    edit(folder)
    assert status_of(folder, release) == status


def test_a_model_that_turbomind_dropped_is_rescued_for_the_pytorch_engine(tmp_path):
    source = make_checkpoint(tmp_path / "source", config=MISTRAL)
    report = gptqkit.convert(source, tmp_path / "out", engine="lmdeploy@0.18")
    assert (report.ok, report.layout) == (True, "awq")
    assert "--backend pytorch" in command_for(tmp_path / "out", "0.18")
    assert "--backend turbomind" in command_for(tmp_path / "out", "0.13")


@pytest.mark.parametrize(
    ("release", "experts", "status"), [("0.14", 4, "refused"), ("0.15", 4, "served"), ("0.15", 3, "refused")]
)
def test_expert_parallel(tmp_path, release, experts, status):
    folder = make_checkpoint(tmp_path / "model", config=MIXTRAL | {"num_local_experts": experts})
    assert status_of(folder, release, tp=2) == "served"
    assert status_of(folder, release, tp=2, expert_parallel=True) == status


def test_the_command_has_only_flags_of_its_release(tmp_path):
    folder = make_checkpoint(tmp_path / "model", config=MIXTRAL | {"auto_map": {"AutoConfig": "own.Config"}})
    assert "--trust-remote-code" not in command_for(folder, "0.12.3")
    assert command_for(folder, "0.18", tp=2, expert_parallel=True).endswith("--tp 2 --ep 2 --trust-remote-code")
