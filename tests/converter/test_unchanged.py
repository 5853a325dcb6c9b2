"""A source that its engine serves comes out of `convert --for` as it went in."""

import damage
import numpy as np
import pytest
from support import DAMAGED, Q_PROJ, SHARED, kinds, load, make_checkpoint, read_json, rules, shared_names

import gptqkit
from gptqkit.validators.engines import verdict
from gptqkit.validators.engines.objections import CountedObjection, unknown

ENGINES = ("vllm@0.35", "vllm@0.9.2", "vllm+gptqkit@0.35", "sglang", "lmdeploy", "transformers", "exllamav2")
LABEL_FILES = ("config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")
SOURCES = [
    f"{folder}/{name}"
    for folder in ("checkpoints", "families")
    for name in shared_names(folder)
    if name not in DAMAGED and (SHARED / folder / name / "config.json").exists()
]


def labels(folder):
    return {name: (folder / name).read_bytes() for name in LABEL_FILES if (folder / name).exists()}


def stored(folder):
    return {name: (values.dtype, values.shape, values.tobytes()) for name, values in load(folder).items()}


def assert_unchanged(report, source, out):
    assert report.ok, report.findings
    assert report.rewrites == ()
    assert report.proof.verdict == "equal"
    assert labels(out) == labels(source)
    assert stored(out) == stored(source)


@pytest.mark.parametrize("name", SOURCES)
def test_served_source_is_never_refused_or_relabelled(shared, tmp_path, name):
    source = shared / name
    (checked,) = gptqkit.validate(source, engine=ENGINES).checkpoints
    served = [f"{found.engine}@{found.version}" for found in checked.verdicts if found.status == "served"]
    if not served:
        pytest.skip("no engine serves it")
    for engine in served[1:]:
        planned = gptqkit.convert(source, tmp_path / "out", engine=engine, dry_run=True)
        assert planned.ok, planned.findings
        assert planned.rewrites == ()
    report = gptqkit.convert(source, tmp_path / "out", engine=served[0], act_order="dense", max_shard_size="200KB")
    assert report.ok, report.findings
    assert report.already_served
    assert labels(tmp_path / "out") == labels(source)
    assert gptqkit.verify(source, tmp_path / "out").ok


def test_tensors_that_a_rewrite_would_drop_are_kept(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    damage.add(f"{Q_PROJ}.bias", np.zeros(256, np.float16))(source)
    report = gptqkit.convert(source, tmp_path / "out", engine="vllm@0.35")
    assert_unchanged(report, source, tmp_path / "out")
    assert "config.json" in read_json(tmp_path / "out" / "gptqkit.json")["files"]


def test_wrong_label_that_the_engine_does_not_mind_is_kept_with_a_warning(tmp_path):
    source = make_checkpoint(tmp_path / "source", v2=True)
    damage.label(checkpoint_format="gptq")(source)
    assert not gptqkit.validate(source).ok
    report = gptqkit.convert(source, tmp_path / "out", engine="vllm@0.35")
    assert_unchanged(report, source, tmp_path / "out")
    assert "layout-caveat" in rules(report)
    assert "label-corrected" not in rules(report)


def test_flag_that_asks_for_a_change_gets_it(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    report = gptqkit.convert(source, tmp_path / "out", engine="vllm@0.35", dtype="bfloat16")
    assert report.ok
    assert "cast" in kinds(report)


def test_damaged_values_still_stop_it(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    damage.add("model.norm.weight", np.full(256, np.nan, np.float16))(source)
    report = gptqkit.convert(source, tmp_path / "out", engine="vllm@0.35")
    assert not report.ok
    assert not (tmp_path / "out").exists()


def test_source_with_no_verdict_is_kept_if_no_plan_has_one(tmp_path, monkeypatch):
    doubt = CountedObjection(unknown("nothing is known", "test"), 1)
    monkeypatch.setattr(verdict, "_ask_profile", lambda *_: iter([doubt]))
    source = make_checkpoint(tmp_path / "source")
    report = gptqkit.convert(source, tmp_path / "out", engine="vllm@0.35")
    assert_unchanged(report, source, tmp_path / "out")
    assert report.verdict.status == "unknown"
    assert not report.already_served
