"""What a conversion does about its source's faults, and that it finds them on the one read that it makes."""

import damage
import numpy as np
import pytest
from support import Q_PROJ, edit_json, make_checkpoint, rules

import gptqkit
from gptqkit.converter.shards import Shard

# Both are written before the second layer.
NAN_IN_HEAD = damage.assign("lm_head.weight", (3, 5), np.nan)
BLANK_CODES = damage.replace(f"{Q_PROJ}.qweight", np.zeros_like)


@pytest.mark.parametrize(
    ("settings", "edit"),
    [
        ({}, damage.label(bits=8, group_size=32)),
        ({"sym": False}, damage.label(sym=True)),
        ({"act_order": True}, damage.label(desc_act=False)),
        ({"v2": True}, damage.label(checkpoint_format="gptq")),
        ({}, damage.label(dynamic={"-:.*down_proj": {}})),
    ],
)
def test_wrong_config_is_corrected_and_said(tmp_path, settings, edit):
    truthful = make_checkpoint(tmp_path / "truthful", **settings)
    source = make_checkpoint(tmp_path / "source", **settings)
    edit(source)
    assert not gptqkit.convert(source, tmp_path / "out", to="marlin").ok
    assert rules(gptqkit.convert(source, tmp_path / "out", to="gptq")) == {"label-corrected"}
    assert gptqkit.verify(truthful, tmp_path / "out").ok


def test_two_readings_are_refused_until_a_flag_decides(tmp_path):
    truthful = make_checkpoint(tmp_path / "truthful", sym=False, v2=True)
    source = make_checkpoint(tmp_path / "source", sym=False, v2=True)
    damage.label(checkpoint_format="gptq")(source)
    out = tmp_path / "out"

    assert rules(gptqkit.convert(source, out, to="gptq", zero_rule="plain"), "error") == {"zero-convention"}
    assert gptqkit.convert(source, out, to="gptq", zero_rule="plain", zero_format="v2").ok
    assert gptqkit.verify(truthful, out).ok


@pytest.mark.parametrize(
    ("edit", "rule", "tensor"),
    [(NAN_IN_HEAD, "non-finite-weight", "lm_head.weight"), (BLANK_CODES, "bad-payload", f"{Q_PROJ}.qweight")],
)
def test_damaged_values_end_the_run_early(tmp_path, monkeypatch, edit, rule, tensor):
    source = make_checkpoint(tmp_path / "source")
    edit(source)
    written = []
    real_write = Shard.write

    def write(shard, portion, root):
        written.extend(name for job in portion.jobs.items for name in job.holds)
        real_write(shard, portion, root)

    monkeypatch.setattr(Shard, "write", write)
    report = gptqkit.convert(source, tmp_path / "out", to="marlin", max_shard_size="50KB", jobs=1)

    assert [(finding.rule, finding.tensor, finding.count) for finding in report.findings] == [(rule, tensor, 1)]
    assert written
    assert not any(name.startswith("model.layers.1.") for name in written)
    assert not (tmp_path / "out").exists()


def test_ignored_damage_is_carried_over(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    BLANK_CODES(source)
    report = gptqkit.convert(source, tmp_path / "out", to="marlin", ignore=["bad-payload"])
    assert report.ok
    assert report.findings == ()


def test_what_cannot_be_read_cannot_be_ignored(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    damage.drop(f"{Q_PROJ}.scales")(source)
    report = gptqkit.convert(source, tmp_path / "out", to="marlin", ignore=["missing-tensor"])
    assert rules(report, "error") == {"missing-tensor"}
    assert not (tmp_path / "out").exists()


def test_source_is_held_to_its_own_receipt(tmp_path):
    source = tmp_path / "source"
    assert gptqkit.convert(make_checkpoint(tmp_path / "original"), source, to="gptq").ok
    with edit_json(source / "gptqkit.json") as receipt:
        receipt["files"][damage.FILE]["sha256"] = "0" * 64

    report = gptqkit.convert(source, tmp_path / "out", to="marlin")
    assert [(finding.rule, finding.file) for finding in report.findings] == [("receipt-mismatch", damage.FILE)]
    assert not (tmp_path / "out").exists()
