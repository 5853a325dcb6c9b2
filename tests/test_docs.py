"""The generated docs are current, and links lead somewhere."""

import re
import runpy

import pytest
from support import ROOT

PAGES = runpy.run_path(str(ROOT / "scripts" / "generate_docs.py"))["PAGES"]


@pytest.mark.parametrize("name", PAGES)
def test_generated_page_is_current(request, name):
    if name == "rescues.md":
        request.getfixturevalue("shared")
    assert (ROOT / "docs" / name).read_text(encoding="utf-8") == PAGES[name](), "run scripts/generate_docs.py"


def test_links_and_named_pages_exist():
    targets = [
        page.parent / link
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    for folder in ("converter", "formats", "validators", "serving"):
        for source in (ROOT / folder).rglob("*.py"):
            targets += [ROOT / name for name in re.findall(r"docs/\w+\.md", source.read_text(encoding="utf-8"))]
    assert targets
    assert [target for target in targets if not target.exists()] == []
