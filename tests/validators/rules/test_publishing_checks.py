"""Each publishing rule fires on its row of tests/rule_cases/publishing.py, and alone."""

import pytest
from rule_cases.case import Checkpoints
from rule_cases.publishing import DAMAGE, SOUND, TOKEN
from support import audit_of, rules

import gptqkit
from gptqkit.validators.rules.catalogue import RULES
from gptqkit.validators.rules.publishing import check_publishing


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("bases"))


@pytest.mark.parametrize("name", DAMAGE)
def test_upload_reports_the_fault(checkpoints, tmp_path, name):
    case = DAMAGE[name]
    folder = checkpoints.edited(case, tmp_path)
    (fault,) = check_publishing(audit_of(folder).model)
    assert case.matches(fault), fault
    assert TOKEN not in repr(fault)

    report = gptqkit.upload(folder, "org/new", dry_run=True)
    assert case.rule in rules(report)
    assert report.ok == (RULES[case.rule].severity != "error")


@pytest.mark.parametrize("name", SOUND)
def test_upload_passes(checkpoints, tmp_path, name):
    report = gptqkit.upload(checkpoints.edited(SOUND[name], tmp_path), "org/new", dry_run=True, strict=True)
    assert report.findings == ()
