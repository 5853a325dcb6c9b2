"""Each format, on a report of real checkpoints and on documents made by hand. Text must stay text in each."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import damage
import numpy as np
import pytest
from support import make_checkpoint

import gptqkit
from gptqkit.validators.reports.document import Document, Section, Table, VerdictRow, VerdictTable
from gptqkit.validators.reports.formats import FORMATS, render
from gptqkit.validators.reports.heat_maps import Measure, arrange
from gptqkit.validators.rules.catalogue import RULES
from gptqkit.validators.views.validate import present_validate

HOSTILE = (
    "\x1b[2J\n::error::forged\r##[group]<script>alert(1)</script>]]>&|[link](http://example.com)\u202e\x00%0A"
    '" onclick="x `<img src=x>` {{ 7 * 7 }}'
)
MODULES = 14


@pytest.fixture
def validated():
    """A sound checkpoint, and a faulty one with a hostile name for a tensor."""
    make_checkpoint(Path("sound"))
    hostile_tensor = damage.add(f"model.layers.0.{HOSTILE}.weight", np.full(4, np.nan, np.float16))
    damage.together(hostile_tensor, damage.label(desc_act=True))(make_checkpoint(Path("odd, one")))
    report = gptqkit.validate(["sound", "odd, one"], engine=["vllm", "transformers"], statistics=True)
    return present_validate(report)


@pytest.fixture
def hostile_throughout():
    """A document with hostile text in every field that a checkpoint or a server can reach."""
    finding = gptqkit.Finding("bad-scales", "error", message=HOSTILE, file=HOSTILE, tensor=HOSTILE, fix=HOSTILE)
    verdict = VerdictRow._make([HOSTILE] * len(VerdictRow._fields))
    heat_map = arrange(Measure("Measure", "Its meaning.", write=str, heat=float), {HOSTILE: 0.5})
    section = Section(
        title=HOSTILE,
        root=HOSTILE,
        ok=False,
        findings=[finding],
        note=HOSTILE,
        verdicts=[verdict],
        heat_maps=[heat_map],
        body=[HOSTILE, Table([[HOSTILE]]), VerdictTable([verdict])],
    )
    return Document(gptqkit.Report(ok=False, findings=(finding,)), [section])


@pytest.fixture(params=["validated", "hostile_throughout"])
def hostile(request):
    return request.getfixturevalue(request.param)


def document_of(*findings, ok=False, root=""):
    section = Section(title="title", root=root, ok=ok, findings=findings, body=[])
    return Document(gptqkit.Report(ok=ok, findings=findings), [section])


def finding_of(severity="error", message="Message.", file=None):
    return gptqkit.Finding("bad-scales", severity, message, file, tensor=None, fix="Fix.")


def sarif_results(document):
    (run,) = json.loads(render(document, "sarif"))["runs"]
    return run["results"]


def uri_of(result):
    (location,) = result["locations"]
    return location["physicalLocation"]["artifactLocation"]["uri"]


def html_tags(document):
    """Each opening tag of the page, with its attributes."""
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(render(document, "html"))
    return tags


@pytest.mark.parametrize("format_name", FORMATS)
def test_no_control_character_or_forged_line_gets_through(hostile, format_name):
    text = render(hostile, format_name)
    assert "forged" in text
    for line in text.split("\n"):
        assert line.isprintable()
        assert not line.lstrip().startswith("::error::")


def test_sarif_has_a_located_result_for_each_finding(validated):
    results = sarif_results(validated)
    assert [result["ruleId"] for result in results] == [finding.rule for finding in validated.record.findings]
    assert uri_of(results[0]) == "odd%2C%20one/model.safetensors"


def test_sarif_has_all_that_github_requires_for_every_rule():
    findings = [gptqkit.Finding(name, rule.severity, "Wrong.", None, None, rule.fix) for name, rule in RULES.items()]
    section = Section(title="model", root="model", ok=False, findings=findings, body=[])
    log = json.loads(render(Document(gptqkit.Report(ok=False), [section]), "sarif"))
    assert {"$schema", "version", "runs"} <= log.keys()
    (run,) = log["runs"]
    described = run["tool"]["driver"]["rules"]
    assert {rule["id"] for rule in described} == RULES.keys()
    for rule in described:
        assert 0 < len(rule["shortDescription"]["text"]) <= 1024
        assert 0 < len(rule["fullDescription"]["text"]) <= 1024
        assert rule["help"]["text"]
    for result in run["results"]:
        assert described[result["ruleIndex"]]["id"] == result["ruleId"]
        assert result["partialFingerprints"]["primaryLocationLineHash"]
        (location,) = result["locations"]
        assert location["physicalLocation"]["region"].keys() == {"startLine", "startColumn", "endLine", "endColumn"}


def test_sarif_knows_an_alert_again_when_its_figures_change():
    messages = ("3 scales are NaN.", "1,024 scales are NaN.", "3 scales are negative.")
    results = [sarif_results(document_of(finding_of(message=message)))[0] for message in messages]
    first, grown, other = (result["partialFingerprints"] for result in results)
    assert first == grown != other


def test_sarif_places_a_finding_from_the_top_of_the_checkout(monkeypatch):
    Path(".git").mkdir()
    Path("models").mkdir()
    model = make_checkpoint(Path("models/one")).resolve()
    monkeypatch.chdir("models")
    for root in ("one", str(model)):
        (result,) = sarif_results(document_of(finding_of(file=None), root=root))
        assert uri_of(result) == "models/one/config.json"


def test_sarif_message_has_no_link_or_placeholder():
    (result,) = sarif_results(document_of(finding_of(message="[a](b) {0}")))
    assert result["message"]["text"].startswith(r"[a\](b) {{0}}")


@pytest.mark.parametrize(
    ("root", "file", "path"),
    [
        ("model/", "config.json", "model/config.json"),
        ("model/a.safetensors", "a.safetensors", "model/a.safetensors"),
        ("a.safetensors", "a.safetensors", "a.safetensors"),
        ("", "model/config.json", "model/config.json"),
        ("model", None, "model"),
        ("", None, "title"),
    ],
)
def test_finding_is_placed_under_its_sections_root(root, file, path):
    (result,) = sarif_results(document_of(finding_of(file=file), root=root))
    assert uri_of(result) == path


def test_junit_fails_only_the_failed_checkpoint(validated):
    sound, odd = ElementTree.fromstring(render(validated, "junit"))
    errors = [finding for finding in validated.record.findings if finding.severity == "error"]
    assert sound.get("failures") == "0"
    assert odd.get("failures") == str(len(errors))


@pytest.mark.parametrize(
    ("ok", "severities", "tests", "failures"),
    [
        pytest.param(True, ["warning"], 2, 0, id="a warning passes"),
        pytest.param(False, ["warning", "info"], 2, 1, id="a warning fails under --strict"),
        pytest.param(False, ["error", "warning"], 2, 1, id="beside an error it does not"),
        pytest.param(False, [], 1, 1, id="a failure with no finding"),
    ],
)
def test_junit_counts_failures_as_the_exit_code_does(ok, severities, tests, failures):
    document = document_of(*map(finding_of, severities), ok=ok)
    root = ElementTree.fromstring(render(document, "junit"))
    assert int(root.get("tests")) == tests
    assert int(root.get("failures")) == failures


def test_github_has_one_annotation_for_each_finding(validated):
    text = render(validated, "github")
    annotations = re.findall(r"^::\w+ file=odd%2C one/", text, re.MULTILINE)
    assert len(annotations) == len(validated.record.findings)
    assert "##[" not in text
    assert "%0A" not in text


def test_markdown_keeps_its_tables_whole(hostile):
    text = render(hostile, "markdown")
    rows = [line for line in text.splitlines() if line.startswith("|")]
    column_counts = {len(re.findall(r"(?<!\\)\|", row)) - 1 for row in rows}
    assert column_counts == {5, 8}  # findings and verdicts
    assert not re.search(r"<|://|(?<!\\)\[", text)


def test_html_is_one_inert_file(hostile):
    for tag, attributes in html_tags(hostile):
        assert tag not in ("script", "img")
        assert not attributes.keys() & {"src", "href", "onclick"}


def test_html_marks_code_in_a_message():
    page = render(document_of(finding_of(message="Run `a < b` or `c`, not `d.")), "html")
    assert "Run <code>a &lt; b</code> or <code>c</code>, not `d." in page


def test_html_has_two_heat_maps_for_each_checkpoint(validated):
    modules = [attributes["title"] for tag, attributes in html_tags(validated) if tag == "td" and "title" in attributes]
    assert len(set(modules)) == MODULES
    assert len(modules) == 2 * 2 * MODULES
