"""The generated docs are current, and links lead somewhere."""

import re
import runpy

import pytest
from support import ROOT

from gptqkit.formats.architectures.registry import FAMILIES

GENERATOR = runpy.run_path(str(ROOT / "scripts" / "generate_docs.py"))
PAGES = GENERATOR["PAGES"]
MANUAL = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
LINK_TO_A_FILE = re.compile(r"\]\((?!http|#)([^)#]+)")
LINK_TO_A_HEADING = re.compile(r"\]\((?!http)([^)#]*)#([^)]+)\)")
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
PLACEHOLDER = re.compile(r"\b(?:SRC|DST|ENGINE|MODEL|URL)\b")
NAME_OF_A_PAGE = re.compile(r"docs/\w+\.md")


def missing(paths):
    return [path for path in paths if not path.exists()]


def anchors_in(page):
    prose = CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    return {GENERATOR["anchor_of"](heading) for heading in HEADING.findall(prose)}


@pytest.mark.parametrize("name", PAGES)
def test_generated_page_is_current(request, name):
    if name == "rescues.md":
        request.getfixturevalue("shared")
    committed = (ROOT / "docs" / name).read_text(encoding="utf-8")
    assert committed == PAGES[name](), "run scripts/generate_docs.py"


def test_every_listed_family_is_named():
    page = (ROOT / "docs" / "families.md").read_text(encoding="utf-8")
    assert [name for name, family in FAMILIES.items() if family.build and f"`{name}`" not in page] == []


def test_links_lead_to_files():
    targets = []
    for page in MANUAL:
        targets += [page.parent / link for link in LINK_TO_A_FILE.findall(page.read_text(encoding="utf-8"))]
    assert targets
    assert missing(targets) == []


def test_links_lead_to_headings():
    links = []
    for page in MANUAL:
        for file, anchor in LINK_TO_A_HEADING.findall(page.read_text(encoding="utf-8")):
            links.append((page.name, page.parent / (file or page.name), anchor))
    assert links
    assert [(name, target.name, anchor) for name, target, anchor in links if anchor not in anchors_in(target)] == []


def test_the_rules_page_shows_no_placeholder():
    assert PLACEHOLDER.findall(PAGES["rules.md"]()) == []


def test_pages_that_the_source_names_exist():
    targets = []
    for folder in ("converter", "formats", "validators", "serving"):
        for source in (ROOT / folder).rglob("*.py"):
            targets += [ROOT / name for name in NAME_OF_A_PAGE.findall(source.read_text(encoding="utf-8"))]
    assert targets
    assert missing(targets) == []
