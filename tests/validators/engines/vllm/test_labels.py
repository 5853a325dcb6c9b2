"""Which modules vLLM builds packed, by the label that a checkpoint has and by the one that we write."""

import damage as d
import pytest
import vllm_label_cases as cases
from engines.sweep.checkpoints import write_dense, write_packed
from engines.sweep.recipes import Recipe
from support import LLAMA, audit_of, read_json, rules, set_label
from vllm_label_cases import CASES, CONVERTED, REFUSED, SERVED

import gptqkit
from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.verdict import judge


def judged(folder, version="0.35.0"):
    """The verdict and the faults of the profile alone."""
    return judge(ModelSummary(audit_of(folder).model, None), parse_target(f"vllm@{version}"))


def status(folder, version="0.35.0"):
    verdict, _ = judged(folder, version)
    return verdict.status


@pytest.mark.parametrize("name", CASES)
def test_each_release_reads_the_label_in_its_own_way(tmp_path, name):
    config, edits, expected = CASES[name]
    folder = cases.made(tmp_path / "model", config, edits)
    assert {version: status(folder, version) for version in expected} == expected


@pytest.mark.parametrize("name", CONVERTED)
def test_written_label_is_served_and_a_poorer_one_is_not(tmp_path, name):
    config, edits, layout, poorer = CONVERTED[name]
    out = cases.converted(tmp_path, config, edits, layout)
    assert not rules(gptqkit.validate(out))
    assert status(out) == SERVED
    set_label(out, **poorer)
    assert status(out) == REFUSED


@pytest.mark.parametrize("layout", ["gptq", "awq"])
def test_plain_model_gets_no_rule_and_no_list(tmp_path, layout):
    label = read_json(cases.converted(tmp_path, LLAMA, [], layout) / "config.json")["quantization_config"]
    assert label.keys().isdisjoint({"dynamic", "modules_in_block_to_quantize", "modules_to_not_convert"})


def test_draft_layer_that_the_drafter_fails_on_is_a_warning(tmp_path):
    folder = cases.made(
        tmp_path / "model", LLAMA, [cases.DRAFT, d.label(modules_in_block_to_quantize=cases.PROJECTIONS)]
    )
    verdict, faults = judged(folder)
    assert verdict.status == SERVED
    assert [(fault.rule.name, fault.tensor) for fault in faults] == [
        ("module-unlisted", "model.layers.2.self_attn.o_proj")
    ]


def test_packed_embedding_is_refused(shared):
    verdict, faults = judged(shared / "families" / "gptqmodel-llama-packed-embedding")
    assert verdict.status == REFUSED
    assert "model.embed_tokens.qweight" in [fault.tensor for fault in faults]


def test_exclusion_by_extra_config_is_not_blamed_on_dynamic(tmp_path):
    folder = cases.made(tmp_path / "model", LLAMA, [cases.auto_round(extra_config={".*o_proj.*": {"bits": 16}})])
    assert {fault.cause for fault in audit_of(folder).faults} == {"excluded by extra_config"}


def test_tower_without_its_level_is_refused_and_moved(shared, tmp_path):
    source = shared / "families" / "gptqmodel-gemma3"
    assert status(source) == REFUSED
    assert gptqkit.convert(source, tmp_path / "out", engine="vllm@0.35.0", tp=2).ok
    assert status(tmp_path / "out") == SERVED


@pytest.mark.parametrize(("label", "scheme", "expected"), [("gptq", "sym", REFUSED), ("awq", "asym", SERVED)])
def test_minimax_experts_are_looked_up_under_another_name(shared, tmp_path, label, scheme, expected):
    write_dense(tmp_path / "dense", "minimax_m2")
    write_packed(tmp_path / "model", tmp_path / "dense", Recipe(label, scheme, 128))
    assert status(tmp_path / "model") == expected
    assert gptqkit.convert(tmp_path / "model", tmp_path / "out", engine="vllm@0.35.0").ok
    assert status(tmp_path / "out") == SERVED
