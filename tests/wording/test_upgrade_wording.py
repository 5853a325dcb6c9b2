"""What a later release wrote is met with advice to upgrade."""

import damage as d
from support import make_checkpoint, read_json

import gptqkit


def fixes(folder):
    return [finding.fix for finding in gptqkit.validate(folder).findings]


def test_newer_formats_ask_for_an_upgrade(tmp_path):
    out = tmp_path / "out"
    assert gptqkit.convert(make_checkpoint(tmp_path / "source"), out, to="exllama").ok
    d.write("gptqkit.json", read_json(out / "gptqkit.json") | {"format_version": 2})(out)
    assert fixes(out) == ["Upgrade gptqkit."]
    d.label(format_version=2)(out)
    assert fixes(out) == ["Upgrade gptqkit."]
