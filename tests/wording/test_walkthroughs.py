"""The output that the README and the walk-throughs show is what their commands print."""

import pytest
from support import ROOT
from walkthroughs import PAGES, SESSION, rerun


@pytest.mark.parametrize("page", PAGES)
def test_shown_output_is_true(shared, tmp_path, page):
    shown = (ROOT / page).read_text(encoding="utf-8")
    assert rerun(page, tmp_path) == shown, "run tests/walkthroughs.py, and see that the text around still holds"


def test_every_page_that_shows_output_is_run():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    with_output = {str(page.relative_to(ROOT)) for page in pages if SESSION.search(page.read_text(encoding="utf-8"))}
    assert with_output == PAGES.keys()
