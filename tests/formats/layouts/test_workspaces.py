"""TurboMind workspaces, against what lmdeploy's own converter wrote."""

import hashlib

import pytest
import yaml
from support import LLAMA, QWEN2, SHARED, load, make_checkpoint, read_json, rules

import gptqkit
from gptqkit.formats.layouts.turbomind.layout import TURBOMIND
from gptqkit.formats.reader import open_model
from gptqkit.formats.sources.folder import open_folder

WEIGHTS = "triton_models/weights"
CASES = sorted(
    (path.parents[1].name, int(path.name[2:])) for path in SHARED.glob("turbomind-workspaces/*/expected/tp*")
) or [("absent", 1)]


def refusal_causes(source):
    return {fault.cause for fault in TURBOMIND.model_refusals(open_model(open_folder(source)), tp=1)}


@pytest.mark.parametrize(("name", "tp"), [case for case in CASES if case[0] != "qwen2_moe"])
def test_workspace_matches_the_manifest(shared, tmp_path, name, tp):
    case, out = shared / "turbomind-workspaces" / name, tmp_path / "out"
    report = gptqkit.convert(case / "source", out, to="turbomind", tp=tp, zero_rule="plain")
    assert report.ok, report.findings
    manifest = read_json(case / "expected" / f"tp{tp}" / "manifest.json")
    written = {
        path.name: {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
        for path in (out / WEIGHTS).iterdir()
        if path.name != "config.yaml"
    }
    assert written == {file: entry for file, entry in manifest["files"].items() if file != "config.yaml"}
    assert {path.name for path in out.iterdir() if path.is_file()} == {*manifest["root_files"], "gptqkit.json"}
    ours, theirs = (yaml.safe_load((x / "config.yaml").read_text()) for x in (out / WEIGHTS, case / f"expected/tp{tp}"))
    ours["model_config"]["model_name"] = manifest["model_name"]
    assert ours == theirs


@pytest.mark.parametrize("tp", [1, 2])
def test_lmdeploys_own_workspace_is_read(shared, tp):
    case = shared / "turbomind-workspaces" / "llama_min"
    assert gptqkit.verify(case / "source", case / "expected" / f"tp{tp}" / "workspace").proof.verdict == "equal"


def test_qwen2_moe_is_refused_because_the_reader_skips_its_shared_expert(shared, tmp_path):
    source = shared / "turbomind-workspaces/qwen2_moe/source"
    report = gptqkit.convert(source, tmp_path / "out", to="turbomind")
    assert rules(report, "error") == {"layout-unsupported"}
    assert refusal_causes(source) == {"tensors skipped by the engine"}
    assert not list(tmp_path.iterdir())


def test_awq_matches_vllms_packer(shared, tmp_path):
    case = shared / "turbomind-workspaces" / "llama_asym"
    assert gptqkit.convert(case / "source", tmp_path / "out", to="awq", zero_rule="plain").ok
    written = {name: hashlib.sha256(x.tobytes()).hexdigest() for name, x in load(tmp_path / "out").items()}
    expected = read_json(case / "expected/awq_gemm/manifest.json")["tensors"]
    assert written == {name: entry["sha256"] for name, entry in expected.items()}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | {"attention_bias": True}, "no file in a workspace"),
        (LLAMA | {"num_attention_heads": 8}, "head size"),
        (LLAMA | {"hidden_act": "gelu"}, "activation"),
        (LLAMA | {"rope_scaling": {"rope_type": "longrope"}}, "rope scaling"),
        (QWEN2 | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}, "tensors skipped by the engine"),
    ],
)
def test_what_the_engine_would_skip_is_refused(tmp_path, config, cause):
    source = make_checkpoint(tmp_path / "source", config)
    report = gptqkit.convert(source, tmp_path / "out", to="turbomind")
    assert rules(report, "error") == {"layout-unsupported"}
    assert cause in refusal_causes(source)


def test_tied_head_and_odd_vocabulary_come_back(tmp_path):
    source = make_checkpoint(tmp_path / "source", QWEN2 | {"tie_word_embeddings": True, "vocab_size": 127})
    assert gptqkit.convert(source, tmp_path / "out", to="turbomind", tp=2).ok
    assert gptqkit.convert(tmp_path / "out", tmp_path / "back", to="gptq").ok
    assert gptqkit.verify(source, tmp_path / "back").proof.verdict == "equal"
    assert gptqkit.validate(tmp_path / "back").ok
