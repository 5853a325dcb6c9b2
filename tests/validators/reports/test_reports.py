"""The CI formats. Text from a checkpoint must stay text in each."""

import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import damage as d
import numpy as np
import pytest
from support import ROOT, make_checkpoint

import gptqkit
from gptqkit.validators.reports.formats import FORMATS

HOSTILE = "\x1b[2J\n::error::forged\r##[group]<script>alert(1)</script>]]>&|[link](http://example.com)\u202e\x00%0A"


@pytest.fixture
def report():
    make_checkpoint(Path("sound"))
    hostile = d.add(f"model.layers.0.{HOSTILE}.weight", np.full(4, np.nan, np.float16))
    d.together(hostile, d.label(desc_act=True))(make_checkpoint(Path("odd, one")))
    return gptqkit.validate(["sound", "odd, one"], engine=["vllm", "transformers"], statistics=True)


@pytest.mark.parametrize("style", FORMATS)
def test_no_control_character_or_forged_line_gets_through(report, style):
    text = FORMATS[style](report)
    assert "forged" in text
    assert all(line.isprintable() and not line.lstrip().startswith("::error::") for line in text.split("\n"))


def test_sarif_has_a_located_result_for_each_finding(report):
    (run,) = json.loads(FORMATS["sarif"](report))["runs"]
    assert [result["ruleId"] for result in run["results"]] == [finding.rule for finding in report.findings]
    place = run["results"][0]["locations"][0]["physicalLocation"]["artifactLocation"]
    assert place == {"uri": "odd%2C%20one/model.safetensors"}


def test_junit_fails_only_the_failed_checkpoint(report):
    sound, odd = ElementTree.fromstring(FORMATS["junit"](report))
    errors = sum(finding.severity == "error" for finding in report.findings)
    assert (sound.get("failures"), odd.get("failures")) == ("0", str(errors))


def test_github_has_one_annotation_for_each_finding(report):
    text = FORMATS["github"](report)
    assert len(re.findall(r"^::\w+ file=odd%2C one/", text, re.MULTILINE)) == len(report.findings)
    assert "##[" not in text
    assert "%0A" not in text


def test_markdown_keeps_its_tables_whole(report):
    text = FORMATS["markdown"](report)
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in text.splitlines() if line.startswith("|")} == {6, 8}
    assert not re.search(r"<|://|(?<!\\)\[", text)


def test_html_is_one_inert_file_with_its_heat_maps(report):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(FORMATS["html"](report))
    assert not [tag for tag, attributes in tags if tag == "script" or attributes.keys() & {"src", "href"}]
    cells = [attributes["title"] for tag, attributes in tags if tag == "td" and "title" in attributes]
    assert (len(cells), len(set(cells))) == (2 * 2 * 14, 14)


@pytest.mark.usefixtures("report")
@pytest.mark.parametrize(("checkpoints", "code"), [("sound", 0), ("sound\nodd, one\n", 1), ("nowhere", 2)])
def test_action_writes_annotations_summary_and_sarif(checkpoints, code):
    inputs = {"INPUT_CHECKPOINTS": checkpoints, "INPUT_FOR": "vllm lmdeploy", "INPUT_TP": "1, 2"}
    inputs |= {"INPUT_SARIF": "out.sarif", "GITHUB_STEP_SUMMARY": "summary.md"}
    command = [sys.executable, ROOT / "scripts" / "github_action.py"]
    done = subprocess.run(command, env=os.environ | inputs, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("\n::error") + done.stdout.startswith("::error") > 0) == (code, code > 0)
    if code < 2:
        assert Path("summary.md").read_text().count("| served |") >= 4
        assert bool(json.loads(Path("out.sarif").read_text())["runs"][0]["results"]) == bool(code)
