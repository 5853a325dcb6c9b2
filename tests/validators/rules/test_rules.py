"""Each rule of an audit or a scan fires on its damage, and none fires on the nearest sound checkpoint.

The rows are in tests/rule_cases/, by topic. tests/wording/test_rule_messages.py reads the same rows.
"""

import damage as d
import numpy as np
import pytest
from rule_cases.case import Checkpoints
from rule_cases.every_topic import DAMAGE, SOUND
from support import DOWN, Q_PROJ, faults_of, make_checkpoint, rules

import gptqkit
from gptqkit.validators.rules.catalogue import RULES

# Bare weights files can be converted, and every conversion puts a wrong prefix right.
CONVERTIBLE_ERRORS = {"no config.json", "the prefix that torch.compile leaves"}
# The config calls this expert packed, which is an error of its own.
WARNINGS_BESIDE_AN_ERROR = {"one dense expert"}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("bases"))


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_raises_its_fault(checkpoints, tmp_path, name):
    case = DAMAGE[name]
    folder = checkpoints.edited(case, tmp_path)
    faults = faults_of(folder)
    assert any(case.matches(fault) for fault in faults), faults

    report = gptqkit.validate(folder)
    assert any(finding.rule == case.rule and finding.fix for finding in report.findings)
    if RULES[case.rule].severity != "error":
        assert report.ok == (name not in WARNINGS_BESIDE_AN_ERROR), report.findings
    else:
        assert not report.ok
        converted = gptqkit.convert(folder, tmp_path / "out", to="exllama")
        if name not in CONVERTIBLE_ERRORS:
            assert case.rule in rules(converted, "error")
            assert not converted.ok
            assert not (tmp_path / "out").exists()
    assert not (folder / "ran").exists(), "code in the checkpoint was run"


@pytest.mark.parametrize("name", SOUND)
def test_sound_checkpoint_raises_nothing(checkpoints, tmp_path, name):
    folder = checkpoints.edited(SOUND[name], tmp_path)
    assert gptqkit.validate(folder, strict=True).findings == ()
    assert gptqkit.convert(folder, tmp_path / "out", to="exllama").ok


def test_headers_only_says_what_it_skipped(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    d.assign(f"{Q_PROJ}.scales", ..., np.nan)(folder)
    report = gptqkit.validate(folder, headers_only=True)
    assert report.ok
    assert rules(report) == {"check-skipped"}
    assert "scales" in report.checkpoints[0].skipped


def test_every_reason_is_listed_at_once(tmp_path):
    folder = make_checkpoint(tmp_path / "model", act_order=True)
    d.together(d.drop("model.norm"), d.assign(f"{DOWN}.scales", ..., np.nan), d.label(bits=8))(folder)
    report = gptqkit.convert(folder, tmp_path / "out", to="awq")
    assert rules(report, "error") == {"missing-tensor", "bad-scales", "config-tensor-mismatch", "layout-unsupported"}


@pytest.mark.parametrize("layout", ["marlin", "turbomind"])
def test_only_the_receipt_shows_a_flipped_bit(tmp_path, layout):
    folder = make_checkpoint(tmp_path / "model")
    d.converted(layout)(folder)
    assert gptqkit.validate(folder, strict=True).ok
    files = [path for path in folder.rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    d.flip_last_bit(largest)(folder)
    assert rules(gptqkit.validate(folder)) == {"receipt-mismatch"}
