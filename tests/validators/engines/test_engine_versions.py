"""Which release a target stands for."""

import pytest

from gptqkit.formats.faults import CannotRunError
from gptqkit.validators.engines import choice
from gptqkit.validators.engines.choice import parse_target, with_plugin
from gptqkit.validators.engines.installed import Installation


@pytest.mark.parametrize(
    ("given", "release"),
    [
        ("0.29", "0.29"),
        ("v0.29.1", "0.29.1"),
        ("0.29.1+cu128", "0.29.1"),
        ("0.30.0rc1", "0.30.0"),
        ("0.7.3.post1", "0.7.3"),
        ("0.29.x", "0.29"),
    ],
)
def test_a_build_stands_for_its_release(given, release):
    assert str(parse_target(f"vllm@{given}").version) == release


@pytest.mark.parametrize("engine", ["vllm@", "vllm@latest", "tgi"])
def test_an_unknown_engine_or_version_cannot_run(engine):
    with pytest.raises(CannotRunError):
        parse_target(engine)


@pytest.mark.parametrize(
    ("version", "first", "reached"),
    [
        ("0.7.2", "0.7.3", False),
        ("0.7.3", "0.7.3", True),
        ("0.7.0", "0.7", True),
        ("0.10", "0.9.2", True),
        # Without its last number, a version is the latest of its series.
        ("0.7", "0.7.3", True),
        ("0.7", "0.8", False),
        ("4", "4.57", True),
        ("4", "5", False),
    ],
)
def test_since(version, first, reached):
    assert parse_target(f"vllm@{version}").since(first) == reached


@pytest.mark.parametrize(
    ("engine", "installed", "version", "version_from"),
    [
        ("vllm", None, "0.35.0", "newest known"),
        ("vllm", "0.29.1+cu128", "0.29.1", "installed"),
        ("vllm@0.6", "0.29.1+cu128", "0.6", "named"),
    ],
)
def test_version_is_named_installed_or_newest(monkeypatch, engine, installed, version, version_from):
    installation = installed and Installation("python", installed)
    monkeypatch.setattr(choice, "installed_here", lambda package: installation)
    target = parse_target(engine)
    assert (str(target.version), target.version_from) == (version, version_from)


def test_the_plugin_changes_nothing_of_a_target_but_its_engine():
    plugged = parse_target("vllm+gptqkit@0.35", "h100", 2)
    assert with_plugin(parse_target("vllm@0.35", "h100", 2)) == plugged
    assert with_plugin(plugged) == plugged
    assert with_plugin(parse_target("sglang")) is None
