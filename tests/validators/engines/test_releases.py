"""A release that no table has is judged by its neighbours."""

import pytest

from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.loads import NOT_ASKED, Load
from gptqkit.validators.engines.objections import CountedObjection, refused, status_of, wrong
from gptqkit.validators.engines.releases import objections_of_release
from gptqkit.validators.engines.rules import ENGINE_DEFECT
from gptqkit.validators.engines.tables import Table

TABLE = Table({"releases": ["1.0.0", "1.2.0"], "topics": {}})
REFUSED = refused(ENGINE_DEFECT, "it stops", "loader")
WRONG = wrong(ENGINE_DEFECT, "it misreads", "loader")
LOADED = Load(decided=True)


def status(version, before, after, load=NOT_ASKED):
    """The verdict if the profile has one objection, or None, before 1.2 and the other from then on."""

    def ask(target):
        objection = after if target.since("1.2") else before
        return [CountedObjection(objection, 1)] if objection else []

    found = objections_of_release(ask, TABLE, parse_target(f"vllm@{version}"), load)
    return status_of(objection for objection, _ in load.before(found))


@pytest.mark.parametrize(
    ("version", "before", "after", "expected"),
    [
        ("1.0", REFUSED, None, "refused"),
        ("1.1", None, None, "served"),
        ("1.1", REFUSED, REFUSED, "refused"),
        ("1.1", REFUSED, None, "unknown"),
        ("1.1", None, WRONG, "unknown"),
        ("1.2.7", REFUSED, None, "served"),
        ("2.0", None, None, "unknown"),
        ("2.0", None, REFUSED, "refused"),
        ("2.0", None, REFUSED.from_table(), "unknown"),
        ("0.9", None, None, "unknown"),
        ("0.9", REFUSED.from_table(), None, "refused"),
    ],
)
def test_by_the_tables(version, before, after, expected):
    assert status(version, before, after) == expected


@pytest.mark.parametrize(
    ("version", "before", "after", "expected"),
    [
        ("1.1", REFUSED, None, "served"),
        ("1.1", WRONG, None, "unknown"),
        ("1.2", None, REFUSED.unseen_by_load(), "refused"),
        ("2.0", None, REFUSED, "served"),
        ("2.0", None, WRONG, "silently wrong"),
    ],
)
def test_a_clean_load_settles_only_what_it_can_show(version, before, after, expected):
    assert status(version, before, after, LOADED) == expected
