"""A report that leaves checks out says so where it ends."""

import damage as d
import pytest
from support import make_checkpoint

import gptqkit
from gptqkit.converter.views import present_convert
from gptqkit.validators.reports import github, junit, markdown, text
from gptqkit.validators.views.validate import present_validate


@pytest.fixture
def unknown(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    d.config(model_type="novel", auto_map={})(folder)
    return folder


def last_line(document):
    return text.render(document).splitlines()[-1]


@pytest.mark.parametrize("ignore", [(), ("check-skipped",)])
def test_validate_names_the_skipped_checks(unknown, ignore):
    line = last_line(present_validate(gptqkit.validate(unknown, ignore=ignore)))
    assert "Some checks were skipped: missing tensors, sizes" in line


@pytest.mark.parametrize("form", [github, junit, markdown])
def test_the_outcome_says_so_in_other_formats(unknown, form):
    assert "some checks were skipped" in form.render(present_validate(gptqkit.validate(unknown)))


def test_convert_says_so(unknown, tmp_path):
    assert "were skipped" in last_line(present_convert(gptqkit.convert(unknown, tmp_path / "out", to="gptq")))


def test_a_full_check_does_not(tmp_path):
    assert "were skipped" not in last_line(present_validate(gptqkit.validate(make_checkpoint(tmp_path / "model"))))
