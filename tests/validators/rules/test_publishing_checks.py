"""Each publishing rule fires on its row of tests/rule_cases/publishing.py, and alone."""

import damage
import pytest
from rule_cases.case import Checkpoints
from rule_cases.publishing import DAMAGE, SOUND, TOKEN, seeing
from support import audit_of, make_checkpoint, rules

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


@pytest.mark.parametrize(
    ("saved", "is_enough"),
    [
        ({"preprocessor_config.json": {"size": 224}}, True),
        ({"processor_config.json": {"image_processor": {"size": 224}}}, True),
        ({"params.json": {}, "tekken.json": {}}, True),
        ({"video_preprocessor_config.json": {"size": 224}}, False),
    ],
)
def test_processor_may_be_saved_in_any_form_that_loaders_read(tmp_path, saved, is_enough):
    folder = make_checkpoint(tmp_path / "model")
    seeing(*(damage.write(name, content) for name, content in saved.items()))(folder)
    raised = {fault.rule.name for fault in check_publishing(audit_of(folder).model)}
    assert raised == (set() if is_enough else {"processor-missing"})
