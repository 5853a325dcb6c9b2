"""A mistake in any writer, packer or rewrite stops the conversion, and nothing is published."""

from functools import cache

import pytest
from mutating import plant
from mutation_sources import SOURCES
from mutations import CODECS, MUTATIONS
from support import DOWN, kinds, rules

import gptqkit
from gptqkit.formats.dtypes import FLOAT16
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.registry import KERNEL_CODECS, LAYOUTS, READABLE
from gptqkit.formats.rewrite_kinds import RewriteKind


@pytest.fixture(scope="module")
def convert(tmp_path_factory):
    """Convert one of the sources. Returns the report and the folder that was to hold the output."""

    @cache
    def made(name):
        source = SOURCES[name]
        folder = source.make(tmp_path_factory.mktemp("source") / "model", source.config, **source.settings)
        source.edit(folder)
        return folder

    def run(name, request):
        source = made(name)
        options = dict(request)
        if "rescale_from" in options:
            options["rescale_from"] = source.with_name(options["rescale_from"])
        parent = tmp_path_factory.mktemp("output")
        return gptqkit.convert(source, parent / "out", jobs=1, **options), parent

    return run


@pytest.fixture(scope="module")
def unmutated(convert):
    """The report of a conversion without a mistake. Many rows share one."""
    return cache(lambda name, request: convert(name, request)[0])


@pytest.mark.parametrize("name", MUTATIONS)
def test_planted_mistake_stops_the_conversion(name, convert, unmutated, monkeypatch):
    mutation = MUTATIONS[name]
    request = tuple(mutation.request.items())
    sound = unmutated(mutation.source, request)
    assert sound.ok, sound.findings
    assert sound.written
    if mutation.rewrite:
        assert mutation.rewrite.value in kinds(sound)

    calls = plant(monkeypatch, mutation.target, mutation.mistake)
    report, parent = convert(mutation.source, request)

    assert calls
    assert not report.ok
    assert rules(report, "error")
    assert not report.written
    assert not (parent / "out").exists()


def test_every_layout_has_a_mutation():
    assert {mutation.request.get("to") for mutation in MUTATIONS.values()} >= LAYOUTS.keys()


def test_every_codec_has_a_mutation():
    spec = Spec(4, 256, 256, 128, FLOAT16)
    packed = [layout for layout in READABLE if layout.is_packed]
    written_with = {layout.codec(DOWN, spec).name for layout in packed}
    assert written_with | KERNEL_CODECS.keys() == CODECS.keys()


def test_every_kind_of_rewrite_has_a_mutation():
    assert {mutation.rewrite for mutation in MUTATIONS.values()} >= set(RewriteKind)
