"""Long lists of patterns and names: the shortcuts give what the `regex` library and `in` give, in linear work."""

import random
import re

import pytest
import regex

from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.fragments import Fragments, NameParts
from gptqkit.formats.patterns import Patterns

_PIECES = (*"ab1120..", r"\.", r"\.", r"\d", ".*", ".*?", "[a1]", "(a|1)", "(?:", *"()|^$*+?", "{2}", "(?i)", "(?!a)")


def _names(rng, count):
    return ["".join(rng.choices("aabbA1120...\n", k=rng.randrange(7))) for _ in range(count)]


def _experts(count):
    return [f"model.layers.{number // 100}.mlp.experts.{number % 100}.up_proj" for number in range(count)]


@pytest.mark.parametrize("anywhere", [False, True])
def test_random_patterns_match_as_in_the_regex_library(anywhere):
    rng = random.Random(0)
    expected = {}
    for _ in range(1500):
        pattern = "".join(rng.choices(_PIECES, k=rng.randrange(1, 6)))
        try:
            expected[pattern] = regex.compile(f".*?(?:{pattern})" if anywhere else pattern)
        except regex.error:
            with pytest.raises(CheckpointError):
                Patterns([pattern], None, anywhere)
    patterns = Patterns(list(expected), None, anywhere)
    for name in _names(rng, 150):
        matches = [position for position, compiled in enumerate(expected.values()) if compiled.match(name)]
        assert patterns.matching(name) == matches


def test_random_entries_are_found_wherever_they_are_part_of_a_name():
    rng = random.Random(0)
    entries = _names(rng, 300)
    parts = NameParts(entries)
    for name in _names(rng, 300):
        assert sorted(parts.found_in(name)) == sorted(entry for entry in entries if entry in name)


@pytest.mark.parametrize(
    "rule_for",
    [
        lambda name: re.escape(name) + "$",
        lambda name: f"^{name}$",
        lambda name: f".*{re.escape(name.removeprefix('model'))}.*",
        lambda name: re.escape(name.removesuffix("up_proj")) + "(gate|up)_proj",
    ],
)
def test_a_name_is_tried_only_on_its_own_rule(rule_for, monkeypatch):
    names = _experts(400)
    tried = []
    confirm = Patterns._confirm
    monkeypatch.setattr(Patterns, "_confirm", lambda *arguments: tried.append(arguments) or confirm(*arguments))
    patterns = Patterns([rule_for(name) for name in names], None)
    assert [patterns.matching(name) for name in names] == [[position] for position in range(len(names))]
    assert len(tried) == len(names)


def test_more_entries_of_one_kind_take_no_more_searches():
    few, many = (Fragments(map(re.escape, _experts(count))) for count in (100, 1000))
    assert len(many._searches) == len(few._searches)
