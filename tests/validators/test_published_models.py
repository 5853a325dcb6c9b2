"""Real models pass whole, fail with a piece gone, and survive conversion."""

import importlib.util
import json
import re
import struct

import pytest
from support import copy_of, rules, shared_names

import gptqkit

FAMILIES = shared_names("families")
PUBLISHED = shared_names("published")
ROTATED = "gptqmodel-llama-hadamard"
DECODER_LAYER = re.compile(r"(?!.*vision|mtp)(.*?\.(?:layers|h))\.(\d+)\.")
# The first name that fits is removed, with all else of its module.
PIECES = {
    "projection": r"(?!.*vision|mtp).*\.layers\.\d+\..*(o_proj|down_proj)\.",
    "expert": r"(?!mtp).*\.experts\.\d+\.",
    "norm": r"(?!.*vision|mtp).*\.layers\.\d+\.input_layernorm\.",
}
# A published model is cut to this many layers before it is damaged.
LAYERS_KEPT = 4


@pytest.fixture(scope="module")
def skeleton(shared):
    """Builds a published model with true headers over a hole."""
    spec = importlib.util.spec_from_file_location("skeleton", shared / "cases" / "skeleton.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def header_of(folder):
    (file,) = folder.glob("*.safetensors")
    with file.open("rb") as stream:
        (length,) = struct.unpack("<Q", stream.read(8))
        return file, json.loads(stream.read(length))


def without(skeleton, folder, prefix, target):
    """A copy of a checkpoint's headers, less the tensors under a prefix."""
    file, header = header_of(folder)
    target.mkdir()
    for config in folder.glob("*.json"):
        (target / config.name).write_bytes(config.read_bytes())
    header.pop("__metadata__", None)
    kept = {name: entry for name, entry in header.items() if not name.startswith(prefix)}
    assert len(kept) < len(header)
    entries = {name: skeleton.Entry(entry["dtype"], entry["shape"]) for name, entry in kept.items()}
    start, _ = skeleton.header_of(entries)
    with (target / file.name).open("wb") as stream:
        stream.write(start)
        stream.truncate(len(start) + sum(entry.size for entry in entries.values()))
    return target


def assert_missed(folder, prefix):
    report = gptqkit.validate(folder, headers_only=True)
    missing = [finding.tensor for finding in report.findings if finding.rule == "missing-tensor"]
    assert not report.ok
    assert any(f"{name}.".startswith(prefix) for name in missing), report.findings


def assert_layers_are_missed(skeleton, folder, tmp_path):
    config = json.loads((folder / "config.json").read_text())
    stack, *_ = [match[1] for match in map(DECODER_LAYER.match, header_of(folder)[1]) if match]
    depth = config.get("text_config", config).get("num_hidden_layers", LAYERS_KEPT)
    for number in {(depth - 1) // 2, depth - 1}:
        prefix = f"{stack}.{number}."
        assert_missed(without(skeleton, folder, prefix, tmp_path / f"without-{number}"), prefix)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_passes_whole(shared, skeleton, tmp_path, monkeypatch, name):
    monkeypatch.setattr(skeleton, "_content", lambda *_: None)  # only the headers are read
    report = gptqkit.validate(skeleton.skeleton(shared / "published" / name, tmp_path / "model"), headers_only=True)
    assert report.ok, report.findings
    assert not rules(report) & {"layer-irregular", "tensor-unexpected"}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_fails_with_a_layer_gone(shared, skeleton, tmp_path, name):
    folder = skeleton.skeleton(shared / "published" / name, tmp_path / "model", layers=LAYERS_KEPT)
    assert_layers_are_missed(skeleton, folder, tmp_path)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_passes_whole_and_fails_with_a_piece_gone(shared, skeleton, tmp_path, name):
    folder = shared / "families" / name
    report = gptqkit.validate(folder, headers_only=True)
    assert report.ok, report.findings
    assert_layers_are_missed(skeleton, folder, tmp_path)
    names = sorted(header_of(folder)[1])
    for piece, pattern in PIECES.items():
        prefixes = [match[0] for name in names if (match := re.match(pattern, name))]
        assert prefixes or piece == "expert"
        if prefixes:
            assert_missed(without(skeleton, folder, prefixes[0], tmp_path / piece), prefixes[0])


@pytest.mark.parametrize("layout", ["marlin", "exllama", "rocm"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_converts_there_and_back(shared, tmp_path, name, layout):
    source = copy_of(shared / "families" / name, tmp_path / "source")
    there = gptqkit.convert(source, tmp_path / "there", to=layout)
    if name == ROTATED:
        assert not there.ok
        assert not (tmp_path / "there").exists()
        return
    assert there.ok, there.findings
    back = gptqkit.convert(tmp_path / "there", tmp_path / "back", to="gptq")
    assert back.ok, back.findings
    assert gptqkit.verify(source, tmp_path / "back").ok
