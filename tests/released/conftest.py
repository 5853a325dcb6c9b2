"""One recording of each release, and one of today's code."""

import os

import pytest
from released_cases import make_sources, make_workplace, reporting_commands, writing_commands
from released_history import extract, is_in_history, read_releases, record


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    make_sources(folder)
    return folder


@pytest.fixture(scope="session", params=read_releases(), ids=lambda release: release.version)
def released(request, sources, tmp_path_factory):
    """What a released commit offered, printed and wrote."""
    commit = request.param.commit
    if not is_in_history(commit):
        reason = f"the released commit {commit} is not in git history; use a full clone"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    package = tmp_path_factory.mktemp("release") / "gptqkit"
    extract(commit, package)
    folder = make_workplace(tmp_path_factory.mktemp("released"), sources)
    return record(folder, reporting_commands() | writing_commands(), package)


@pytest.fixture(scope="session")
def today(sources, tmp_path_factory):
    """What today's code offers and prints."""
    return record(make_workplace(tmp_path_factory.mktemp("today"), sources), reporting_commands())
