"""Today's code opens, validates and verifies whatever a release wrote."""

import hashlib

import numpy as np
import pytest
from released_cases import LAYOUTS, REFUSING, WRITES, Write
from support import copy_of, dequantize, kinds, load, read_json, rules

import gptqkit

pytestmark = [pytest.mark.released, pytest.mark.xdist_group("released")]

RECEIPT = "gptqkit.json"


def output_of(released, write):
    """The folder that the release wrote."""
    outcome = released.outcomes[write.name]
    assert outcome["exit_code"] == 0, outcome["report"]
    return released.folder / "outputs" / write.name


def checksums(folder):
    """The sha256 of every file but the receipt."""
    found = {}
    for path in folder.rglob("*"):
        if path.is_file() and path.name != RECEIPT:
            found[path.relative_to(folder).as_posix()] = hashlib.sha256(path.read_bytes()).hexdigest()
    return found


@pytest.fixture(params=WRITES, ids=lambda write: write.name)
def write(request):
    """Each conversion in turn. One of a real checkpoint needs the conformance data."""
    if request.param.is_real:
        request.getfixturevalue("shared")
    return request.param


def test_every_layout_of_the_release_is_written(released):
    choices = {fact.split()[-1] for fact in released.surface if fact.startswith("flag convert --to takes the choice")}
    assert choices == set(LAYOUTS)


def test_the_output_has_its_feature_and_a_true_receipt(released, write):
    output = output_of(released, write)
    receipt = read_json(output / RECEIPT)
    files = checksums(output)
    assert {name: entry["sha256"] for name, entry in receipt["files"].items()} == files
    if write.rewrite:
        assert write.rewrite in {rewrite["kind"] for rewrite in receipt["rewrites"]}
    if write.stored:
        assert any(name.endswith(write.stored) for name in [*files, *load(output)])


def test_it_opens_validates_and_verifies(released, sources, write):
    output = output_of(released, write)
    written = released.outcomes[write.name]["report"]

    described = gptqkit.inspect(output)
    assert described.ok, described.findings
    assert described.layout == written["layout"]

    validated = gptqkit.validate(output)
    assert validated.ok, validated.findings

    verified = gptqkit.verify(sources / write.source, output)
    assert verified.proof.weights == written["proof"]["weights"]
    if write.rewrite == "requantize":  # lossy on request, so it is not its source
        assert verified.proof.verdict == "different"
    else:
        assert verified.ok, verified.findings
        assert verified.proof.verdict == written["proof"]["verdict"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_reads_back_as_the_weights_that_numpy_sees_in_the_source(released, sources, layout, tmp_path):
    source = "asymmetric"
    if layout in REFUSING[source]:
        source = "symmetric"
    output = output_of(released, Write(source, f"--to {layout}"))
    report = gptqkit.convert(output, tmp_path / "dense", to="dense", dtype="float32")
    assert report.ok, report.findings

    packed = load(sources / source)
    dense = load(tmp_path / "dense")
    modules = [name.removesuffix(".qweight") for name in packed if name.endswith(".qweight")]
    assert len(modules) == 14
    for module in modules:
        expected = dequantize(packed, module).T
        if layout == "dense":
            expected = expected.astype(np.float16)
        np.testing.assert_array_equal(dense[f"{module}.weight"], expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_its_receipt_still_catches_a_changed_bit(released, layout, tmp_path):
    output = copy_of(output_of(released, Write("symmetric", f"--to {layout}")), tmp_path / "output")
    largest = max((path for path in output.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[-2] ^= 1
    largest.write_bytes(content)
    assert "receipt-mismatch" in rules(gptqkit.validate(output), "error")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_is_told_from_another_model(released, sources, layout):
    output = output_of(released, Write("symmetric", f"--to {layout}"))
    assert gptqkit.verify(sources / "other-weights", output).proof.verdict == "different"


def test_its_probe_report_still_drives_a_rescale(released, sources, tmp_path):
    advice = released.folder / "probe.json"
    report = gptqkit.convert(sources / "overflowing", tmp_path / "cured", to="gptq", rescale_from=advice)
    assert report.ok, report.findings
    assert "rescale" in kinds(report)
