"""What the reports say about memory."""

import re
import shlex

import pytest
from engines.memory_cases import folder_of
from support import make_checkpoint

import gptqkit
from gptqkit.validators.reports import html, markdown, text
from gptqkit.validators.views.validate import present_validate


@pytest.mark.parametrize("report_format", [text, markdown, html])
def test_a_report_gives_the_figures_and_the_overhead(tmp_path, report_format):
    report = gptqkit.validate(make_checkpoint(tmp_path / "model"), engine="vllm", gpu="rtx4090", dry_load=False)
    shown = report_format.render(present_validate(report))
    for words in ("1.0 kB of cache a token", "less 2.6 GB of overhead", "the whole context of 2,048 tokens fits"):
        assert words in shown


def test_a_size_that_fits_but_cuts_a_group_is_offered_only_as_a_question(shared, tmp_path):
    folder = folder_of("published/Qwen2-VL-2B-Instruct-AWQ", tmp_path)
    report = gptqkit.validate(folder, engine="vllm", gpu="sm80-2gb", headers_only=True, dry_load=False)
    fix = next(finding.fix for finding in report.findings if finding.rule == "weights-do-not-fit")
    command = shlex.split(re.search(r"`(gptqkit [^`]*)`", fix)[1])
    assert command == ["gptqkit", "validate", str(folder), "--for", "vllm", "--gpu", "sm80-2gb", "--tp", "6"]
