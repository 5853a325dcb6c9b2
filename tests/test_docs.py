"""The generated docs are current, and links lead somewhere."""

import re
import runpy

import pytest
from support import ROOT

from gptqkit.formats.architectures.registry import FAMILIES

PAGES = runpy.run_path(str(ROOT / "scripts" / "generate_docs.py"))["PAGES"]
LINK_TO_A_FILE = re.compile(r"\]\((?!http|#)([^)#]+)")
NAME_OF_A_PAGE = re.compile(r"docs/\w+\.md")


def missing(paths):
    return [path for path in paths if not path.exists()]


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
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        targets += [page.parent / link for link in LINK_TO_A_FILE.findall(page.read_text(encoding="utf-8"))]
    assert targets
    assert missing(targets) == []


def test_pages_that_the_source_names_exist():
    targets = []
    for folder in ("converter", "formats", "validators", "serving"):
        for source in (ROOT / folder).rglob("*.py"):
            targets += [ROOT / name for name in NAME_OF_A_PAGE.findall(source.read_text(encoding="utf-8"))]
    assert targets
    assert missing(targets) == []
